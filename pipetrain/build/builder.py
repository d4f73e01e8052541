"""Calls the factories, and checks that each returns what its section needs."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from pipetrain.api.data import DataInfo
from pipetrain.api.errors import InputError, choices
from pipetrain.api.members import members_of
from pipetrain.api.monitor import Monitor
from pipetrain.api.protocols import (
    FactoryMethods,
    MetricMethods,
    ReporterMethods,
    SaverMethods,
    ScheduleMethods,
)
from pipetrain.api.reading import Rule
from pipetrain.api.restoring import restoring
from pipetrain.build import units_hook
from pipetrain.build.devices import prepare_for_mps
from pipetrain.build.error_context import describe_component, error_context
from pipetrain.build.parameter_groups import parameter_groups
from pipetrain.build.parts import RunParts
from pipetrain.build.torch_schedule import TorchSchedule
from pipetrain.build.view import View
from pipetrain.checkpoints import frozen
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Component, Plan, Ref
from pipetrain.pipeline.signature import is_from_torch
from pipetrain.records.log import Log
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.modes import flags_of

_SCHEDULE_METHODS = "before_step, after_step, summary, rate, evaluation_weights"


class Builder(RunParts):
    """Builds each component once, filling in nested components, refs and the host's types.

    A component is built when it is first asked for, so a ref builds its table ahead of its turn.
    """

    def __init__(self, plan: Plan, folder: Path, log: Log, strategy: Strategy) -> None:
        super().__init__(plan, folder, log, strategy)
        self.view = View(self, self._build_models_for_data)
        self.restored_models: Collection[str] = ()
        """The names of the models whose weights a checkpoint is about to replace."""
        self.built_in_eval_mode: dict[str, set[nn.Module]] = {}
        """For each model, the layers that its factory left in evaluation mode."""
        self._tables: dict[Ref, Any] = {}
        self._being_built: set[Ref] = set()
        self._rng_after_models: dict[str, Any] | None = None

    def build(
        self,
        component: Component,
        *arguments: Any,
        is_valid: Callable[[Any], bool] = lambda built: True,
        expected: str = "",
    ) -> Any:
        """Calls a factory. A result that fails `is_valid` is refused, as not being `expected`."""
        options = {name: self.option(component, name) for name in component.options}
        with error_context(self.plan, component):
            for name, kind in component.injected.items():
                options[name] = self.view.data if kind is DataInfo else self.view
            if component.is_plain_function:
                built = _with_options(component.factory, options)
            else:
                built = self._call(component, arguments, options)
        if not is_valid(built):
            given = f"{describe_component(self.plan, component)} gave a {type(built).__name__}"
            raise InputError(f"{self.plan.locate(component.key)}: {given}, not {expected}")
        if isinstance(built, nn.Module) and component.section not in ("data", "loader"):
            with error_context(self.plan, component):
                self._place(built, component.section)
        self.components[component] = built
        return built

    def option(self, component: Component, name: str) -> Any:
        """Builds a single option of a component. None if the table does not have it."""
        return self._resolve(component.options.get(name), f"{component.key}.{name}")

    def _call(self, component: Component, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        # Not for a component nested in a model, whose weights may not be in the state dict.
        is_restored = component.section == "models" and component.name in self.restored_models
        try:
            with restoring(is_restored):
                return component.factory(*arguments, **options)
        except (ValueError, TypeError, AssertionError) as error:
            if not is_from_torch(component.factory) or isinstance(error, InputError):
                raise
            raise InputError(f'"{component.use}" refuses its options: {error}') from error

    def _place(self, module: nn.Module, section: str) -> None:
        """Done as each module is built, since the next factory may call it on the device."""
        if self.device.type == "mps":
            prepare_for_mps(module)
        if section == "models":
            self.strategy.place(module, self.device)
        else:
            module.to(self.device)

    def build_models(self) -> None:
        """Seeds first, so the models get the weights that a script with that seed gives them."""
        if self._rng_after_models is not None:  # The data's factory had them built.
            rng.set_state(self._rng_after_models, self.device)
            for name, model in self.models.items():  # The data may have added layers.
                self._place(model, "models")
                self.initial_flags[name] = flags_of(model)
            return
        rng.seed_globals(self.plan.run.seed, self.device)
        self.models.update(self.build_section("models"))

    def _build_models_for_data(self) -> None:
        """For a data factory that reads `run.models`. No component's random numbers change."""
        if self.data_info is None and not self.models:
            with rng.fork_rng(self.device):
                self.build_models()
                self._rng_after_models = rng.get_state(self.device)

    def distribute(self, section: str) -> None:
        """Hands a section's modules to the strategy, which may replace their parameters."""
        new = {
            key: built
            for name, built in self.build_section(section).items()
            if isinstance(built, nn.Module) and (key := f"{section}.{name}") not in self.attached
        }
        if new:
            self.strategy.attach(new, self.plan, self.device)
            self.attached |= new

    def build_section(self, section: str) -> dict[str, Any]:
        return {name: self._table(Ref(section, name)) for name in self.plan.sections[section]}

    def build_metric(self, component: Component) -> Any:
        """Builds a new metric at each call, since each split needs its own."""
        built = self.build(component, is_valid=_is_metric, expected="a metric")
        accumulates = members_of(built, MetricMethods).compute is not None
        return copy.deepcopy(built) if accumulates and component.live else built

    def _table(self, ref: Ref) -> Any:
        if ref not in self._tables:
            component = self.plan.sections[ref.section][ref.name]
            if ref in self._being_built:  # `check` has refused every cycle of refs alone.
                raise InputError(
                    f"{self.plan.locate(component.key)}: it is in a cycle of refs, since the "
                    "optimizers are built from the models and losses. Take a pipetrain.RunView "
                    "instead, and read its optimizers during training"
                )
            self._being_built.add(ref)
            try:
                self._tables[ref] = self._build_table(component)
            finally:
                self._being_built.remove(ref)
        return self._tables[ref]

    def _build_table(self, component: Component) -> Any:
        match component.section:
            case "models":
                return self._model(component)
            case "losses":
                return self.build(
                    component, is_valid=callable, expected="a callable (output, target)"
                )
            case "metrics":
                return self.build_metric(component)
            case "optimizers":
                return self._optimizer(component)
            case "schedules":
                return self._schedule(component)
            case "reporters":
                return self._observer(component, "report", _is_reporter)
            case _:
                return self._observer(component, "save", _is_saver)

    def _model(self, component: Component) -> Any:
        built = self.build(component, is_valid=is_a(nn.Module), expected="a torch.nn.Module")
        if self.has_task:  # A model that the data refers to is built before the task.
            units_hook.remove_hook(built, self.task.task)
        # A pretrained part often comes in evaluation mode. Earlier releases' runs leave it so.
        step_keeps_modes = members_of(self.plan.step.factory, FactoryMethods).keeps_modes
        keeps_modes = step_keeps_modes or not Rule.TRAIN_MODE_AT_BUILD.applies()
        eval_layers = {layer for layer in built.modules() if not layer.training}
        if eval_layers and not keeps_modes:
            self.built_in_eval_mode[component.name] = eval_layers
        if not (keeps_modes and built.training):
            built.train()
        self.initial_flags[component.name] = flags_of(built)
        # A factory that knows of a checkpoint may have skipped loading its pretrained weights.
        has_initial_weights = component.name not in self.restored_models
        if has_initial_weights and (digests := frozen.digests_as_built(built)):
            self.frozen_digests[component.name] = digests
        return built

    def _optimizer(self, component: Component) -> Any:
        # A loss may have parameters too, such as a learnt temperature.
        losses = {f"losses.{name}": loss for name, loss in self.build_section("losses").items()}
        modules = self.build_section("models") | {
            key: loss for key, loss in losses.items() if isinstance(loss, nn.Module)
        }
        # Done already, unless a ref from the data, the task or a metric builds this one early.
        self.distribute("models")
        self.distribute("losses")
        with error_context(self.plan, component):
            settings = component.settings
            arguments = [parameter_groups(modules, settings)] if component.gets_host_arg else []
        return self.build(component, *arguments, is_valid=is_a(Optimizer), expected="an optimizer")

    def optimizers_driven_by(self, schedule: Component) -> list[str]:
        """The optimizer that a schedule names or shares its name with, or else all of them."""
        names = list(self.plan.sections["optimizers"])
        namesake = schedule.name if schedule.name in names and schedule.name != "main" else None
        named = schedule.settings.get("optimizer", namesake)
        return [named] if named else names

    def _schedule(self, component: Component) -> Any:
        driven = self.optimizers_driven_by(component)
        if component.gets_host_arg and len(driven) > 1:
            raise InputError(
                f'{self.plan.locate(component.key)}: say which it drives, with optimizer = "..."; '
                f"{choices(driven)}"
            )
        arguments = [self._table(Ref("optimizers", driven[0]))] if component.gets_host_arg else []
        expected = f"a torch scheduler or an object with one of {_SCHEDULE_METHODS}"
        built = self.build(component, *arguments, is_valid=_is_schedule, expected=expected)
        if not _has_schedule_methods(built):
            with error_context(self.plan, component):
                schedule = TorchSchedule(built, component.settings.get("every"), self.view)
            self.components[component] = schedule
            return schedule
        sets_rates = members_of(built, ScheduleMethods).rate is not None
        is_used = {"every": False, "optimizer": component.gets_host_arg or sets_rates}
        for key in component.settings:
            if not is_used[key]:
                place = self.plan.locate(f"{component.key}.{key}")
                raise InputError(f'{place}: "{component.use}" makes no use of it; remove it')
        return built

    def _observer(self, component: Component, method: str, is_valid: Callable[[Any], bool]) -> Any:
        expected = f"an object with a {method} method"
        with rng.fork_rng(self.device), self.strategy.hide_process_group():
            return self.build(component, is_valid=is_valid, expected=expected)

    def _resolve(self, value: Any, key: str) -> Any:
        """An option's value, with its nested components and refs built."""
        if isinstance(value, Component):
            return self.build(value)
        if isinstance(value, Ref):
            return self._table(value)
        if isinstance(value, Monitor):
            return self._monitor(value, key)
        if isinstance(value, Tensor | np.ndarray):
            # A copy, since the plan may be built again.
            value, is_for_data = copy.deepcopy(value), key.startswith(("data.", "loader."))
            return value if is_for_data or isinstance(value, np.ndarray) else value.to(self.device)
        if type(value) in (list, tuple):
            return type(value)(self._resolve(item, key) for item in value)
        if type(value) is dict:
            return {name: self._resolve(item, key) for name, item in value.items()}
        return value

    def _monitor(self, written: Monitor, key: str) -> Monitor:
        monitor, place = Monitor(str(written)), self.plan.locate(key)
        is_loss = monitor.name == "loss" or monitor.name.startswith("loss_")
        known = self.higher_is_better
        if not is_loss and monitor.name not in known:
            raise InputError(
                f'{place}: this data has no metric "{monitor.name}"; {choices(["loss", *known])}'
            )
        if monitor.split not in self.view.data.sizes:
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
        self.monitors.setdefault(key, monitor)
        return monitor


def _with_options(function: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    """A plain function as a component. It keeps its members, such as `higher_is_better`."""
    if not options:
        return function
    bound = partial(function, **options)
    if inspect.isfunction(function) and Rule.KEEP_FUNCTION_ATTRIBUTES.applies():
        vars(bound).update(
            {name: member for name, member in vars(function).items() if name[0] != "_"}
        )
    return bound


def _is_metric(built: Any) -> bool:
    methods = members_of(built, MetricMethods)
    return callable(built) or bool(methods.tally or methods.compute)


def _is_reporter(built: Any) -> bool:
    return callable(built) or members_of(built, ReporterMethods).report is not None


def _is_saver(built: Any) -> bool:
    return callable(built) or members_of(built, SaverMethods).save is not None


def _is_schedule(built: Any) -> bool:
    """Anything with a `step` method is taken for a torch scheduler."""
    return _has_schedule_methods(built) or hasattr(built, "step")


def _has_schedule_methods(built: Any) -> bool:
    has = members_of(built, ScheduleMethods)
    return any((has.before_step, has.after_step, has.summary, has.rate, has.evaluation_weights))


def is_a(kind: type) -> Callable[[Any], bool]:
    return lambda built: isinstance(built, kind)
