"""Real jobs of several processes on loopback, against one process."""

import os
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest
from pipeline_kit import command, write
from training_kit import (
    assert_same_run,
    checkpoint,
    events,
    hard_pipeline,
    start,
    steps_recorded,
    wait_until,
)

import pipetrain

pytestmark = pytest.mark.slow

# 41 samples in batches of 10 leave a last batch of one, which is fewer than the processes.
BASE = """
drop = ["reporters.progress"]
run = { length = "2 epochs", validate_every = "3 steps" }
data = { use = "./parts.py:data" }
loader = { batch_size = 10, augment = [{ use = "vision.flip" }] }
models.main = { use = "./parts.py:Net" }
loss = { use = "cross_entropy" }
optimizers.main = { use = "sgd", lr = 0.1, momentum = 0.9, weight_decay = 0.01 }
schedules.replicas = { use = "./parts.py:Replicas" }
savers.checkpoint = { every = "2 steps" }
"""
LIKE_ONE_PROCESS = {
    "plain": 'metrics.f1 = { use = "f1" }\nmetrics.auroc = { use = "auroc" }',
    "items": "data.as_items = true\nloader = { batch_size = 7, workers = 1 }",
    "micro": "data.ignored = true\nloader = { batch_size = 7, micro_batch_size = 3 }\n"
    'losses.extra = { use = "cross_entropy", label_smoothing = 0.5 }\nrun.clip_norm = 0.5',
    "ignored_items": "data = { ignored = true, as_items = true }\nloader.batch_size = 7\n"
    'losses.extra = { use = "cross_entropy", label_smoothing = 0.5 }',
    "masked": "data = { ignored = true, masked = true }",
    "experts": 'model.use = "./parts.py:Experts"',
    "micro_experts": 'model.use = "./parts.py:Experts"\nloader.micro_batch_size = 2',
    "checkpointed": 'model = { use = "./parts.py:Experts", checkpointed = true }',
    "sparse": 'model = { use = "./parts.py:Experts", sparse = true }\n'
    "optimizer = { momentum = 0, weight_decay = 0 }",
    "lazy": 'model.use = "./parts.py:Lazy"\nrun.sync_batch_norm = true',
    "odd": 'model.use = "./parts.py:Odd"',
    "penalised": 'model.norm = true\nrun.sync_batch_norm = true\nstep.use = "./parts.py:Penalised"',
    "freezing_itself": 'model = { use = "./parts.py:Switching", to = false }',
    "announced": 'data.use = "./parts.py:announced"\nschedule.use = "./parts.py:Ticking"\n'
    'reporters.watcher = { use = "./parts.py:Watcher", every = "2 steps" }',
    "streamed": 'data = { use = "./parts.py:announced", stream = true }',
    "frozen": 'schedules.freeze = { use = "freeze", patterns = ["0"], after = "2 steps", '
    'until = "6 steps" }\n'
    'schedules.ema = { use = "ema" }',
    "synced": "model.norm = true\nrun.sync_batch_norm = true",
    "rivals": 'drop = ["loss"]\nstep.use = "./parts.py:Rivals"\n'
    'models.critic = { use = "torch.nn:Linear", in_features = 3, out_features = 1 }\n'
    'optimizers.main.params = "main"\n'
    'optimizers.critic = { use = "sgd", lr = 0.1, params = "critic" }',
    "closure": 'drop = ["optimizers.main"]\ndata.ignored = true\nloader.micro_batch_size = 3\n'
    'model = { use = "./parts.py:doubled" }\n'
    'optimizers.own = { use = "torch.optim:LBFGS", max_iter = 2, line_search_fn = "strong_wolfe" }',
    "summed_head": 'loss = { use = "torch.nn:CrossEntropyLoss", reduction = "sum" }\n'
    'optimizers.main = { params = "type:Linear", lr = 0.01 }',
    "early": 'run.length = "99 epochs"\n'
    'schedule = { use = "early_stop", monitor = "loss", patience = 2, min_delta = 5 }',
}
NOISY = """
model = { norm = true, dropout = 0.3 }
run = { length = "60 epochs", validate_every = "20 epochs" }
savers.checkpoint.every = "40 steps"
"""
COUNTED = """
model.use = "./parts.py:Counting"
data.ignored = true
losses.extra = { use = "cross_entropy" }
run.validate_every = "1 epoch"
savers.checkpoint.every = "1 epoch"
drop = ["schedules.replicas"]
"""
OTHERS = {
    "random": 'step.use = "./parts.py:Fickle"\noptimizer.use = "./parts.py:langevin"\n'
    'schedule.use = "./parts.py:Forgetting"',
    "short": 'data.train = 43\nmodel = { use = "mlp", hidden = [4], batch_norm = true }',
    "lone": 'model = { use = "mlp", hidden = [4], batch_norm = true }\nloader.micro_batch_size = 4',
    "lone_synced": 'model = { use = "mlp", hidden = [4], batch_norm = true }\n'
    "run.sync_batch_norm = true",
    "thawing_itself": 'model = { use = "./parts.py:Switching", to = true }',
    "half_lazy": 'model.use = "./parts.py:HalfLazy"',
    "counted": COUNTED,
    "counted_items": COUNTED + "data.as_items = true",
    "noisy": NOISY,
    "signalled": NOISY + 'schedule = { use = "./parts.py:Mishap", step = 7, what = "SIGUSR1" }',
    "killed": NOISY + 'schedule = { use = "./parts.py:Mishap", step = 95, what = "SIGKILL" }',
    "slow": 'loss.use = "./parts.py:dawdle"\nsplit.subset = 41\nrun.validate_every = "never"',
    "timed": 'run.length = "0.3 seconds"',
    "tired": 'run.length = "9999 epochs"\n'
    'schedule = { use = "./parts.py:Mishap", step = 4, what = "stop" }',
}
# Starting a job takes far longer than these runs do, so one job trains them all.
SCRIPT = """
import shutil, sys, os, torch, pipetrain
from pipetrain.distributed.ddp import choose_strategy
for name in sys.argv[1:]:
    try:
        pipetrain.train(f"{name}.toml", out=name)
    except SystemExit as stop:
        assert stop.code == 138
        if os.environ["RANK"] == "0":
            shutil.copytree(name, f"{name}-stopped")
        pipetrain.resume(name)
    except pipetrain.InputError:
        assert name in ("thawing_itself", "half_lazy")

strategy, ranks = choose_strategy(), range(torch.distributed.get_world_size())
for large in (None, 0, 1):  # Values take a quicker way if all are small.
    values = [bytes([rank]) * (99999 if rank == large else 9) for rank in ranks]
    assert strategy.all_gather(values[strategy.rank]) == values

if len(ranks) == 2:
    short = {"run.length": "3 epochs"}
    pipetrain.train("noisy.toml", out="whole", overrides=short)
    pipetrain.train("noisy.toml", out="paused", overrides=short, until="3 steps")
    pipetrain.resume("paused", until="2 epochs")
    pipetrain.resume("paused")

    del torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
    pipetrain.train("noisy.toml", out="public", overrides=short)
    pipetrain.train("odd.toml", out="odd-public")

model = torch.nn.Sequential(torch.nn.BatchNorm2d(1), torch.nn.Flatten(), torch.nn.Linear(16, 3))
pipetrain.train("synced.toml", overrides={"model": model})
if os.environ["RANK"] == "0":
    torch.jit.script(model)(torch.ones(2, 1, 4, 4))  # It is an ordinary model again.
"""


