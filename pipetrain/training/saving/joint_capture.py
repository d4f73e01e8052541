"""Lets rank 0 decide what to save, while every rank takes part in capturing the state.

The savers run on rank 0 alone. Meanwhile the other ranks wait for its messages: a request for each
capture, and then one that says whether the savers succeeded. So the ranks stay in step however
often a saver writes, and also if it raises.
"""

import threading
from collections.abc import Callable
from typing import Any

from pipetrain.api.errors import RunFailed
from pipetrain.distributed.strategy import StateDicts, Strategy
from pipetrain.training.reporting.reporters import observing
from pipetrain.training.saving.contents import Scope, local_state_dicts
from pipetrain.training.state import RunState


class JointCapture:
    """Every rank calls `run`. Within it, rank 0 calls `capture` any number of times."""

    def __init__(self, state: RunState) -> None:
        self._state, self._strategy = state, state.strategy
        self.has_failed_together = False
        """Whether every rank has raised from `run`, so that they can still wait for one another."""
        self._leading_thread: int | None = None
        self._collective_error: Exception | None = None
        """After a collective call has failed, the ranks cannot exchange any more messages."""

    def run(self, on_rank0: Callable[[], object]) -> None:
        if self._strategy.is_rank0:
            self._lead(on_rank0)
        else:
            self._follow()

    def capture(self, scope: Scope) -> StateDicts:
        if self._leading_thread != threading.get_ident():
            return self._capture_alone(scope)
        if self._collective_error is not None:
            raise self._collective_error
        try:
            self._strategy.from_rank0(scope)
            result = self._take_part(scope)
        except Exception as error:
            self._collective_error = error
            raise
        if isinstance(result, Exception):
            raise result
        return result

    def _lead(self, action: Callable[[], object]) -> None:
        self._leading_thread = threading.get_ident()
        try:
            action()
        except Exception:
            if self._collective_error is None:
                self._strategy.from_rank0("failed")
                self.has_failed_together = True
            raise
        finally:
            self._leading_thread = None
        if self._collective_error is not None:  # A saver has caught it.
            raise self._collective_error
        self._strategy.from_rank0("done")

    def _follow(self) -> None:
        message: Any
        with self._state.in_stage("save"):
            while (message := self._strategy.from_rank0(None)) != "done":
                if message == "failed":
                    self.has_failed_together = True
                    raise RunFailed("process 0 could not save the run")
                with observing(self._state):
                    self._take_part(message)

    def _take_part(self, scope: Scope) -> StateDicts | Exception:
        """If a `state_dict` fails on any rank, all skip the strategy, and get the error."""
        local: StateDicts | Exception
        try:
            local, cause = local_state_dicts(self._state, scope), None
        except Exception as error:
            local, cause = error, f"{type(error).__name__}: {error}"
        causes = self._strategy.all_gather(cause)
        if isinstance(local, Exception):
            return local
        for rank, cause in enumerate(causes):
            if cause is not None:
                return RunFailed(f"process {rank} could not give its state to be saved. {cause}")
        with self._strategy.show_process_group():
            return self._strategy.gather_state(local)

    def _capture_alone(self, scope: Scope) -> StateDicts:
        """For a snapshot that is used after its saver's call, or from another thread."""
        if type(self._strategy).gather_state is not Strategy.gather_state:
            raise RuntimeError(
                "this run's state is spread over its processes, so a snapshot works only during "
                "the saver's call, and in that thread"
            )
        return local_state_dicts(self._state, scope)
