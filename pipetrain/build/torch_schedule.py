"""Makes a schedule of one of torch's learning-rate schedulers."""

from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pipetrain.api.errors import InputError
from pipetrain.api.monitor import Monitor
from pipetrain.api.protocols import ScheduleMethods, Summary
from pipetrain.api.reading import Rule
from pipetrain.api.restoring import loss_has_changed
from pipetrain.api.span import Span
from pipetrain.api.view import RunView

# Only the schedulers whose docs name the unit. The others count "iterations", which may be batches
# or epochs, and a subclass may count anything.
_DOCUMENTED_INTERVALS: dict[type, str] = {
    lr_scheduler.StepLR: "1 epoch",
    lr_scheduler.MultiStepLR: "1 epoch",
    lr_scheduler.ExponentialLR: "1 epoch",
    lr_scheduler.OneCycleLR: "1 step",
    lr_scheduler.CyclicLR: "1 step",
}


class TorchSchedule(ScheduleMethods):
    """Steps a torch scheduler at an interval; ReduceLROnPlateau, with each validation loss."""

    reads_checkpoints = False

    def __init__(self, scheduler: Any, every: Span | None, run: RunView) -> None:
        self.scheduler = scheduler
        self._every, self._run = _interval(scheduler, every), run
        self._stepped = 0

    def before_step(self) -> None:
        if self._every is not None:
            while self._stepped < int(self._run.passed(self._every)):
                self.scheduler.step()
                self._stepped += 1

    def summary(self, split: str, summary: Summary) -> None:
        watched = "valid" if "valid" in self._run.data.sizes else "train"
        if self._every is None and split == watched:
            self.scheduler.step(Monitor(f"{watched}.loss").read(split, summary))

    def state_dict(self) -> dict[str, Any]:
        return {"stepped": self._stepped, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stepped = state["stepped"]
        self.scheduler.load_state_dict(state["scheduler"])
        if self._every is None and loss_has_changed():  # The plateau's best is of another loss.
            self.scheduler.best, self.scheduler.num_bad_epochs = self.scheduler.mode_worse, 0


def _interval(scheduler: Any, every: Span | None) -> Span | None:
    """How often a torch scheduler is stepped. None means with each validation's loss."""
    is_stored = not Rule.SCHEDULER_INTERVALS.applies()
    if isinstance(scheduler, ReduceLROnPlateau):
        if every is not None:
            raise InputError(
                "this scheduler is stepped at each validation; remove it", option="every"
            )
        if scheduler.mode == "max" and not is_stored:
            raise InputError(
                "this scheduler is given the loss, which should fall; to watch a metric, write "
                'use = "plateau" and monitor = "accuracy"',
                option="mode",
            )
        return None
    if every is not None:
        return every
    if documented := "1 step" if is_stored else _DOCUMENTED_INTERVALS.get(type(scheduler)):
        return Span(documented)
    raise InputError(
        f"{type(scheduler).__name__} may count batches or epochs; say when it is stepped, with "
        'every = "1 step" or every = "1 epoch"'
    )