def finish(process):
    try:
        output, _ = process.communicate(timeout=200)
    finally:
        process.terminate()
    return process.returncode, output


def torchrun(agents, *arguments, processes=2, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"]
    meeting.append("--local-addr=127.0.0.1")
    shape = [f"--nnodes={agents}", f"--nproc-per-node={processes // agents}"]
    started = [
        start(*meeting, *shape, *arguments, module="torch.distributed.run", **options)
        for _ in range(agents)
    ]
    statuses, outputs = zip(*map(finish, started), strict=True)
    assert not any(statuses), "\n".join(outputs)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    shutil.copy(Path(__file__).with_name("process_parts.py"), folder / "parts.py")
    write(folder / "base.toml", BASE)
    write(folder / "job.py", SCRIPT)
    for name, text in (LIKE_ONE_PROCESS | OTHERS).items():
        write(folder / f"{name}.toml", f'extends = "base.toml"\n{text}\n')
    names = [*LIKE_ONE_PROCESS, *(name for name in OTHERS if name != "killed")]
    torchrun(1, "job.py", *names, cwd=folder)
    return folder


@pytest.mark.parametrize("name", LIKE_ONE_PROCESS)
def test_two_processes_record_what_one_does(folder, name):
    two = pipetrain.open_run(folder / name)
    assert_same_run(two, pipetrain.train(folder / f"{name}.toml"), tolerance=2e-5)
    assert two.attributes["processes"] == 2
    assert two.train[["t_rank0", "t_rank1"]].gt(0).all(axis=None)


def test_a_job_paused_twice_equals_the_unbroken_one(folder):
    paused = pipetrain.open_run(folder / "paused")
    assert list(paused.events.query("kind == 'pause'")["step"]) == [3, 10]
    assert_same_run(paused, pipetrain.open_run(folder / "whole"))


@pytest.mark.parametrize("names", [("public", "whole"), ("odd-public", "odd")])
def test_a_torch_that_cannot_exclude_buffers_gives_the_same_run(folder, names):
    assert_same_run(*(pipetrain.open_run(folder / name) for name in names))


def test_evaluation_counts_each_sample_once(folder):
    summary = pipetrain.open_run(folder / "plain").summary["valid"]
    assert set(summary["size"]) == set(summary["seen"]) == {101}
    samples = pipetrain.open_run(folder / "plain").samples
    assert (list(samples["valid"]["index"]), len(samples["train"])) == (list(range(101)), 41)


def test_a_step_exchanges_only_gradients_and_an_evaluation_batch_nothing(folder):
    whole, items = (pipetrain.open_run(folder / name) for name in ("counted", "counted_items"))
    buckets = 2
    assert whole.train["exchanges"].diff().min() == buckets
    # A process that reads only its own samples must ask how many targets the others ignore.
    assert items.train["exchanges"].diff().min() == buckets + 1
    assert whole.valid["exchanges"].diff().min() == items.valid["exchanges"].diff().min() == 0


def test_an_unused_parameter_does_not_hold_the_other_gradients_back(folder):
    train = pipetrain.open_run(folder / "counted").train
    assert set((train["midway"] - train["exchanges"])[1:]) == {1}


def test_noise_differs_by_process_but_what_steers_or_changes_the_weights_does_not(folder):
    # The job would have hung over the coin, and `Replicas` would have failed it over the weights.
    run = pipetrain.open_run(folder / "random")
    noise = run.train.filter(like="noise")
    drawn = noise.stack().dropna()
    assert (run.status, noise.shape[1]) == ("finished", 4)
    assert drawn.is_unique
    assert 0 < noise["noise0_1"].count() < len(noise)


def test_batch_norm_takes_a_single_sample_as_in_one_process(folder):
    assert list(pipetrain.open_run(folder / "lone").train["size"]) == [10, 10, 10, 10, 1] * 2
    two, one = (
        pipetrain.open_run(folder / "lone_synced"),
        pipetrain.train(folder / "lone_synced.toml"),
    )
    for split in ("train", "valid"):
        losses = list(getattr(one, split)["loss"])
        assert list(getattr(two, split)["loss"]) == pytest.approx(losses, rel=1e-4)


def test_a_short_last_batch_gives_batch_norm_no_part_of_one_sample(folder):
    assert list(pipetrain.open_run(folder / "short").train["size"]) == [10, 10, 10, 10, 3] * 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [("thawing_itself", "turned requires_grad on"), ("half_lazy", "1.never.weight is lazy")],
)
def test_what_several_processes_cannot_train_is_refused(folder, name, cause):
    (failure,) = events(pipetrain.open_run(folder / name), "failed")
    assert cause in failure["error"]


