"""What a GPU treats in its own way, for the tests on a real and a simulated one."""

from operator import setitem

import torch
from torch import nn
from torch.nn import functional

import pipetrain

# Each takes a tensor of shape [8, 3] on the GPU, and has a line of its own.
WAITS = [
    lambda x: x.sum().item(),
    lambda x: bool(x.sum() > 0),
    lambda x: x.tolist(),
    lambda x: x.cpu(),
    lambda x: torch.empty(x.shape).copy_(x),
    lambda x: torch.ones(3).to(x.device),
    lambda x: x.new_tensor(1.0),
    lambda x: x[x > 0],
    lambda x: x[[0, 1]],
    lambda x: x[torch.tensor([0])],
    lambda x: x.nonzero(),
    lambda x: x.argmax(1).bincount(),
    lambda x: x.argmax(1).unique(),
    lambda x: functional.one_hot(x.argmax(1)),
    lambda x: functional.one_hot(x.argmax(1), -1),
    lambda x: torch.where(torch.tensor(True), x, 0.0),
    lambda x: x.where(x > 0, torch.tensor(0.0)),
    lambda x: torch.as_tensor(3, device=x.device),
    lambda x: torch.tensor([x.sum(), x.mean()]),
    lambda x: setitem(x.clone(), (0, 0), 1.0),
    lambda x: setitem(x.clone(), x.argmax(1), 1.0),
    lambda x: setitem(x.clone(), x > 0, x.sum()),
    lambda x: x[x.argmax() * 0],
    lambda x: x.masked_fill(x > 0, x.sum()),
    lambda x: x.index_fill(0, x.argmax(1), x.sum()),
    lambda x: x.masked_select(x > 0),
    lambda x: x.repeat_interleave(x.argmax(1), 0),
    lambda x: torch.isin(x, torch.arange(99, device=x.device)),
    lambda x: torch.linspace(0, x.max(), 3, device=x.device),
    lambda x: x.histc(),
    lambda x: x.to_sparse(),
    lambda x: torch.linalg.inv(torch.eye(2, device=x.device)),
    lambda x: torch.linalg.svdvals(x),
    lambda x: x.clone().requires_grad_().prod().backward(),
    lambda x: functional.cross_entropy(x, x.argmax(1), x[0], label_smoothing=0.1),
    lambda x: repr(x),
]
NO_WAITS = [
    lambda x: setitem(x.clone(), x > 0, 0),
    lambda x: setitem(x.clone(), 0, 1.0),
    lambda x: setitem(x.clone(), x.argmax(1), x.sum()),
    lambda x: x[x.argmax(1)] * torch.tensor(2.0) + torch.ones(3).to(x.device, non_blocking=True),
    lambda x: x[torch.ones(len(x), dtype=torch.bool)],
    lambda x: (functional.one_hot(x.argmax(1), 3), functional.one_hot(x.argmax(1), num_classes=3)),
    lambda x: (x.where(x > 0, 0.0), x.masked_fill(x > 0, torch.tensor(1.0))),
    lambda x: (x.prod(), x.nanmedian(), x.histc(4, 0, 1), torch.isin(x, x[0])),
    lambda x: (x.new_tensor([]), torch.as_tensor(x), torch.linalg.inv_ex(x[:3])),
    lambda x: functional.cross_entropy(x, x.argmax(1), x[0], label_smoothing=0.1, reduction="sum"),
    lambda x: (x.repeat_interleave(2, 0), torch.arange(3, device=x.device)),
    lambda x: torch.ones(2).sum().item(),
    lambda x: torch.rand(3, device=x.device, generator=torch.Generator(x.device).manual_seed(0)),
]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.GRU(1, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, inputs):
        return self.layers(inputs[..., None])[0][:, -1]


def before_a_frozen_rnn():
    """Gradients must pass through an RNN that stays in evaluation mode."""
    return nn.Sequential(nn.Linear(4, 4), Recurrent().eval().requires_grad_(False))


class Regularised(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, inputs):
        output = super().forward(inputs)
        pipetrain.add_loss("size", output.square().mean())
        return output
