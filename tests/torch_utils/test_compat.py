"""A torch without one of the private names that pipetrain uses trains all the same."""

import functools
import multiprocessing
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader
from training_kit import assert_same_run, small

import pipetrain
from pipetrain.torch_utils import compat


def test_no_other_file_imports_or_reaches_a_private_name_of_torch():
    private = re.compile(r"\b(torch|nn|dist)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-z]")
    files = Path(pipetrain.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["compat.py"]


def test_optimizers_step_without_the_names_of_their_hooks(monkeypatch):
    usual = pipetrain.train(small())
    monkeypatch.setattr(compat, "_optimizers", SimpleNamespace())
    assert_same_run(pipetrain.train(small()), usual)


def test_workers_end_without_the_method_that_ends_them():
    before = set(multiprocessing.active_children())
    items = iter(DataLoader(range(9), num_workers=1))
    assert set(multiprocessing.active_children()) > before
    compat.shut_down_workers(SimpleNamespace(__del__=items.__del__))
    assert set(multiprocessing.active_children()) <= before


def test_unsaved_buffers_are_found_without_the_set_that_lists_them():
    module = torch.nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    public = SimpleNamespace(named_buffers=module.named_buffers, state_dict=module.state_dict)
    assert compat.non_persistent_buffers(public) == {"cache"}
    assert compat.non_persistent_buffers(module) == {"cache"}


@pytest.mark.filterwarnings("error")
def test_a_schedulers_wrapper_is_left_out_and_anybody_elses_is_called():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    compat.step_optimizer(optimizer)
    scheduler.step()  # It would warn if it had not heard of the step.
    inner, calls = optimizer.step, []
    optimizer.step = functools.wraps(inner)(lambda: calls.append(inner()))
    compat.step_optimizer(optimizer)
    assert (weight.item(), len(calls)) == (0.625, 1)