def test_another_ranks_error_is_kept_in_the_runs_folder(folder):
    mishap = 'schedule = { use = "./parts.py:Mishap", step = 3, what = "raise" }'
    write(folder / "faulty.toml", f'extends = "base.toml"\n{mishap}')
    status, output = finish(start("run", folder / "faulty.toml", "--nproc", 2, "--out", "run"))
    assert (status, pipetrain.open_run("run").status) == (1, "failed"), output
    assert "ValueError: one rank has a fault" in Path("run/log.jsonl").read_text()
    assert "log.jsonl" in events(pipetrain.open_run("run"), "failed")[0]["error"]


def test_three_processes_resume_exactly_although_the_order_of_their_sums_matters(folder):
    wide = 'model = { use = "mlp", hidden = [600, 600] }\nrun.length = "12 steps"\n'
    write(folder / "three.toml", f'extends = "base.toml"\n{wide}')
    mishap = 'schedule = { use = "./parts.py:Mishap", step = 2, what = "SIGUSR1" }'
    write(folder / "broken.toml", f'extends = "three.toml"\n{mishap}')
    torchrun(1, "job.py", "three", "broken", processes=3, cwd=folder)
    unbroken, broken = (pipetrain.open_run(folder / name) for name in ("three", "broken"))
    assert 2 <= len(pipetrain.open_run(folder / "broken-stopped").train) < 12
    assert_same_run(broken, unbroken)
    assert_same_run(unbroken, pipetrain.train(folder / "three.toml"), tolerance=1e-4)


