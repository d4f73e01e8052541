"""The default saver: the last few checkpoints, and the best."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pipetrain import InputError, Monitor, Rows, RunView, Snapshot, Span, Summary
from pipetrain.builtin.core.best import Best
from pipetrain.builtin.options import Count

_STEP_FILE = re.compile(r"step-(\d+)\.pt")


class Checkpoint:
    """Keeps the last `keep` checkpoints, and the best by each `monitor` (the validation loss).

    The first monitor's is best.pt and the others' are best-NAME.pt. last.pt is the latest.
    """

    def __init__(
        self,
        run: RunView,
        *,
        every: Span = Span("5 minutes"),
        keep: Count | Literal["all"] = 2,
        monitor: Monitor | list[Monitor] | None = None,
    ) -> None:
        self.every = every
        self._run, self._keep = run, keep
        if monitor is None:
            monitor = [Monitor("min loss")] if "valid" in run.data.sizes else []
        self._bests: dict[str, Best] = {}
        for each in monitor if isinstance(monitor, list) else [monitor]:
            name = each.name if each.split == "valid" else f"{each.split}.{each.name}"
            file = f"best-{name}.pt" if self._bests else "best.pt"
            if file in self._bests:
                raise InputError(f'"{name}" is monitored twice', option="monitor")
            self._bests[file] = Best(each)

    def save(
        self, snapshot: Snapshot, rows: Rows, summaries: Sequence[tuple[str, Summary]]
    ) -> None:
        improved = self._new_bests(summaries)
        if snapshot.reason == "summary" and not improved:
            return
        folder = self._run.folder / "checkpoints"
        folder.mkdir(exist_ok=True)
        # The order makes a kill harmless: no resume point knows of a best that is not on disk,
        # and nothing is removed before its successor is in place.
        for file in improved:
            snapshot.write(folder / file, resume_point=False)
        latest = folder / f"step-{self._run.step:08d}.pt"
        snapshot.write(latest)
        try:
            _link(latest, folder / "last.pt")
        except OSError:
            # FAT and many network file systems have no hard links.
            snapshot.write(folder / "last.pt")
        self._prune(folder)

    def _new_bests(self, summaries: Sequence[tuple[str, Summary]]) -> list[str]:
        improved = []
        for file, best in self._bests.items():
            values = [best.monitor.read(split, summary) for split, summary in summaries]
            beaten = [best.beaten_by(value) for value in values if value is not None]
            if any(beaten):
                improved.append(file)
        return improved

    def _prune(self, folder: Path) -> None:
        if self._keep == "all":
            return
        # A later step is one that a resume went back from, and must not push out a sound one.
        earlier = {
            int(match[1]): file
            for file in folder.iterdir()
            if (match := _STEP_FILE.fullmatch(file.name)) and int(match[1]) <= self._run.step
        }
        for step in sorted(earlier)[: -self._keep]:
            earlier[step].unlink()

    def state_dict(self) -> dict[str, Any]:
        return {file: best.state_dict() for file, best in self._bests.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for file, best in self._bests.items():
            best.load_state_dict(state.get(file, {}))


def _link(source: Path, name: Path) -> None:
    temporary = name.with_name(f".{name.name}.link")
    temporary.unlink(missing_ok=True)
    temporary.hardlink_to(source)
    temporary.replace(name)
