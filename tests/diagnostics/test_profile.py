"""`--profile` measures where a step's time goes, and does not change the run."""

import json
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from pipeline_kit import command, write
from training_kit import assert_same_run, hard_pipeline, small, start

import pipetrain
from pipetrain.diagnostics.profile import stages
from pipetrain.diagnostics.profile.profiler import profiling
from pipetrain.testing import simulated_gpu

pytestmark = pytest.mark.slow  # The profiler's first start imports for seconds.


def profiled(pipeline, **options):
    found = []
    with profiling(None, found.append):
        run = pipetrain.train(pipeline, out="profiled", **options)
    return run, found[0]


def as_json(capsys, *arguments):
    status, output, errors = command(capsys, *arguments, "--profile", "--json")
    assert status == 0, errors
    return json.loads(output)["profile"], errors


@pytest.fixture
def spend(monkeypatch):
    """Advances the stages' clock. Nothing else does, so their times are exact."""
    now = [0.0]
    monkeypatch.setattr(stages, "perf_counter", lambda: now[0])

    def spend(seconds, result=None):
        now[0] += seconds
        return result

    return spend


def test_each_stage_gets_the_time_that_its_own_code_took(spend):
    class Samples:
        def __len__(self):
            return 32

        def __getitem__(self, index):
            return spend(1, (torch.ones(4), index % 3))

    class Net(torch.nn.Linear):
        def forward(self, inputs):
            output = spend(30, super().forward(inputs))
            if output.requires_grad:
                output.register_hook(lambda gradient: spend(50))
            return output

    class Optimizer(torch.optim.SGD):
        def step(self):
            spend(60)

    class Schedule:
        def after_step(self):
            spend(70)

    class Tally:
        def tally(self, output, target):
            return spend(10 * len(output), (torch.ones(len(output)),) * 2)

    def step(run: pipetrain.RunView):
        def objective(batch):
            output = run.models["main"]["net"](batch.input)
            return spend(40, pipetrain.Outcome({"main": output.sum()}, output))

        return lambda batch, update: spend(90, update(objective))

    pipeline = small(
        run={"length": "30 steps"},  # Validation comes after every fourth.
        data={"train": Samples(), "valid": Samples()},
        loader={"workers": 0, "augment": [lambda sample: spend(2, sample)]},
        model=torch.nn.ModuleDict({"net": Net(4, 3)}),
        optimizer={"use": lambda params: Optimizer(params)},
        schedule=Schedule(),
        metrics={"tally": Tally()},
        step={"use": step},
    )
    _, profile = profiled(pipeline)
    assert profile.stages == {
        "loading": 8,
        "augmentation": 16,
        "forward": 30,
        "loss": 40,
        "backward": 50,
        "optimizer": 60,
        "schedules": 70,
        "metrics and recording": 80,
        "the rest": 90,
    }
    assert "The largest part was the rest, at 20%." in str(profile)


def test_the_run_has_the_same_bits_and_the_trace_has_its_training_steps_alone(capfd):
    longer = "run.length=30 steps"
    plain = pipetrain.train(hard_pipeline(), out="plain", overrides=[longer])
    profile, printed = as_json(capfd, "run", "hard.toml", "--out", "r", "--set", longer)
    assert_same_run(pipetrain.open_run("r"), plain)
    assert "Profile of steps 6 to 25" in printed
    assert Path(profile["trace"]) == Path("r/profiles/steps-6-25.json").absolute()
    names = [
        event["name"] for event in json.loads(Path(profile["trace"]).read_text())["traceEvents"]
    ]
    assert [name for name in names if name.startswith("step ")] == [
        f"step {number}" for number in range(6, 26)
    ]
    assert names.count("forward") == names.count("aten::batch_norm") == 20
    assert 0 < sum(operator["seconds"] for operator in profile["operators"]) < profile["seconds"]


def test_the_profile_fits_into_the_steps_that_a_pause_or_a_resume_leaves(capsys):
    run = "run", hard_pipeline(), "--out", "r", "--resume"
    first, printed = as_json(capsys, *run, "--until", "1 step")
    assert (first["first_step"], first["last_step"]) == (1, 1)
    assert "no step to warm up with" in printed
    second, _ = as_json(capsys, *run, "--until", "5 steps")
    third, _ = as_json(capsys, "resume", "r")
    assert [Path(profile["trace"]).stem for profile in (second, third)] == [
        "steps-4-5",
        "steps-11-16",
    ]
    assert_same_run(pipetrain.open_run("r"), pipetrain.train("hard.toml", out="plain"))
    nothing, printed = as_json(capsys, *run)
    assert nothing is None
    assert "Nothing was profiled" in printed


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_may_end_among_the_profiled_steps(fails):
    class Ending:
        steps = 0

        def after_step(self):
            self.steps += 1
            return None if self.steps < 8 else 1 / 0 if fails else "enough"

    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        _, profile = profiled(small(run={"length": "40 steps"}, schedule=Ending()))
        assert profile.trace.name == "steps-6-8.json"
    assert not torch.autograd._profiler_enabled()


def test_show_leaves_the_profiled_steps_out_of_its_figures_and_findings(capsys):
    class Stalling:
        steps = 0

        def after_step(self):
            self.steps += 1
            time.sleep(0.6 * (self.steps == 10))

    run, _ = profiled(small(run={"length": "60 steps"}, schedule=Stalling()))
    (shown,) = json.loads(command(capsys, "show", "profiled", "--json")[1])["runs"]
    others = run.train[~run.train.step.between(6, 25)]
    assert shown["samples_per_second"] == pytest.approx(others["size"].sum() / others.t_batch.sum())
    assert 10 not in [
        finding["step"] for finding in shown["findings"] if finding["kind"] == "stall"
    ]


def test_a_trace_that_cannot_be_written_costs_only_the_trace(capsys):
    Path("profiled").mkdir()
    write("profiled/profiles", "in the way")
    run, profile = profiled(small())
    assert (run.status, profile.trace) == ("finished", None)
    assert "The trace could not be written" in capsys.readouterr().err


def test_a_dry_run_is_refused(capsys):
    status, _, errors = command(capsys, "run", hard_pipeline(), "--dry-run", "--profile")
    assert status == 2
    assert '--until "25 steps"' in errors


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_each_stage_synchronises_a_gpu(kind):
    with simulated_gpu(kind, allow_syncs=True):
        run, profile = profiled(small())
    assert run.attributes["device"].startswith(kind)
    assert profile.stages["backward"] > 0
    assert "waited for the GPU" in str(profile)


def test_cpu_times_stand_in_for_missing_kernel_times(monkeypatch):
    activities = {torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA}
    real = torch.profiler.profile
    monkeypatch.setattr(torch.profiler, "supported_activities", lambda: activities)
    monkeypatch.setattr(
        torch.profiler, "profile", lambda activities: real(activities=activities[:1])
    )
    with simulated_gpu(allow_syncs=True):
        _, profile = profiled(small())
    assert profile.operators[0]["seconds"] > 0
    assert "the CPU's alone" in str(profile)


@pytest.mark.slow
def test_torchs_own_log_lines_are_not_shown():
    # In a new process, since the first use of torch's profiler fixes its log level.
    printed = start("run", hard_pipeline(), "--profile").communicate()[0]
    assert ("Profile of steps" in printed, ".cpp" in printed) == (True, False)
