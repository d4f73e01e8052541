import json
from dataclasses import dataclass, field

import pytest
from builtin.fake_run import FakeRun, class_data

from pipetrain import Monitor
from pipetrain.builtin.core.savers import Checkpoint


@dataclass
class FakeSnapshot:
    run: FakeRun
    saver: Checkpoint
    reason: str
    written: list = field(default_factory=list)

    def write_as(self, paths, *, resume_point, then, score):
        for path in paths:
            self.written.append((path.name, path == resume_point))
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps({"step": self.run.step, "saver": self.saver.state_dict()}))
        self.run.step += 100  # Training goes on meanwhile.
        then()


class OneLossRun(FakeRun):
    minimises_one_loss, loss_weights = True, []


@pytest.fixture
def run(tmp_path):
    return OneLossRun(folder=tmp_path)


def save(run, saver, step, reason="summary", **valid):
    run.step = step
    snapshot = FakeSnapshot(run, saver, reason)
    saver.save(snapshot, None, [("train", {"loss": 0.0}), *([("valid", valid)] if valid else [])])
    return snapshot.written


def steps_on_disk(run):
    files = (run.folder / "checkpoints").iterdir()
    return {file.name: json.loads(file.read_text())["step"] for file in files}


def resumed(run, **options):
    saver = Checkpoint(run, **options)
    saver.load_state_dict(json.loads((run.folder / "checkpoints/last.pt").read_text())["saver"])
    return saver


def test_the_last_few_are_kept_and_last_is_the_latest(run):
    saver = Checkpoint(run)
    for step, reason in [(9, "interval"), (10, "request"), (11, "interval"), (11, "end")]:
        save(run, saver, step, reason)
    assert steps_on_disk(run) == {"step-00000010.pt": 10, "step-00000011.pt": 11, "last.pt": 11}


def test_every_checkpoint_can_be_kept(run):
    saver = Checkpoint(run, keep="all")
    for step in range(1, 5):
        save(run, saver, step, "interval")
    assert sorted(steps_on_disk(run).values()) == [1, 2, 3, 4, 4]


def test_the_best_is_in_place_before_its_resume_point(run):
    written = save(run, Checkpoint(run), 5, loss=0.5)
    assert written == [("best.pt", False), ("step-00000005.pt", True), ("last.pt", False)]


def test_the_best_is_remembered_across_a_resume(run):
    saver = Checkpoint(run)
    save(run, saver, 1, loss=0.5)
    save(run, saver, 2, loss=0.1)
    assert save(run, resumed(run), 3, loss=0.7) == []
    assert steps_on_disk(run)["best.pt"] == 2


def test_a_resume_that_monitors_another_metric_forgets_the_old_best(run):
    save(run, Checkpoint(run), 1, loss=2.0)
    save(run, resumed(run, monitor=Monitor("max accuracy")), 2, loss=3.0, accuracy=0.4)
    assert steps_on_disk(run)["best.pt"] == 2


def test_each_monitor_has_its_own_file_and_direction(run):
    monitors = [Monitor("max accuracy"), Monitor("min loss"), Monitor("min train.loss")]
    saver = Checkpoint(run, monitor=monitors)
    for step, (accuracy, loss) in enumerate([(0.5, 0.9), (0.8, 0.7), (0.6, 0.3)], start=1):
        save(run, saver, step, accuracy=accuracy, loss=loss)
    best = {name: step for name, step in steps_on_disk(run).items() if name.startswith("best")}
    assert best == {"best.pt": 2, "best-loss.pt": 3, "best-train.loss.pt": 1}


def test_without_validation_a_summary_writes_nothing(run):
    run.data = class_data(sizes={"train": 80})
    assert save(run, Checkpoint(run), 1) == []


def test_a_later_checkpoint_from_an_abandoned_attempt_evicts_no_current_checkpoint(run):
    saver = Checkpoint(run, keep=1)
    save(run, saver, 50, "interval")
    save(run, saver, 20, "interval")
    assert steps_on_disk(run)["step-00000020.pt"] == 20
