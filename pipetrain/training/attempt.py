"""One go at a run, from an assembly to a closed record, however it ends."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.pipeline.load import dump
from pipetrain.pipeline.plan import Plan
from pipetrain.stats.record import Record
from pipetrain.stats.system import SystemSampler
from pipetrain.stats.writer import Writer
from pipetrain.training import folder as files
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.building.blame import name_culprit
from pipetrain.training.log import Log
from pipetrain.training.loop import Loop, NonFinite
from pipetrain.training.modes import set_flags
from pipetrain.training.processes.world import ALONE, Bystander, World
from pipetrain.training.records import NoWriter, Records
from pipetrain.training.reporters import Reporters
from pipetrain.training.resuming import live, starting, state
from pipetrain.training.savers import Savers
from pipetrain.training.stops import Interrupted, Stops

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Attempt:
    """Creating one builds everything and writes nothing; `train` writes."""

    loop: Loop

    def __init__(
        self, plan: Plan, folder: Path, log: Log, record: Record | None = None, world: World = ALONE
    ) -> None:
        if not world.leads:
            plan = replace(plan, sections={**plan.sections, "reporters": {}, "savers": {}})
        self.stops = Stops(interactive=world.size == 1)
        self._pipeline = dump(plan.resolved)
        with world.together():
            self.run = run = Assembly(plan, folder, log, world)
        # One process on each machine goes first, and the others find its downloads and caches.
        for goes_first in (True, False):
            with world.together(), self.explaining():
                if goes_first == (world.local_rank == 0):
                    run.build_data(record.attributes["data"].get("classes") if record else None)
        with world.together(), self.explaining():
            run.build_for_training()
            run.section("reporters")
            run.section("savers")
            # State that cannot be saved is refused now, and not at the first checkpoint.
            state.capture(run, state.ambient(run))
            self._start = (
                starting.from_the_beginning(run)
                if record is None
                else starting.from_record(run, record, self._pipeline)
            )
        run.updater.always_total = world.gather(
            any(name == "loss_total" for _, name in run.builder.monitored)
        )[0]

    def train(self) -> None:
        """Raises Interrupted after a stop, or whatever made the run fail."""
        with self.explaining(), self.stops.listening():
            self._open()
            try:
                if self.run.facts.world.leads:
                    self._begin()
                self.loop.train()
            except Interrupted as stop:
                self._close("interrupted", "stop", signal=stop.number)
                self._wait_for_leader()
                raise
            except KeyboardInterrupt:
                self._close("interrupted", "stop", reason="a second Ctrl-C; nothing was saved")
                raise
            except BaseException as error:
                name_culprit(self.run, error)
                with suppress(OSError):
                    self._close("failed", "failed", error=self._log_failure(error))
                if isinstance(error, NonFinite):
                    self._wait_for_leader()
                    if not self.run.facts.world.leads:
                        raise Bystander(1) from None
                raise
            self._close("finished")
            self._wait_for_leader()

    def _log_failure(self, error: BaseException) -> str:
        """Gives the line for the record."""
        facts = self.run.facts
        facts.log.note("error", "error", exc_info=error)
        if facts.world.has_lost_touch(error):
            return f"another process was killed, or failed as {files.LOG_FILE} says"
        if not facts.world.leads and not isinstance(error, NonFinite):
            log = Log()
            log.write_to(facts.folder / files.LOG_FILE)
            log.note("error", "error", exc_info=error, process=facts.world.rank)
        return f"{type(error).__name__}: {error}"

    def _wait_for_leader(self) -> None:
        """The launcher ends the job once a process exits, so none may before the record is shut."""
        self.run.facts.world.gather(None)

    def _open(self) -> None:
        run, start, device = self.run, self._start, self.run.facts.device
        start.record.attributes["pipeline"] = self._pipeline
        records = Records(self._start_writing() if run.facts.world.leads else NoWriter(), run.facts)
        reporters = Reporters(run, records)
        system = SystemSampler(device.index if device.type == "cuda" else None)
        savers = Savers(run, records, reporters, start)
        self.loop = Loop(run, records, reporters, savers, self.stops, system)

    def _start_writing(self) -> Writer:
        run, start = self.run, self._start
        folder, attributes = run.facts.folder, start.record.attributes
        code = files.copy_code(run.plan, folder)
        for name, old in attributes.get("code", {}).items():
            if code.get(name, old) != old:
                run.facts.log.say(f"{name} has been edited since the last attempt.")
                start.events.append(("change", {"key": name, "old": old, "new": code[name]}))
        attributes["code"] = code
        options = live.optimizer_options(run)
        first = attributes.get("live_optimizers", {}).get("first", options)
        attributes["live_optimizers"] = {"first": first, "latest": options}
        for source in run.plan.code.values() if "resume_points" not in attributes else ():
            if b"__file__" in source.read_bytes():
                run.facts.log.say(
                    f"{source.name} uses __file__, but a resume runs the copy in the run's folder. "
                    "To find a file that lies beside it, take an option annotated Path."
                )
        return Writer(folder, start.record)

    def _begin(self) -> None:
        run, loop, start = self.run, self.loop, self._start
        files.write(run.facts.folder / files.PIPELINE_FILE, self._pipeline.encode())
        run.facts.log.write_to(run.facts.folder / files.LOG_FILE)
        for kind, detail in start.events:
            loop.records.event(kind, **detail)
        loop.records.writer.flush()
        for path in start.damaged:
            path.replace(path.with_name(f"{path.name}.damaged"))
        if run.facts.progress.step == 0 and live.have_state(run):
            loop.savers.write_last()
        loop.system.start()
        loop.reporters.tell("start", run.facts.progress.step)

    def _close(self, status: str, event: str | None = None, **detail: object) -> None:
        loop, progress = self.loop, self.run.facts.progress
        try:
            self.run.updater.release()
            # The caller's own model goes back as it came, and a resume freezes it again.
            for name, model in self.run.facts.models.items():
                set_flags(model, self.run.flags_as_built[name])
            options = self._start.record.attributes.get("live_optimizers", {})
            loop.records.writer.set(
                progress=asdict(progress),
                live_optimizers=options | {"latest": live.optimizer_options(self.run)},
            )
            loop.system.stop()
            # A flush would wait for the other processes, which may be gone.
            for recorder in self.run.recorders.values() if self.run.facts.world.size == 1 else ():
                # Whatever stopped the run is the error to report, so keep what rows there are.
                with suppress(Exception):
                    loop.flush(recorder)
            loop.sample_system()
            if event is not None:
                loop.records.event(event, **detail)
            loop.reporters.tell("end", status)
        finally:
            self.run.facts.log.note("end", status=status, step=progress.step)
            loop.records.writer.close(status)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_ROOM:
                name_culprit(self.run, error)
                raise
            folder = self.run.facts.folder
            raise RunFailed(
                f"There is no room left for {folder} ({error.strerror}). What was written is "
                f"intact; make room, then go on with: pipetrain resume {folder}"
            ) from error
        except (InputError, RunFailed):
            raise
        except Exception as error:
            if self.run.facts.world.has_lost_touch(error):
                raise RunFailed(
                    f"Process {self.run.facts.world.rank} has lost touch with another, which has "
                    "failed or was killed. The run can be resumed."
                ) from error
            name_culprit(self.run, error)
            raise
