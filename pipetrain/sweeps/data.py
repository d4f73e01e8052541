"""The data of a sweep's runs: prepared once for many of them, and the same for all."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tomli
import torch

from pipetrain.api.errors import InputError
from pipetrain.api.losses import LossInfo
from pipetrain.api.reading import reading_version
from pipetrain.build.builder import Builder
from pipetrain.build.data import prepare_data
from pipetrain.build.loss_info import loss_info_for_data
from pipetrain.data.prepare import PreparedData
from pipetrain.data.splits.history import History
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Component, Plan, Ref
from pipetrain.pipeline.preprocessors import stable_name
from pipetrain.records.log import Log
from pipetrain.records.origin import read_attributes
from pipetrain.records.reader import Unreadable, has_record
from pipetrain.sweeps.jobs import Job
from pipetrain.sweeps.source import PlanLoader
from pipetrain.torch_utils import rng
from pipetrain.training.building.optimizers import training_builder


class DataChanged(InputError):
    """A run would get other samples than the runs that it is compared with."""


@dataclass(frozen=True)
class KeptData:
    """A process's state once it has prepared the data. Each job gets a fork of that process."""

    loader: PlanLoader
    prepared: PreparedData
    components: Mapping[Component, Any]
    generators: dict[str, Any]
    positions: Mapping[int, int]
    """Of the files that the data has open, by descriptor, since forks move them for each other."""
    loss_info: LossInfo
    """It has decided whether the targets are numbered, kept or standardised."""

    @classmethod
    def prepare(cls, job: Job) -> "KeptData | None":
        """None if a fork would not get what a new process does. This one is then spoilt."""
        os.chdir(job.source.working_folder)
        files, others = _open_files(), _not_for_forks()
        loader = job.source.loader()
        job.source.refuse_edits()
        plan = loader.plan(job.options)
        # A fork of a process that has used OpenMP's threads hangs.
        if plan.run.threads != 1 or plan.run.weights or any(map(_sees_the_run, _parts(plan))):
            return None
        builder = training_builder(plan, job.folder, Log(quiet=True), Strategy())
        with builder.switches.applied():
            prepared = prepare_data(builder)
        generators = rng.get_state()
        # Each of these keeps what it has worked out, and every run asks for both.
        prepared.assignment.to_store(run_id="")
        stable_name(plan, type(prepared.info.preprocess))
        if _not_for_forks() != others or torch.get_num_threads() != 1:
            return None
        positions = {number: at for number, at in _open_files().items() if number not in files}
        return cls(
            loader, prepared, builder.components, generators, positions, loss_info_for_data(plan)
        )

    def take(self, builder: Builder) -> PreparedData | None:
        if self.prepared.reading_version != reading_version():  # An earlier release began the run.
            return None
        if self.loss_info != loss_info_for_data(builder.plan):
            return None
        builder.components.update(self.components)
        rng.set_state(self.generators)
        for descriptor, position in self.positions.items():
            os.lseek(descriptor, position, os.SEEK_SET)
        return self.prepared


def _open_files() -> dict[int, int]:
    return {file.fd: file.position for file in psutil.Process().open_files()}


def _not_for_forks() -> tuple[int, int, bool]:
    """Threads do not reach a fork, and sockets, pipes and shared memory would be common to all."""
    shared = psutil.Process().num_fds() - len(_open_files())
    return threading.active_count(), shared, torch.cuda.is_initialized()


def _parts(plan: Plan) -> Iterator[Any]:
    """The components that make the data, and all their options at any depth."""
    waiting: list[Any] = [plan.data, plan.loader.collate, plan.loader.adapter]
    while waiting:
        yield (part := waiting.pop())
        inner = part.options if isinstance(part, Component) else part
        if type(inner) in (list, tuple, dict):
            waiting += inner.values() if isinstance(inner, dict) else inner


def _sees_the_run(part: Any) -> bool:
    return isinstance(part, Ref) or (isinstance(part, Component) and bool(part.injected))


def _target_readers(pipeline: Mapping[str, Any]) -> list[str]:
    """Under other ones, the same file may give other targets."""
    tables = [pipeline.get("task", {}), pipeline["step"], *pipeline.get("losses", {}).values()]
    return [table.get("use", "auto") for table in tables]


def refuse_other_data(plan: Plan, prepared: PreparedData, peers: Sequence[Path]) -> None:
    """Compares the samples, however they are split, with those of the first peer that can tell."""
    paths = [str(each) for each in plan.data.options.values() if isinstance(each, Path)]
    # What a user's own code or a generator gives may follow the seed. What a plugin reads does not.
    follows_seed = not paths or any(
        isinstance(part, Component) and (":" in part.use or "<" in part.use or part.injected)
        for part in _parts(plan)
    )
    for peer in filter(has_record, peers):
        try:
            attributes = read_attributes(peer)
        except Unreadable:
            continue
        theirs = tomli.loads(attributes["pipeline"])
        if follows_seed and theirs["run"]["seed"] != plan.run.seed:
            continue
        if _target_readers(theirs) != _target_readers(plan.resolved):
            continue
        if attributes["data_fingerprint"] == prepared.fingerprint:
            return
        if (
            changes := History.read(peer, attributes)
            .recognise(prepared.assignment.sample_hashes)
            .changes
        ):
            raise DataChanged(
                f"The data has changed since {peer.name} began. In {', '.join(paths) or 'it'}: "
                f"{'; '.join(changes)}. Put it back to go on, or start a new sweep in another "
                "folder."
            )
        return
