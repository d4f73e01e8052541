"""Calls the data's factory, and builds the splits and their loaders."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from pipetrain.api import columns
from pipetrain.api.data import Data
from pipetrain.api.domain import first_answer
from pipetrain.api.errors import InputError
from pipetrain.api.losses import with_loss_info
from pipetrain.api.members import members_of
from pipetrain.api.protocols import TransformMethods
from pipetrain.build.builder import Builder
from pipetrain.build.error_context import error_context
from pipetrain.build.layouts import set_layouts
from pipetrain.build.loss_info import loss_info_for_data
from pipetrain.build.task import with_task
from pipetrain.data.kept.loaders import keep_loaders
from pipetrain.data.loading.data_loaders import unwrap_dataloaders, with_loader_settings
from pipetrain.data.loading.loader import Loader
from pipetrain.data.prepare import PreparedData, as_data, prepare
from pipetrain.data.samples import Collator
from pipetrain.data.splits.history import History
from pipetrain.data.splits.inherited import InheritedData
from pipetrain.data.token_counts import TokenCounts
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.pipeline.plugins import domains_of
from pipetrain.records.reader import has_record
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.own_generators import OwnGenerators


class BuiltData(NamedTuple):
    """The splits, and a loader for each."""

    prepared: PreparedData
    loaders: dict[str, Loader]


def build_data(
    builder: Builder,
    known_classes: Sequence[str] | None = None,
    training: bool = True,
    inherited: InheritedData | None = None,
) -> BuiltData:
    """Without `training`, the train split too is read once, in order and without augmentation."""
    prepared = (builder.plan.prepare_data or prepare_data)(builder, known_classes, inherited)
    builder.plan = with_loader_settings(builder.plan, prepared.loader_settings)
    plan, loader = builder.plan, builder.plan.loader
    builder.data = prepared = with_task(builder, prepared)
    if plan.limit_samples is not None:
        prepared = prepared.subsampled(plan.limit_samples)
    if builder.strategy.world_size > 1 or loader.micro_batch_size is not None:
        set_layouts(builder, prepared)
    is_self_supervised = prepared.splits["train"].collator.target_is_input
    augment = [_transform(builder, transform, is_self_supervised) for transform in loader.augment]
    with error_context(plan, plan.data):
        loaders = {
            split: prepared.loader(
                split, plan, builder.strategy, augment if training and split == "train" else None
            )
            for split in prepared.info.sizes
        }
        builder.epoch_samples = loaders["train"].epoch_samples
        builder.epoch_batches = loaders["train"].epoch_batches
    view = builder.view
    for split_loader in loaders.values():
        split_loader.follow_epochs(lambda: view.epoch)
    builder.token_counts = {
        split: TokenCounts.of(split_loader, builder.view.task, plan)
        for split, split_loader in loaders.items()
    }
    builder.progress.tokens = None if builder.token_counts["train"] is None else 0
    return BuiltData(prepared, loaders)


def prepare_data(
    builder: Builder,
    known_classes: Sequence[str] | None = None,
    inherited: InheritedData | None = None,
) -> PreparedData:
    """Calls the data's factory, makes the splits, and fits the preprocessing."""
    plan, loader = builder.plan, builder.plan.loader
    rng.seed_globals(plan.run.seed, builder.device)
    hint = _moved_data_hint(plan) if has_record(builder.folder) else nullcontext()
    with hint, with_loss_info(loss_info_for_data(plan)):
        built = builder.build(
            plan.data,
            is_valid=lambda result: (
                isinstance(result, Data | Iterable) or hasattr(result, "__len__")
            ),
            expected='a dataset, or splits as {"train": dataset, ...}',
        )
    collate, adapter = (
        builder.build(part) if isinstance(part, Component) else part
        for part in (loader.collate, loader.adapter)
    )
    with error_context(plan, plan.data):
        data, kept = as_data(built), None
        if not data.keep_loaders:
            data, adopted = unwrap_dataloaders(data, plan)
        elif builder.strategy.world_size > 1:
            raise InputError("its own loaders make the batches, which takes a single process")
        else:
            data, kept, adopted = keep_loaders(data, plan)
        collator = Collator(loader.input, loader.target, collate or data.collate, adapter)
        with kept.inspecting() if kept else nullcontext():
            prepared = prepare(
                data,
                collator,
                plan.split,
                builder.device,
                known_classes,
                inherited,
                domains_of(plan),
            )
            if kept and kept.load_test:
                _ = prepared.assignment.sample_hashes.inputs  # Hashed before any hook changes them.
    if kept is not None:
        kept.parent = _trained_on_before(inherited or InheritedData())
        sizes = {**prepared.info.sizes, **({"test": None} if kept.load_test else {})}
        prepared = replace(prepared, kept=kept, info=replace(prepared.info, sizes=sizes))
    # A resume must notice a change in these, and the stored pipeline does not have them.
    fixed = "".join(f" {key}={value}" for key, value in adopted.items() if key != "workers")
    return replace(prepared, loader_settings=adopted, fingerprint=prepared.fingerprint + fixed)


def _trained_on_before(inherited: InheritedData) -> History | None:
    """A warm start's own history includes its parent's."""
    own = inherited.history
    return own if own is not None and "warm_start" in own.attributes else inherited.parent


@contextmanager
def _moved_data_hint(plan: Plan) -> Iterator[None]:
    """A run's pipeline has absolute paths, which a moved project leaves behind."""
    try:
        yield
    except InputError as error:
        for name, value in plan.data.options.items():
            if isinstance(value, Path) and not value.exists() and str(value) in str(error):
                raise InputError(f"{error}. If it has moved, add --set data.{name}=PATH") from error
        raise


def _transform(builder: Builder, component: Any, is_self_supervised: bool) -> Any:
    """A self-supervised target is taken from the input afterwards, so it always follows it."""

    def gets_batches(transform: Any) -> bool:
        methods = members_of(transform, TransformMethods)
        return methods.transform_batch is not None or methods.transform_samples is not None

    built = builder.build(
        component,
        is_valid=lambda transform: gets_batches(transform) or callable(transform),
        expected="a callable or an object with transform_batch",
    )
    task = builder.view.task
    if gets_batches(built) or not task.moves_target:
        return built
    with error_context(builder.plan, component):
        assert builder.data is not None
        inputs = builder.data.splits["train"].first().input
        example = inputs[0] if isinstance(inputs, Tensor) else None
        notes = None if is_self_supervised else builder.task.notes
        replacement = first_answer(
            domain.with_target(built, task, example=example, seeded=_seeded, notes=notes)
            for domain in domains_of(builder.plan)
        )
    return built if replacement is None else replacement


def _seeded(transform: Any) -> Callable[[Tensor, int], Tensor]:
    """A copy of the transform that draws from a given seed, and leaves no trace in the run."""
    transform = copy.deepcopy(transform)
    generators = OwnGenerators([transform])

    def call(value: Tensor, seed: int) -> Tensor:
        with rng.fork_rng(seed=seed), generators.forked(seed), columns.collecting(None):
            result: Tensor = transform(value)
        return result

    return call
