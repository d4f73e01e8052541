"""Builds a plan's components, in an order that makes the run a function of its seed."""

import copy
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pipetrain.api.data import Data
from pipetrain.api.errors import InputError, choices
from pipetrain.api.span import Span
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.training import cuda, randomness
from pipetrain.training.building.build import Builder
from pipetrain.training.building.devices import choose_device
from pipetrain.training.data.feed import Feed, is_whole_batch
from pipetrain.training.data.prepare import Prepared, as_data, prepare
from pipetrain.training.data.samples import Picker
from pipetrain.training.data.streams import StreamFeed
from pipetrain.training.log import Log
from pipetrain.training.metrics import Metrics
from pipetrain.training.modes import Flags, flags_of
from pipetrain.training.optimizers import parameter_groups, parameters_of
from pipetrain.training.processes.shared_update import SharedUpdater
from pipetrain.training.processes.world import ALONE, World
from pipetrain.training.recorder import Recorder
from pipetrain.training.schedules import METHODS, Schedules, TorchSchedule
from pipetrain.training.update import Updater
from pipetrain.training.view import Facts, View


class Assembly:
    """Each `build_*` needs those above it. Using a trained model takes only some of them."""

    data: Prepared
    feeds: dict[str, Feed | StreamFeed]
    recorders: dict[str, Recorder]
    schedules: Schedules
    updater: Updater

    def __init__(self, plan: Plan, folder: Path, log: Log, world: World = ALONE) -> None:
        self.plan = plan
        self.facts = Facts(plan, folder, choose_device(plan, world), log, world)
        self.view = View(self.facts)
        self.builder = Builder(self.facts, self.named)
        self.metrics: list[str] = []
        """The names of those in use."""
        self.flags_as_built: dict[str, Flags] = {}
        self._drives: dict[str, list[str]] = {}
        self._named: dict[tuple[str, str], Any] = {}

    def build_for_training(self) -> None:
        if self.facts.data is None:
            self.build_data()
        self.build_recorders()
        self.build_models()
        self.build_updater()
        self.build_schedules()

    def build_data(self, known_classes: Sequence[str] | None = None) -> None:
        plan, loader, build = self.plan, self.plan.loader, self.builder.build
        randomness.seed_globals(plan.run.seed, self.facts.device)
        built = build(plan.data)
        fits = isinstance(built, Data | Iterable) or hasattr(built, "__len__")
        self.builder.require(plan.data, fits, 'a dataset, or splits as {"train": dataset, ...}')
        collate, adapter = (
            build(part) if isinstance(part, Component) else part
            for part in (loader.collate, loader.adapter)
        )
        with self.builder.blaming(plan.data):
            data = as_data(built)
            picker = Picker(loader.input, loader.target, collate or data.collate, adapter)
            self.data = prepare(data, picker, plan.split, self.facts.device, known_classes)
        if plan.trial_samples is not None:
            self.data = self.data.sampled(plan.trial_samples)
        self.facts.data = self.data.info
        augment = [self._transform(each) for each in loader.augment]
        with self.builder.blaming(plan.data):
            self.feeds = {
                split: self.data.feed(
                    split, plan, self.facts.world, augment if split == "train" else None
                )
                for split in self.data.splits
            }
        self.facts.epoch_samples = self.feeds["train"].epoch_samples

    def _transform(self, component: Any) -> Any:
        built = self.builder.build(component)
        fits = is_whole_batch(built) or callable(built)
        self.builder.require(component, fits, "a callable or an object with transform_batch")
        return built

    def build_recorders(self) -> None:
        section = self.plan.sections["metrics"]
        has_classes = self.view.data.task == "classification"
        self.metrics = [name for name, each in section.items() if has_classes or not each.implicit]
        optional = [name for name in self.metrics if section[name].implicit]
        self.recorders = {}
        for split in self.feeds:
            # Each split has metrics of its own, since a validation may fall inside an epoch.
            metrics = {name: self._metric(section[name]) for name in self.metrics}
            log = self.facts.log.say if split == "train" else self.facts.log.note
            self.recorders[split] = Recorder(
                split,
                list(self.plan.sections["losses"]),
                list(self.plan.sections["optimizers"]),
                Metrics(metrics, optional, log, self.facts.world),
                self.facts.world,
                cuda.DeviceClock() if self.facts.device.type == "cuda" else None,
            )
        self.builder.directions = {
            name: getattr(metric, "higher_is_better", None) for name, metric in metrics.items()
        }

    def _metric(self, component: Component) -> Any:
        built = self.builder.build(component)
        fits = callable(built) or hasattr(built, "tally") or hasattr(built, "compute")
        self.builder.require(component, fits, "a metric")
        return copy.deepcopy(built) if hasattr(built, "compute") and component.live else built

    def build_models(self) -> None:
        # From here the generators run as after `torch.manual_seed(seed)` in a plain script.
        randomness.seed_globals(self.plan.run.seed, self.facts.device)
        self.facts.models.update(self.section("models"))

    def build_updater(self) -> None:
        plan, facts = self.plan, self.facts
        facts.losses.update(self.section("losses"))
        facts.optimizers.update(self.section("optimizers"))
        step = self.builder.build(plan.step)
        self.builder.require(plan.step, callable(step), "a callable (batch, update)")
        for model in facts.models.values() if plan.run.compile else ():
            # In place, which keeps the state dict's keys.
            model.compile(mode="reduce-overhead" if cuda.suits_graphs(facts) else None)
        self.updater = (Updater if facts.world.size == 1 else SharedUpdater)(step, facts)

    def build_schedules(self) -> None:
        schedules, facts = self.section("schedules"), self.facts
        self.schedules = Schedules(schedules, self._drives, facts.optimizers, facts.world)

    def section(self, section: str) -> dict[str, Any]:
        return {name: self.named(section, name) for name in self.plan.sections[section]}

    def named(self, section: str, name: str) -> Any:
        if (section, name) not in self._named:
            makers: dict[str, Callable[[Component], Any]] = {
                "models": self._model,
                "losses": self._loss,
                "optimizers": self._optimizer,
                "schedules": self._schedule,
                "metrics": self._metric,
                "reporters": lambda component: self._observer(component, "report"),
                "savers": lambda component: self._observer(component, "save"),
            }
            self._named[section, name] = makers[section](self.plan.sections[section][name])
        return self._named[section, name]

    def _model(self, component: Component) -> Any:
        built = self.builder.build(component)
        self.builder.require(component, isinstance(built, nn.Module), "a torch.nn.Module")
        # A pretrained model often comes in evaluation mode. Layers set so one by one stay so.
        if not built.training:
            built.train()
        self.flags_as_built[component.key.partition(".")[2]] = flags_of(built)
        return built

    def _loss(self, component: Component) -> Any:
        built = self.builder.build(component)
        self.builder.require(component, callable(built), "a callable (output, target)")
        return built

    def _optimizer(self, component: Component) -> Any:
        # A loss may have parameters of its own, such as a learnt temperature.
        losses = {f"losses.{name}": loss for name, loss in self.section("losses").items()}
        modules = self.section("models") | {
            name: loss for name, loss in losses.items() if isinstance(loss, nn.Module)
        }
        first = []
        if component.bound:
            with self.builder.blaming(component):
                first.append(parameter_groups(modules, component.settings))
        built = self.builder.build(component, *first)
        self.builder.require(component, isinstance(built, torch.optim.Optimizer), "an optimizer")
        own = {parameter for module in modules.values() for parameter in module.parameters()}
        if own.isdisjoint(parameters_of(built)):
            place = self.plan.locate(component.key)
            raise InputError(f"{place}: it holds no parameter of the pipeline's models")
        return built

    def _schedule(self, component: Component) -> Any:
        name, every = component.key.partition(".")[2], list(self.plan.sections["optimizers"])
        stated = component.settings.get(
            "optimizer", name if name in every and name != "main" else None
        )
        self._drives[name] = drives = [stated] if stated else every
        if component.bound and len(drives) > 1:
            place = self.plan.locate(component.key)
            raise InputError(
                f'{place}: say which it drives, with optimizer = "..."; {choices(every)}'
            )
        first = [self.named("optimizers", drives[0])] if component.bound else []
        built = self.builder.build(component, *first)
        if any(hasattr(built, method) for method in METHODS):
            heeded = {"every": False, "optimizer": component.bound or hasattr(built, "rate")}
            for key in component.settings:
                if not heeded[key]:
                    place = self.plan.locate(f"{component.key}.{key}")
                    raise InputError(f'{place}: "{component.use}" makes no use of it; remove it')
            return built
        wanted = f"a torch scheduler or an object with one of {', '.join(METHODS)}"
        self.builder.require(component, hasattr(built, "step"), wanted)
        if isinstance(built, ReduceLROnPlateau) and "every" in component.settings:
            place = self.plan.locate(f"{component.key}.every")
            raise InputError(f"{place}: this scheduler is stepped at each validation; remove it")
        interval = component.settings.get("every", Span("1 step"))
        self.builder.built[component] = wrapped = TorchSchedule(built, interval, self.view)
        return wrapped

    def _observer(self, component: Component, method: str) -> Any:
        with randomness.fenced(self.facts.device), self.facts.world.out_of_sight():
            built = self.builder.build(component)
        fits = hasattr(built, method) or callable(built)
        self.builder.require(component, fits, f"an object with a {method} method")
        return built

    def modules(self) -> dict[str, nn.Module]:
        """The models by name, and by key any loss or step that is a module too."""
        others = {
            component.key: built
            for component, built in self.builder.built.items()
            if isinstance(built, nn.Module) and component.key.startswith(("losses.", "step"))
        }
        return self.facts.models | others

    def stateful(self) -> dict[str, Any]:
        """What has state to save besides the models, optimizers and metrics, by key."""
        found = {
            component.key: built
            for component, built in self.builder.built.items()
            if not component.key.startswith(("models.", "optimizers.", "metrics."))
        }
        for name, feed in self.feeds.items():
            if found.get("data") is feed.samples.dataset:
                del found["data"]
            found[f"data:{name}"] = feed if isinstance(feed, StreamFeed) else feed.samples.dataset
        found |= {f"records:{name}": recorder for name, recorder in self.recorders.items()}
        found |= {"data:preprocess": self.view.data.preprocess, "run:scaler": self.updater.scaler}
        return {
            key: each
            for key, each in found.items()
            if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        }