def test_a_signal_to_one_rank_saves_once_and_the_resume_is_exact(folder):
    stopped = pipetrain.open_run(folder / "signalled-stopped")
    assert stopped.status == "interrupted"
    saves = [event for event in events(stopped, "checkpoint") if "copy_of" not in event]
    assert [event["reason"] for event in saves].count("request") == 1
    assert checkpoint(stopped)["step"] == len(stopped.train) >= 7
    assert_same_run(pipetrain.open_run(folder / "signalled"), pipetrain.open_run(folder / "noisy"))


def test_show_names_a_straggler_and_only_a_straggler(folder, capsys):
    assert "Process 1 holds the others up" in command(capsys, "show", folder / "slow")[1]
    assert "holds the others up" not in command(capsys, "show", folder / "noisy")[1]


def test_a_run_resumes_at_another_process_count(folder):
    run = pipetrain.resume(folder / "signalled-stopped")
    assert list(run.train["step"]) == list(range(1, 301))
    assert {"key": "processes", "old": 2, "new": 1} in events(run, "change")


def test_the_clock_or_one_ranks_stop_ends_all_ranks_together(folder):
    timed, tired = (pipetrain.open_run(folder / name) for name in ("timed", "tired"))
    assert timed.status == tired.status == "finished"
    assert events(tired, "stop") == [{"reason": "one rank has had enough"}]


def test_two_agents_restart_after_a_rank_dies_and_reach_the_same_result(folder):
    torchrun(
        2,
        "--max-restarts=2",
        "-m",
        "pipetrain",
        "run",
        folder / "killed.toml",
        "--out=run",
        "--resume",
    )
    run = pipetrain.open_run("run")
    assert len(events(run, "resume")) == 1
    assert_same_run(run, pipetrain.open_run(folder / "noisy"))


@pytest.mark.parametrize("victim", ["launcher", "rank"])
def test_nproc_passes_a_signal_on_and_explains_a_dead_rank(victim):
    slow = ["--set=model.pause=0.02", "--set=run.length=99999 steps"]
    process = start("run", hard_pipeline(), "--nproc", 2, "--out", "run", *slow)
    try:
        wait_until(lambda: process.poll() is not None or steps_recorded("run") > 0)
        ranks = {
            child.environ().get("RANK"): child.pid
            for child in psutil.Process(process.pid).children()
        }
        os.kill(
            *(
                (process.pid, signal.SIGTERM)
                if victim == "launcher"
                else (ranks["1"], signal.SIGKILL)
            )
        )
    finally:
        status, output = finish(process)
    expected = (143, "interrupted") if victim == "launcher" else (1, "failed")
    assert (status, pipetrain.open_run("run").status) == expected, output
    assert ("run --nproc 2" if victim == "launcher" else "Process 1 was killed") in output
    assert "Traceback" not in output
    assert "Warning" not in output
    assert not Path("runs").exists()
