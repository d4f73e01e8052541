"""In a job of one process, synchronising a model's BatchNorm layers must change nothing."""

import copy

import pytest
import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d
from torch import nn

from pipetrain.distributed.sync_batch_norm import sync_batch_norms


@pytest.fixture(scope="module", autouse=True)
def job_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Frozen(nn.BatchNorm2d):
    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight)


def without_bias():
    layer = nn.BatchNorm2d(3)
    layer.bias = None
    return layer


LAYERS = {
    "with an activation": lambda: BatchNormAct2d(3, act_layer=nn.SiLU),
    "without bias": without_bias,
    "frozen": lambda: Frozen(3),
    "cumulative": lambda: nn.BatchNorm2d(3, momentum=None),
    "no momentum": lambda: nn.BatchNorm2d(3, momentum=0.0),
    "bare": lambda: nn.BatchNorm2d(3, affine=False, track_running_stats=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_gradients_and_statistics_are_the_layers_own(name):
    plain = nn.Sequential(nn.Conv2d(3, 3, 1), LAYERS[name]()).double()
    synced = copy.deepcopy(plain)
    assert len(sync_batch_norms(synced)) == 1
    inputs = torch.randn(2, 5, 3, 4, 4, dtype=torch.float64)

    def results(model):
        outputs = [model(tensor) for tensor in inputs]
        outputs[-1].sin().sum().backward()
        return outputs, model[0].weight.grad, model.state_dict(), model.eval()(inputs[0])

    torch.testing.assert_close(results(synced), results(plain), rtol=1e-10, atol=1e-10)
