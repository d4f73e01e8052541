"""Calls the factories, and checks that each gave what its stage needs."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.errors import InputError, choices
from pipetrain.api.monitor import Monitor
from pipetrain.api.reading import Rule
from pipetrain.api.restoring import restoring
from pipetrain.build import units_hook
from pipetrain.build.current_task import CurrentTask
from pipetrain.build.devices import choose_device, move_module
from pipetrain.build.error_context import error_context, title
from pipetrain.build.progress import Progress
from pipetrain.build.view import RunParts, View
from pipetrain.checkpoints import frozen
from pipetrain.data.prepare import PreparedData
from pipetrain.data.token_counts import TokenCounts
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Component, Plan, Ref
from pipetrain.pipeline.signature import is_torchs
from pipetrain.records.log import Log
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.modes import Flags, flags_of
from pipetrain.torch_utils.switches import TorchSwitches


class Builder(RunParts):
    """Builds each component once, filling in nested components, references and the host's types.

    It lasts only until `build_run` has made the `RunState`. Until then the factories' view shows
    what it has built so far.
    """

    data: PreparedData | None = None
    batch: Batch | None = None
    output = None
    restored_models: Collection[str] = ()
    """Those whose weights a checkpoint is about to replace."""
    task: CurrentTask
    """It is built straight after the data."""

    def __init__(self, plan: Plan, folder: Path, log: Log, strategy: Strategy) -> None:
        self.plan, self.folder, self.log, self.strategy = plan, folder, log, strategy
        self.device = choose_device(plan, strategy)
        self.switches = TorchSwitches(plan, self.device)
        self.step_losses: dict[str, Any] = {}
        """The losses as components see them, where that is not as they were built."""
        self.monitors: dict[str, Monitor] = {}
        self.view, self.progress = View(self, self.monitors, self.step_losses), Progress()
        self.data_info: DataInfo | None = None
        self.epoch_samples: int | None = None
        self.epoch_batches: int | None = None
        self.token_counts: Mapping[str, TokenCounts | None] = {}
        self.models: dict[str, nn.Module] = {}
        self.losses: dict[str, Any] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.components: dict[Component, Any] = {}
        self.initial_flags: dict[str, Flags] = {}
        self.frozen_digests: dict[str, frozen.Digests] = {}
        self.directions: dict[str, bool | None] = {}
        self.monitored: dict[tuple[str, str], str] = {}
        self.makers: dict[str, Callable[[Builder, Component], Any]] = {
            "models": Builder._model,
            "losses": partial(Builder.build, fits=callable, wanted="a callable (output, target)"),
            "metrics": Builder.metric,
            "reporters": partial(Builder._observer, method="report"),
            "savers": partial(Builder._observer, method="save"),
        }
        """How each section's tables are built. Training adds optimizers and schedules."""
        self._named: dict[Ref, Any] = {}
        self.came_in_eval: dict[str, set[nn.Module]] = {}
        self._draws_after_models: dict[str, Any] | None = None

    def build(
        self,
        component: Component,
        *first: Any,
        fits: Callable[[Any], bool] = lambda built: True,
        wanted: str = "",
    ) -> Any:
        """Call a factory. What it gives is refused unless it `fits`, as not being `wanted`."""
        options = {
            name: self._value(value, f"{component.key}.{name}")
            for name, value in component.options.items()
        }
        with error_context(self.plan, component):
            for name, kind in component.injected.items():
                options[name] = self.view.data if kind is DataInfo else self.view
            if not component.direct:
                built = self._call(component, first, options)
            else:
                built = _with_options(component.factory, options)
        if not fits(built):
            given = f"{title(self.plan, component)} gave a {type(built).__name__}"
            raise InputError(f"{self.plan.locate(component.key)}: {given}, not {wanted}")
        if isinstance(built, nn.Module) and component.section not in ("data", "loader"):
            with error_context(self.plan, component):
                move_module(built, self.device)
        self.components[component] = built
        return built

    def option(self, component: Component, name: str) -> Any:
        """One of its options, built by itself. None if the table does not have it."""
        return self._value(component.options.get(name), f"{component.key}.{name}")

    def _call(self, component: Component, first: Sequence[Any], options: dict[str, Any]) -> Any:
        # Only for a model's own table: one nested in it may be kept out of the state dict.
        is_restored = component.section == "models" and component.name in self.restored_models
        try:
            with restoring(is_restored):
                return component.factory(*first, **options)
        except (ValueError, TypeError, AssertionError) as error:
            if not is_torchs(component.factory) or isinstance(error, InputError):
                raise
            raise InputError(f'"{component.use}" refuses its options: {error}') from error

    def build_models(self) -> None:
        # From here the generators run as after `torch.manual_seed(seed)` in a plain script.
        if self._draws_after_models is not None:
            rng.set_state(self._draws_after_models, self.device)
            for name, model in self.models.items():  # The data may have added layers.
                move_module(model, self.device)
                self.initial_flags[name] = flags_of(model)
            return
        rng.seed_globals(self.plan.run.seed, self.device)
        self.models.update(self.section("models"))

    def build_models_early(self) -> None:
        """For a data factory that asks for them. Every component gets the draws that it would."""
        if self.data_info is None and not self.models:
            with rng.fork_rng(self.device):
                self.build_models()
                self._draws_after_models = rng.get_state(self.device)

    def section(self, section: str) -> dict[str, Any]:
        return {name: self.table(Ref(section, name)) for name in self.plan.sections[section]}

    def metric(self, component: Component) -> Any:
        """A new one at each call, since every split needs its own."""
        built = self.build(
            component, fits=has_any("__call__", "tally", "compute"), wanted="a metric"
        )
        return copy.deepcopy(built) if hasattr(built, "compute") and component.live else built

    def table(self, ref: Ref) -> Any:
        if ref not in self._named:
            make = self.makers.get(ref.section, Builder._outside_training)
            self._named[ref] = make(self, self.plan.sections[ref.section][ref.name])
        return self._named[ref]

    def _model(self, component: Component) -> Any:
        built = self.build(component, fits=is_a(nn.Module), wanted="a torch.nn.Module")
        if hasattr(self, "task"):  # A model that the data refers to is built before the task.
            units_hook.take_off(built, self.task.task)
        # A pretrained part often comes in evaluation mode. Earlier releases' runs leave it so.
        step_keeps_modes = getattr(self.plan.step.factory, "keeps_modes", False)
        keeps_modes = step_keeps_modes or not Rule.TRAIN_MODE_AT_BUILD.applies()
        if not keeps_modes and (in_eval := {it for it in built.modules() if not it.training}):
            self.came_in_eval[component.name] = in_eval
        if not (keeps_modes and built.training):
            built.train()
        self.initial_flags[component.name] = flags_of(built)
        # A factory that was told of a checkpoint may not have given its real first weights.
        is_as_ever = component.name not in self.restored_models
        if is_as_ever and (digests := frozen.digests_as_built(built)):
            self.frozen_digests[component.name] = digests
        return built

    def _outside_training(self, component: Component) -> Any:
        """A model or the data may refer to a schedule, such as one that anneals a temperature."""
        if component.bound:
            raise InputError(
                f"{self.plan.locate(component.key)}: the data or the task refers to it, but it "
                "needs an optimizer, which only training has; replace that ref with --set"
            )
        return self.build(component)

    def _observer(self, component: Component, method: str) -> Any:
        wanted = f"an object with a {method} method"
        with rng.fork_rng(self.device), self.strategy.hide_process_group():
            return self.build(component, fits=has_any(method, "__call__"), wanted=wanted)

    def _value(self, value: Any, key: str) -> Any:
        if isinstance(value, Component):
            return self.build(value)
        if isinstance(value, Ref):
            return self.table(value)
        if isinstance(value, Monitor):
            return self._monitor(value, key)
        if isinstance(value, Tensor | np.ndarray):
            # A copy, since the plan may be built again.
            value, is_for_data = copy.deepcopy(value), key.startswith(("data.", "loader."))
            return value if is_for_data or isinstance(value, np.ndarray) else value.to(self.device)
        if type(value) in (list, tuple):
            return type(value)(self._value(item, key) for item in value)
        if type(value) is dict:
            return {name: self._value(item, key) for name, item in value.items()}
        return value

    def _monitor(self, written: Monitor, key: str) -> Monitor:
        monitor, place = Monitor(str(written)), self.plan.locate(key)
        is_loss = monitor.name == "loss" or monitor.name.startswith("loss_")
        known = self.directions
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
        vars(bound).update({name: it for name, it in vars(function).items() if name[0] != "_"})
    return bound


def has_any(*methods: str) -> Callable[[Any], bool]:
    return lambda built: any(hasattr(built, method) for method in methods)


def is_a(kind: type) -> Callable[[Any], bool]:
    return lambda built: isinstance(built, kind)
