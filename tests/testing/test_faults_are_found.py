"""Each check passes a correct plugin, and fails one that has the fault that it looks for."""

from textwrap import dedent

import pytest
import torch
from pipeline_kit import in_empty_folder, install  # noqa: F401

from pipetrain import testing

HEAD = """
from __future__ import annotations
import random, threading
from typing import TYPE_CHECKING
import numpy as np
import torch
import pipetrain
if TYPE_CHECKING:
    from decimal import Decimal
"""
TINY = {
    "data": {"use": "random_table", "train": 32, "valid": 8, "test": 0},
    "loader": {"batch_size": 8},
    "model": {"use": "mlp", "hidden": [4], "dropout": 0.1, "batch_norm": True},
    "loss": {"use": "cross_entropy"},
    "optimizer": {"use": "adam"},
}
STATE = """
    def state_dict(self): return {"count": self.count}
    def load_state_dict(self, state): self.count = state["count"]
"""
HALVING = '''
class Part:
    """Lowers the rate with each step."""
    count = 0
    def rate(self, lr): return lr / (1 + self.count)
    def after_step(self): self.count += 1
'''


@pytest.fixture
def offer(install):  # noqa: F811
    """Installs `Part` as "acme.part", and gives a pipeline that uses it."""

    def offer(stage, source, name="part"):
        hook = f"@pipetrain.hookimpl\ndef pipetrain_{stage}(): return {{{name!r}: Part}}\n"
        install("acme-kit", "acme", f"{HEAD}{dedent(source)}\n{hook}")
        return TINY | {stage: {"part": {"use": "acme.part"}}}

    return offer


def reporter(report="pass", init="pass", more=""):
    return f'''
class Part:
    """Watches."""
    def __init__(self, run: pipetrain.RunView):
        self.run, self.model = run, run.models["main"]
        self.weight = next(self.model.parameters())
        {init}
    def report(self, split, rows):
        {report}
    {more}
'''


def test_a_correct_plugin_passes(offer):
    testing.check_plugin("acme", offer("schedules", HALVING + STATE))


def test_a_component_that_no_pipeline_uses_is_named(offer):
    offer("schedules", HALVING + STATE)
    with pytest.raises(AssertionError, match=r"No pipeline uses acme\.part"):
        testing.check_plugin("acme", TINY)


@pytest.mark.parametrize(
    ("stage", "source", "fault"),
    [
        ("models", "def Part(): pass", "no docstring"),
        ("models", "def Part(data): 'Doc.'", "data has no annotation"),
        ("models", "def Part(width: int = 0.5): 'Doc.'", "width has a default .* whole number"),
        ("models", "def Part(cost: list[Decimal]): 'Doc.'", "Decimal is unknown at run time"),
        ("models", "def Part(use: str): 'Doc.'", "use is a key that pipelines keep"),
        ("models", "def Part(width: int, /): 'Doc.'", "width is passed by name"),
        ("optimizers", "def Part(*, lr: float): 'Doc.'", "first parameter by position"),
        ("modles", "def Part(): 'Doc.'", 'did you mean "pipetrain_models"'),
        ("models", "Part = 3", r"must return \{name: factory\}"),
        ("models", "import not_installed", "not_installed"),
    ],
)
def test_faults_in_hooks_and_options_are_named(offer, stage, source, fault):
    offer(stage, source)
    with pytest.raises(AssertionError, match=rf"(?s)acme-kit 1\.2.*{fault}"):
        testing.check_hooks("acme")


def test_a_name_that_use_cannot_take(offer):
    offer("models", "def Part(): 'Doc.'", name="a:b")
    with pytest.raises(AssertionError, match="cannot take this name"):
        testing.check_hooks("acme")


def test_a_plugin_that_is_missing_or_empty(install):  # noqa: F811
    with pytest.raises(AssertionError, match="pip install -e"):
        testing.check_hooks("acme")
    install("acme-kit", "acme", "")
    with pytest.raises(AssertionError, match="offers no component"):
        testing.check_hooks("acme")


@pytest.mark.parametrize(
    ("methods", "fault"),
    [
        ("    def state_dict(self): return {}", "has state_dict but no load_state_dict"),
        (STATE.replace("self.count}", "threading.Lock()}"), "cannot hold .*lock"),
        (
            STATE.replace("self.count}", "self.count and random.Random()}"),
            r"schedules.part\['count'\]: a checkpoint cannot hold .*Random",
        ),
        (STATE.replace('state["count"]', "0"), r"schedules.part\['count'\] is not what was saved"),
    ],
)
def test_state_that_does_not_survive(offer, methods, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_state(offer("schedules", HALVING + methods))


def test_a_saver_that_forgets_on_a_resume(offer):
    saver = """
    class Part:
        def __init__(self): self.count = 0
        def save(self, snapshot, rows, summaries): self.count += len(rows)
    """
    with pytest.raises(AssertionError, match=r'savers.part \("acme.part"\): count starts anew'):
        testing.check_state(offer("savers", saver))


def test_a_reporter_that_fails_only_on_a_resume(offer):
    source = reporter(more="def start(self, step): (self.run.folder / 'mine').mkdir()")
    with pytest.raises(AssertionError, match="FileExistsError"):
        testing.check_state(offer("reporters", source))


@pytest.mark.slow
def test_state_that_is_never_saved_fails_the_resume_check(offer):
    with pytest.raises(AssertionError, match=r'(?s)part at step 7.*"acme.part"\): count'):
        testing.check_resume(offer("schedules", HALVING))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (reporter("self.weight.data.mul_(0.9)"), "changed the weights of models.main"),
        (reporter("self.weight.grad = torch.ones_like(self.weight)"), "changed the gradient"),
        (reporter("self.weight.requires_grad_(False)"), "changed requires_grad"),
        (reporter("self.model.train()(self.run.batch.input)"), "changed the weights.*running_mean"),
        (reporter("self.run.optimizers['main'].param_groups[0]['lr'] /= 2"), r"\['lr'\]"),
        (reporter("self.run.batch.input.clamp_(0, 1)"), "changed the batch's input after step 1"),
        (reporter(more="def summary(self, *_): self.weight.zero_()"), "weights.* after step 4"),
        (reporter(init="self.weight.data.mul_(2)"), "loss at step 1 differs with and without"),
        (reporter(init="self.weight.register_hook(lambda g: -g)"), "loss at step 2 differs"),
        (reporter("rows['no_such_column']"), "failed: ValueError"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_reporters_that_touch_training(offer, source, fault):
    with pytest.raises(AssertionError, match=fault) as caught:
        testing.check_reporters(offer("reporters", source))
    assert 'reporters.part ("acme.part")' in str(caught.value)


def test_a_saver_that_changes_the_weights(offer):
    saver = """
    def Part():
        return lambda snapshot, *_: [item.zero_() for item in snapshot.weights()["main"].values()]
    """
    with pytest.raises(AssertionError, match=r"savers\.part .* changed the weights"):
        testing.check_reporters(offer("savers", saver))


@pytest.mark.slow
def test_a_reporter_may_draw_random_numbers_and_call_the_model(offer):
    source = reporter("self.model(torch.randn(3, 10) + random.random() + np.random.rand())")
    testing.check_plugin("acme", offer("reporters", source))


def test_a_live_model_is_copied_for_each_run():
    model = torch.nn.Linear(10, 3)
    before = model.weight.clone()
    testing.check_resume(TINY | {"model": model})
    assert torch.equal(model.weight, before)
