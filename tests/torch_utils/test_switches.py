"""`run.deterministic` and `run.tf32`, and what `verify` makes of a kernel's noise."""

import json
import os

import pytest
import torch
from device_kit import Recurrent
from pipeline_kit import command, overlay, write
from torch import nn
from torch.backends import cuda, cudnn
from training_kit import assert_same_run, each_batch, small

import pipetrain
from pipetrain.testing import check_resume, simulated_gpu


def switches():
    return {
        "algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn": (cudnn.deterministic, cudnn.benchmark),
        "older tf32": (cuda.matmul.allow_tf32, cudnn.allow_tf32),
        "precision": torch.get_float32_matmul_precision(),
        "tf32": (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision),
    }


class Watching(nn.Linear):
    def __init__(self, seen, look=switches):
        super().__init__(4, 3)
        self.look = lambda: seen.append(look())

    def forward(self, inputs):
        self.look()
        return super().forward(inputs)


ON = {"older tf32": (True, True), "precision": "high", "tf32": ("tf32",) * 3}
OFF = {"older tf32": (False, False), "precision": "highest", "tf32": ("ieee",) * 3}


@pytest.mark.parametrize(
    ("settings", "changed"),
    [({}, {}), ({"tf32": True}, ON), ({"tf32": False, "deterministic": True}, OFF)],
)
def test_the_flags_hold_in_every_forward_pass_and_are_restored(settings, changed, monkeypatch):
    monkeypatch.setattr(cudnn, "benchmark", True)
    before, seen = switches(), []
    with simulated_gpu():
        pipetrain.train(small(model=Watching(seen), run=settings))
    during = before | changed | {"cudnn": (True, False), "algorithms": "deterministic" in settings}
    assert seen == [during] * 10
    assert switches() == before


def test_a_cpu_run_leaves_cudas_flags_alone_and_gives_the_same_numbers():
    before, seen = switches(), []
    pipetrain.train(small(model=Watching(seen), run={"tf32": True}))
    assert seen == [before] * 10
    assert_same_run(pipetrain.train(small(run={"deterministic": True})), pipetrain.train(small()))


def test_a_factory_may_still_choose_for_its_own_run():
    def model():
        cudnn.benchmark = True
        return Watching(seen, lambda: cudnn.benchmark)

    seen = []
    with simulated_gpu():
        pipetrain.train(small(model={"use": model}))
    assert (set(seen), cudnn.benchmark) == ({True}, False)


@pytest.mark.parametrize("allowed", [None, True, False])
def test_a_scripts_benchmark_is_turned_off_aloud_unless_the_pipeline_decides(
    allowed, monkeypatch, caplog
):
    monkeypatch.setattr(cudnn, "benchmark", True)
    seen, run = [], {} if allowed is None else {"cudnn_benchmark": allowed}
    with simulated_gpu():
        pipetrain.train(small(model=Watching(seen, lambda: switches()["cudnn"]), run=run))
    assert set(seen) == {(not allowed, bool(allowed))}
    assert caplog.text.count("run.cudnn_benchmark") == (allowed is None)


@pytest.mark.parametrize("run", [{"deterministic": True}, {"cudnn_benchmark": False}])
def test_the_pipeline_outranks_a_factorys_benchmark(run):
    def model():
        cudnn.benchmark = True
        return Watching(seen, lambda: cudnn.benchmark)

    seen = []
    with simulated_gpu():
        pipetrain.train(small(model={"use": model}, run=run))
    assert set(seen) == {False}


def test_benchmark_and_deterministic_do_not_go_together():
    with pytest.raises(pipetrain.InputError, match=r"run\.cudnn_benchmark"):
        pipetrain.train(small(run={"deterministic": True, "cudnn_benchmark": True}))


def test_a_caller_who_set_only_the_newer_switch_gets_it_back(request):
    request.addfinalizer(lambda: setattr(cuda.matmul, "fp32_precision", "none"))
    cuda.matmul.fp32_precision = "tf32"
    seen = []
    with simulated_gpu():
        pipetrain.train(small(model=Watching(seen), run={"tf32": False}))
    assert (seen[0] | OFF, cuda.matmul.fp32_precision) == (seen[0], "tf32")


def test_every_flag_may_change_on_a_resume():
    pipetrain.train(small(data={"use": "random_table", "train": 32}), out="run", until="2 steps")
    run = pipetrain.resume(
        "run",
        overrides={"run.deterministic": True, "run.tf32": False, "run.cudnn_benchmark": False},
    )
    assert run.status == "finished"


# A kernel's noise is gone under deterministic algorithms. `put_` has no such form on any device.
NOISY = """
import os, torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self, faults: str):
        super().__init__(nn.Flatten(), nn.Linear(16, 10))
        self.faults, self.calls = faults, 0
    def forward(self, x):
        self.calls += "state" in self.faults
        if "put" in self.faults:
            torch.zeros(1).put_(torch.tensor([0]), torch.ones(1))
        if not torch.are_deterministic_algorithms_enabled():
            x = x + int.from_bytes(os.urandom(2)) * 1e-8
        return super().forward(x * (1 + self.calls))
"""


def noisy(faults):
    write("net.py", NOISY)
    data = "[data]\nsize = 4\ntrain = 16\nvalid = 4\ntest = 0\n"
    return overlay(f'[model]\nuse = "./net.py:Net"\nfaults = "{faults}"\n{data}')


def test_an_operation_with_no_deterministic_form_is_named(capsys):
    status, _, errors = command(capsys, "run", noisy("put"), "--set", "run.deterministic=true")
    assert (status, "Traceback" in errors) == (2, False)
    assert "run.deterministic: torch has no deterministic form of put_;" in errors
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
def test_verify_tells_noise_from_unsaved_state(capsys):
    def verify(faults, *flags):
        return command(capsys, "verify", noisy(faults), "--steps", 4, *flags)

    status, output, _ = verify("")
    assert (status, "no state is lost" in output, "without a seed" in output) == (1, True, False)
    assert verify("", "--set", "run.deterministic=true")[0] == 0

    verdict = json.loads(verify("state", "--json")[1])
    assert (verdict["cause"], verdict["first_step"]) == ("pipeline", 3)
    assert [suspect.rpartition(" ")[2] for suspect in verdict["suspects"]] == ["calls"]

    output = verify("put state")[1]
    assert "no deterministic form of put_" in output
    assert output.rstrip().endswith("calls")


@pytest.mark.slow
def test_cudnns_dropout_is_left_alone_by_reporters_and_resumes_if_deterministic():
    def run(folder, deterministic, *stops, **tables):
        pipeline = small(model={"use": Recurrent}, run={"deterministic": deterministic}, **tables)
        for until in (*stops, None):
            done = pipetrain.train(pipeline, out=folder, resume=True, until=until)
        return done

    with simulated_gpu():
        usual = run("usual", False)
        assert_same_run(run("reported", False, reporters={"r": each_batch(lambda *_: None)}), usual)
        assert run("stopped", False, "3 steps").train["loss"][3] != usual.train["loss"][3]
        assert_same_run(run("exact", True, "3 steps"), run("unbroken", True))


@pytest.mark.slow
def test_a_plugins_check_passes_on_noise_but_not_on_what_a_process_does_once():
    check_resume(noisy(""))

    def once(output, target):
        shift = os.environ.pop("NOT_YET_CACHED", "0")
        return nn.functional.cross_entropy(output, target) + int(shift)

    os.environ["NOT_YET_CACHED"] = "1"
    with pytest.raises(AssertionError, match="does not repeat itself"):
        check_resume(small(loss=once))
