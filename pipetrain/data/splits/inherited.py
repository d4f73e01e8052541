"""What a run's data inherits from existing weights, so that their outputs keep their meaning."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipetrain.api.errors import InputError, first_few
from pipetrain.api.members import members_of
from pipetrain.api.protocols import FactoryMethods
from pipetrain.data.samples import Split
from pipetrain.data.splits.history import History
from pipetrain.pipeline.plan import Plan
from pipetrain.pipeline.plugins import task_factory


@dataclass(frozen=True)
class ClassOrder:
    """The weights' classes, followed by any new classes. Calling it renumbers a target."""

    inherited: Sequence[str]
    data_classes: Sequence[str]
    by_column: bool
    """Whether a target has a value for each class, and not a class's number."""
    class_key: str | None = None
    """Where a target that is a dict has its class numbers."""

    @cached_property
    def classes(self) -> list[str]:
        return list(dict.fromkeys([*self.inherited, *self.data_classes]))

    @cached_property
    def _numbers(self) -> Tensor:
        number_of = {name: number for number, name in enumerate(self.classes)}
        return torch.tensor([number_of[name] for name in self.data_classes])

    def __call__(self, target: Any) -> Any:
        if _has_class_numbers(target, self.class_key):
            return {**target, self.class_key: self(target[self.class_key])}
        numbers = self._numbers.to(target.device, non_blocking=target.is_cuda)
        if self.by_column:
            wider = target.new_zeros(len(target), len(self.classes), *target.shape[2:])
            return wider.index_copy(1, numbers, target)
        target = target.long()
        # Any other number marks a target to ignore.
        is_class = (target >= 0) & (target < len(numbers))
        return numbers[target * is_class].where(is_class, target)

    def applied_to(self, splits: Mapping[str, Split]) -> dict[str, Split]:
        return {
            name: replace(split, collator=replace(split.collator, relabel=self))
            for name, split in splits.items()
        }

    def describe(self) -> str:
        line, present = (
            "The classes keep the order that the weights have them in.",
            set(self.data_classes),
        )
        if new := self.classes[len(self.inherited) :]:
            line += f" New, after those: {first_few(new)}."
        if absent := [name for name in self.inherited if name not in present]:
            line += f" Kept, with no samples now: {first_few(absent)}."
        return line


@dataclass(frozen=True, kw_only=True)
class InheritedData:
    """The default inherits nothing, as for a new run with new weights."""

    history: History | None = None
    """The history of a run that has already begun, whose stored splits are used again."""
    parent: History | None = None
    """In a warm start, the history of the run whose training samples must not be held out."""
    only_evaluates: bool = False
    """Whether no weights will be trained, so that `evaluate` picks the samples to score."""
    classes: Sequence[str] = ()
    """In the order of the weights' outputs."""
    class_form: str | None = None
    """The `class_form_of` the weights' task."""
    after_fit: Callable[[Any], Sequence[str]] = lambda preprocess: ()
    """Gives the preprocessor the state that the weights expect. Returns lines for the user."""

    @property
    def numbered_classes(self) -> int:
        """The number of the weights' classes if they are named 0, 1, 2 and so on, or else 0."""
        numbers = [str(number) for number in range(len(self.classes))]
        return len(numbers) if numbers == list(self.classes) else 0

    def class_order(
        self, data_classes: Sequence[str], target: Any, numbered: bool, class_key: str
    ) -> ClassOrder | None:
        """None if the data's order of classes stands, as when the weights have none of its classes.

        `target` is a batch's target, and `numbered` says that it holds integers.
        """
        if self.class_form == "amounts" and numbered and self.classes:
            return self._order_of_counts(data_classes)
        known = set(self.classes)
        by_column = isinstance(target, Tensor) and target.shape[1:2] == (len(data_classes),)
        if by_column and numbered:
            # A row of zeros and ones, or a sequence that happens to be as long as the classes.
            form = self.class_form
            by_column = form == "columns" if form else bool((target <= 1).all())
        # Some sets give two classes one name, as ImageNet does with "crane".
        ambiguous = len(known) < len(self.classes) or len(set(data_classes)) < len(data_classes)
        if list(data_classes) == list(self.classes) or known.isdisjoint(data_classes) or ambiguous:
            return None
        is_by_class = numbered or by_column or _has_class_numbers(target, class_key)
        return ClassOrder(self.classes, data_classes, by_column, class_key) if is_by_class else None

    def _order_of_counts(self, data_classes: Sequence[str]) -> ClassOrder | None:
        """For counts that the data lists as classes, and that the weights regress on by number."""
        if list(data_classes) == list(self.classes):
            return None
        if set(data_classes) <= set(self.classes):
            return ClassOrder(self.classes, data_classes, False)
        if self.numbered_classes and all(
            re.fullmatch(r"0|[1-9][0-9]{0,4}", name) for name in data_classes
        ):
            count = max(self.numbered_classes, *(int(name) + 1 for name in data_classes))
            return ClassOrder([str(number) for number in range(count)], data_classes, False)
        raise InputError(
            "the weights were fitted to class numbers, and these targets have others; train with "
            'task = "regression" under [data]'
        )


def _has_class_numbers(target: Any, key: str | None) -> bool:
    numbers = target.get(key) if isinstance(target, Mapping) else None
    return isinstance(numbers, Tensor) and not numbers.is_floating_point()


def class_form_of(plan: Plan, task: str | None) -> str | None:
    """The `class_form` that a task's factory declares, or else "numbers". None without a task."""
    if not task:
        return None
    return members_of(task_factory(plan, task), FactoryMethods).class_form or "numbers"


def classes_and_task(plan: Plan, checkpoint: Mapping[str, Any]) -> tuple[list[str], str | None]:
    """A checkpoint's classes, in the order of its outputs, and the name of its task."""
    task = checkpoint.get("task") or {"use": None, "state": {}}
    classes = checkpoint.get("data", {}).get("classes")
    if not classes and class_form_of(plan, task["use"]) in ("columns", "amounts"):
        classes = task["state"].get("names")
    return list(classes or ()), task["use"]
