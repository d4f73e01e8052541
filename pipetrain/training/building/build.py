"""Calls factories: fills in the host's types, nested components and references."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from pipetrain.api.data import DataInfo
from pipetrain.api.errors import InputError, choices
from pipetrain.api.monitor import Monitor
from pipetrain.pipeline.plan import Component, Ref
from pipetrain.training.data.samples import Samples
from pipetrain.training.view import Facts, View


class Builder:
    def __init__(self, facts: Facts, named: Callable[[str, str], Any]) -> None:
        """`named(section, name)` gives the built component that a reference means."""
        self.built: dict[Component, Any] = {}
        self.monitored: dict[tuple[str, str], str] = {}
        """Where each split and name is asked for."""
        self.directions: dict[str, bool | None] = {}
        """For each metric in use, whether higher is better."""
        self._facts = facts
        self._named = named
        self._view = View(facts)

    def build(self, component: Component, *first: Any) -> Any:
        options = {
            name: self._value(value, f"{component.key}.{name}")
            for name, value in component.options.items()
        }
        with self.blaming(component):
            for name, kind in component.injected.items():
                options[name] = self._view.data if kind is DataInfo else self._view
            if not component.direct:
                built = component.factory(*first, **options)
            else:
                built = partial(component.factory, **options) if options else component.factory
        if isinstance(built, nn.Module) and not component.key.startswith(("data", "loader")):
            built.to(self._facts.device)
        self.built[component] = built
        return built

    def require(self, component: Component, satisfied: bool, wanted: str) -> None:
        if not satisfied:
            given = type(self.built[component]).__name__
            place = self._facts.plan.locate(component.key)
            raise InputError(f"{place}: {self.title(component)} gave a {given}, not {wanted}")

    def require_monitored(self, split: str, summary: Mapping[str, float]) -> None:
        for (watched, name), place in self.monitored.items():
            if watched == split and name not in summary:
                raise InputError(f'{place}: "{name}" gave no single number; {choices(summary)}')

    def title(self, component: Component) -> str:
        """`"acme.wide" (acme-pipetrain 1.0)`, with the distribution if it is a third party's."""
        origin = self._facts.plan.plugins.get(component.use.partition(".")[0], "pipetrain ")
        return f'"{component.use}"' + ("" if origin.startswith("pipetrain ") else f" ({origin})")

    @contextmanager
    def blaming(self, component: Component) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            option = error.option
            key = component.key if option is None else f"{component.key}.{option}"
            if option is not None and option.partition(".")[0] in ("loader", "split"):
                key = option
            raise InputError(f"{self._facts.plan.locate(key)}: {error}") from error
        except Exception as error:
            # A model's factory may be the first to have the data read through.
            reading = any(
                frame.f_code is Samples.read.__code__
                for frame, _ in traceback.walk_tb(error.__traceback__)
            )
            error.add_note(self.note(self._facts.plan.data if reading else component))
            raise

    def note(self, component: Component) -> str:
        return f"Raised in {self.title(component)}, at {self._facts.plan.locate(component.key)}"

    def _value(self, value: Any, key: str) -> Any:
        if isinstance(value, Component):
            return self.build(value)
        if isinstance(value, Ref):
            return self._named(*value)
        if isinstance(value, Monitor):
            return self._monitor(value, key)
        if type(value) in (list, tuple):
            return type(value)(self._value(item, key) for item in value)
        if type(value) is dict:
            return {name: self._value(item, key) for name, item in value.items()}
        return value

    def _monitor(self, written: Monitor, key: str) -> Monitor:
        monitor, place = Monitor(str(written)), self._facts.plan.locate(key)
        is_loss = monitor.name == "loss" or monitor.name.startswith("loss_")
        known: Mapping[str, bool | None] = self.directions
        if not is_loss and monitor.name not in known:
            raise InputError(
                f'{place}: this data has no metric "{monitor.name}"; {choices(["loss", *known])}'
            )
        if monitor.split not in self._view.data.sizes:
            raise InputError(
                f"{place}: there is no validation data to watch; add [split] valid = 0.1, "
                f'or monitor "train.{monitor.name}"'
            )
        if monitor.higher_is_better is None:
            monitor.higher_is_better = False if is_loss else known[monitor.name]
        if monitor.higher_is_better is None:
            raise InputError(
                f'{place}: {monitor.name} does not say which way is better; write "max {monitor}" '
                f'or "min {monitor}"'
            )
        self.monitored[monitor.split, monitor.name] = place
        return monitor
