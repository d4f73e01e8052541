"""The default saver: the last few checkpoints, and the best."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pipetrain
from pipetrain import InputError, Monitor, Rows, RunView, SaverMethods, Snapshot, Span, Summary
from pipetrain.toolkit import Best, Count, Rule

_STEP_FILE = re.compile(r"step-(\d+)\.pt")


@pipetrain.hookimpl
def pipetrain_savers() -> pipetrain.Factories[pipetrain.Saver]:
    return {"checkpoint": Checkpoint}


class Checkpoint(SaverMethods):
    """Keeps the latest checkpoints, and the best ones.

    Args:
        every: How often to write one, besides at each new best, at a stop and at the end.
        keep: How many of the latest to keep. The very latest is also last.pt.
        monitor: The metrics to keep a best checkpoint for. The first one's is best.pt, which has
            the weights that are tested and used, and the others' are best-NAME.pt. The default is
            what `early_stop` or `plateau` watches in validation, or else the validation loss.
            With `[]` the last weights are used.
        use_best: If false, best.pt is kept all the same, and the last weights are tested and used.
        background: Whether training goes on while a copy of a large state is written.
    """

    monitor_priority = 3

    def __init__(
        self,
        run: RunView,
        *,
        every: Span = Span("5 minutes"),
        keep: Count | Literal["all"] = 2,
        monitor: Monitor | list[Monitor] | None = None,
        use_best: bool = True,  # The host reads it from the pipeline.
        background: bool = True,
    ) -> None:
        self.every, self.writes_in_background = every, background
        self._run, self._keep = run, keep
        self._is_default_monitor = False
        if monitor is None and (monitor := _watched_by_schedule(run)) is None:
            monitor = [Monitor("min loss")] if "valid" in run.data.sizes else []
            self._is_default_monitor = Rule.BEST_DEFAULT_MONITOR.applies()
        self._loss_weights: list[dict[str, float]] = []
        self._bests: dict[str, Best] = {}
        monitors = monitor if isinstance(monitor, list) else [monitor]
        for metric in monitors:
            name = metric.name if metric.split == "valid" else f"{metric.split}.{metric.name}"
            file = f"best-{name}.pt" if self._bests else "best.pt"
            if file in self._bests:
                raise InputError(f'"{name}" is monitored twice', option="monitor")
            self._bests[file] = Best(metric, break_ties=True)

    def save(
        self, snapshot: Snapshot, rows: Rows, summaries: Sequence[tuple[str, Summary]]
    ) -> None:
        if self._is_default_monitor and not self._run.minimises_one_loss:
            summaries = []
        if any(split == "valid" for split, _ in summaries):
            self._follow_loss_weights()
        improved = [file for file, best in self._bests.items() if best.update(summaries)]
        if snapshot.reason == "summary" and not improved:
            return
        folder, step = self._run.folder / "checkpoints", self._run.step
        latest = folder / f"step-{step:08d}.pt"
        # This order is safe against a kill: a best is on disk before the checkpoint that records
        # its score, and old checkpoints are removed last.
        paths = [*(folder / file for file in improved), latest, folder / "last.pt"]
        score = _score(self._bests["best.pt"], summaries) if "best.pt" in improved else None
        prune = partial(self._prune, folder, step)
        snapshot.write_as(paths, resume_point=latest, then=prune, score=score)

    def _follow_loss_weights(self) -> None:
        """Resets the best loss when its weights change, or annealing would keep an early best."""
        if not Rule.BEST_RESETS_WITH_LOSS.applies() or self._run.loss_weights == self._loss_weights:
            return
        self._loss_weights = self._run.loss_weights
        for best in self._bests.values():
            if best.monitor.name in ("loss", "loss_total"):
                best.load_state_dict({})

    def _prune(self, folder: Path, latest: int) -> None:
        if self._keep == "all":
            return
        # Files of later steps are left from before a resume, and do not count towards `keep`.
        earlier = {
            int(match[1]): file
            for file in folder.iterdir()
            if (match := _STEP_FILE.fullmatch(file.name)) and int(match[1]) <= latest
        }
        for step in sorted(earlier)[: -self._keep]:
            with suppress(PermissionError):  # Windows cannot delete an open file. Retry later.
                earlier[step].unlink()

    def state_dict(self) -> dict[str, Any]:
        scores: dict[str, Any] = {file: best.state_dict() for file, best in self._bests.items()}
        return scores | ({"loss_weights": self._loss_weights} if self._loss_weights else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loss_weights = state.get("loss_weights", [])
        for file, best in self._bests.items():
            best.load_state_dict(state.get(file, {}))


def _watched_by_schedule(run: RunView) -> Monitor | None:
    """The monitor of `early_stop` or `plateau`, so that best.pt is the checkpoint they chose."""
    if not Rule.BEST_DEFAULT_MONITOR.applies():
        return None
    for use in ("early_stop", "plateau"):
        for name, table in run.pipeline.get("schedules", {}).items():
            monitor = run.monitors.get(f"schedules.{name}.monitor")
            if table["use"] == use and monitor is not None and monitor.split == "valid":
                return monitor
    return None


def _score(best: Best, summaries: Sequence[tuple[str, Summary]]) -> tuple[str, float]:
    monitor = best.monitor
    summary = dict(summaries)[monitor.split]
    column = monitor.column(summary)
    return f"{monitor.split}.{column}", float(summary[column])
