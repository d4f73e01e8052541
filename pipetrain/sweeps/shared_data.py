"""Prepares a sweep's data once, in a process whose forks then train on it.

For a table of 500,000 rows, preparing the data takes about as long as an epoch.
"""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from pipetrain.api.losses import LossInfo
from pipetrain.api.reading import reading_version
from pipetrain.build.builder import Builder
from pipetrain.build.data import prepare_data
from pipetrain.build.loss_info import loss_info_for_data
from pipetrain.data.prepare import PreparedData
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Component, Plan, Ref
from pipetrain.pipeline.preprocessors import stable_name
from pipetrain.records.log import Log
from pipetrain.sweeps.jobs import Job
from pipetrain.sweeps.source import PlanLoader
from pipetrain.torch_utils import rng


@dataclass(frozen=True)
class SharedData:
    """All that a fork needs to go on as if it had prepared the data itself."""

    loader: PlanLoader
    prepared: PreparedData
    components: Mapping[Component, Any]
    rng_state: dict[str, Any]
    file_offsets: Mapping[int, int]
    """By descriptor, for the files that the data has open. Forks share an offset, and move it."""
    loss_info: LossInfo
    """It decided how the targets were read, so a trial with other losses cannot use the data."""

    @classmethod
    def prepare(cls, job: Job) -> "SharedData | None":
        """None if a fork would differ from a new process. This process must then be discarded."""
        os.chdir(job.source.working_folder)
        files_before, resources_before = _file_offsets(), _fork_unsafe_resources()
        loader = job.source.loader()
        job.source.refuse_edits()
        plan = loader.plan(job.options)
        # A fork of a process that has used OpenMP's threads hangs.
        if plan.run.threads != 1 or plan.run.weights or _data_depends_on_run(plan):
            return None
        builder = Builder(plan, job.folder, Log(quiet=True), Strategy())
        with builder.switches.applied():
            prepared = prepare_data(builder)
        rng_state = rng.get_state()
        # Both calls fill caches that every run needs.
        prepared.assignment.to_store(run_id="")
        stable_name(plan, type(prepared.info.preprocess))
        if _fork_unsafe_resources() != resources_before or torch.get_num_threads() != 1:
            return None
        offsets = {fd: offset for fd, offset in _file_offsets().items() if fd not in files_before}
        loss_info = loss_info_for_data(plan)
        return cls(loader, prepared, builder.components, rng_state, offsets, loss_info)

    def adopt(self, builder: Builder) -> PreparedData | None:
        """In a fork, give the data to a run. None if the run would read the data differently."""
        if self.prepared.reading_version != reading_version():  # An earlier release began the run.
            return None
        if self.loss_info != loss_info_for_data(builder.plan):
            return None
        builder.components.update(self.components)
        rng.set_state(self.rng_state)
        for fd, offset in self.file_offsets.items():
            os.lseek(fd, offset, os.SEEK_SET)
        return self.prepared


def _data_depends_on_run(plan: Plan) -> bool:
    return any(isinstance(part, Ref) or part.injected for part in plan.data_parts)


def _file_offsets() -> dict[int, int]:
    return {file.fd: file.position for file in psutil.Process().open_files()}


def _fork_unsafe_resources() -> tuple[int, int, bool]:
    """Threads and CUDA do not survive a fork. Sockets, pipes and shared memory would be shared."""
    other_descriptors = psutil.Process().num_fds() - len(_file_offsets())
    return threading.active_count(), other_descriptors, torch.cuda.is_initialized()
