"""What a run's data takes over from weights that exist already, so that they keep their meaning."""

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
    """The weights' classes and then the new ones. It renumbers the data's targets to match."""

    inherited: Sequence[str]
    own: Sequence[str]
    by_column: bool
    """Whether a target has a value for each class, and not a class's number."""
    class_key: str | None = None
    """Where a target that is a dict has its class numbers."""

    @cached_property
    def classes(self) -> list[str]:
        return list(dict.fromkeys([*self.inherited, *self.own]))

    @cached_property
    def _numbers(self) -> Tensor:
        number_of = {name: number for number, name in enumerate(self.classes)}
        return torch.tensor([number_of[name] for name in self.own])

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
            name: replace(each, collator=replace(each.collator, relabel=self))
            for name, each in splits.items()
        }

    def describe(self) -> str:
        line, own = "The classes keep the order that the weights have them in.", set(self.own)
        if new := self.classes[len(self.inherited) :]:
            line += f" New, after those: {first_few(new)}."
        if absent := [name for name in self.inherited if name not in own]:
            line += f" Kept, with no samples now: {first_few(absent)}."
        return line


@dataclass(frozen=True, kw_only=True)
class InheritedData:
    """The default carries nothing, as for a new run with new weights."""

    own: History | None = None
    """Of a run that has begun, whose stored splits are used again."""
    parent: History | None = None
    """In a warm start, of the run whose training samples must not be held out."""
    only_evaluates: bool = False
    """Whether no weights will be trained, so that `evaluate` picks the samples to score."""
    classes: Sequence[str] = ()
    """In the order of the weights' outputs."""
    target_form: str | None = None
    """That of the weights' task, from `target_form_of`."""
    after_fit: Callable[[Any], Sequence[str]] = lambda preprocess: ()
    """Gives the preprocessor the state that the weights expect. Returns lines for the user."""

    @property
    def numbered_classes(self) -> int:
        """How many classes the weights have, if those are known by their numbers alone."""
        numbers = [str(number) for number in range(len(self.classes))]
        return len(numbers) if numbers == list(self.classes) else 0

    def class_order(
        self, own: Sequence[str], target: Any, numbered: bool, class_key: str
    ) -> ClassOrder | None:
        """None if the data's own order stands, as it does when no class is one of the weights'.

        `target` is a batch's, and `numbered` says that it holds whole numbers.
        """
        if self.target_form == "amounts" and numbered and self.classes:
            return self._order_of_counts(own)
        known = set(self.classes)
        by_column = isinstance(target, Tensor) and target.shape[1:2] == (len(own),)
        if by_column and numbered:
            # A row of zeros and ones, or a sequence that happens to be as long as the classes.
            form = self.target_form
            by_column = form == "columns" if form else bool((target <= 1).all())
        # Some sets give two classes one name, as ImageNet does with "crane".
        ambiguous = len(known) < len(self.classes) or len(set(own)) < len(own)
        if list(own) == list(self.classes) or known.isdisjoint(own) or ambiguous:
            return None
        is_by_class = numbered or by_column or _has_class_numbers(target, class_key)
        return ClassOrder(self.classes, own, by_column, class_key) if is_by_class else None

    def _order_of_counts(self, own: Sequence[str]) -> ClassOrder | None:
        """The data has made classes of its counts, and the weights were fitted to their numbers."""
        if list(own) == list(self.classes):
            return None
        if set(own) <= set(self.classes):
            return ClassOrder(self.classes, own, False)
        if self.numbered_classes and all(re.fullmatch(r"0|[1-9][0-9]{0,4}", it) for it in own):
            most = max(self.numbered_classes, *(int(name) + 1 for name in own))
            return ClassOrder([str(number) for number in range(most)], own, False)
        raise InputError(
            "the weights were fitted to class numbers, and these targets have others; train with "
            'task = "regression" under [data]'
        )


def _has_class_numbers(target: Any, key: str | None) -> bool:
    numbers = target.get(key) if isinstance(target, Mapping) else None
    return isinstance(numbers, Tensor) and not numbers.is_floating_point()


def target_form_of(plan: Plan, task: str | None) -> str | None:
    """The `target_form` that a task's factory declares, or else "numbers". None without a task."""
    if not task:
        return None
    return members_of(task_factory(plan, task), FactoryMethods).target_form or "numbers"


def classes_and_task(plan: Plan, checkpoint: Mapping[str, Any]) -> tuple[list[str], str | None]:
    """A checkpoint's classes, in the order of its outputs, and the name of its task."""
    task = checkpoint.get("task") or {"use": None, "state": {}}
    classes = checkpoint.get("data", {}).get("classes")
    if not classes and target_form_of(plan, task["use"]) in ("columns", "amounts"):
        classes = task["state"].get("names")
    return list(classes or ()), task["use"]
