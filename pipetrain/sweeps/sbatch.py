"""Checks the user's `sbatch` options, and gets their text into a job's script unchanged."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from pipetrain.api.errors import InputError

Options = Mapping[str, str | bool]
"""By the name of a long option, with _ for -. A flag is True."""

# A line break would end an #SBATCH line, and the rest would be shell code. A surrogate stands for
# bytes that are not UTF-8.
_NOT_TEXT = r"\x00-\x1f\x7f\ud800-\udfff"
_SETTING = re.compile(rf"(?:--)?([a-z][a-z0-9_-]+)(?:=([^{_NOT_TEXT}]+))?")
_MULTI_PROCESS = ("nodes", "ntasks", "ntasks_per_node", "ntasks_per_gpu", "ntasks_per_core")
_RESERVED = (
    *("array", "error", "job_name", "output", "parsable", "quiet", "test_only", "wait", "wrap"),
)
# The variables that sbatch reads for an option, where they are not just SBATCH_ and its name.
_ENVIRONMENT_NAMES = {
    "array": ("SBATCH_ARRAY_INX",),
    "clusters": ("SLURM_CLUSTERS", "SBATCH_CLUSTERS"),
    "mem": ("SBATCH_MEM_PER_NODE",),
    "time": ("SBATCH_TIMELIMIT",),
}


def sbatch_options(settings: Sequence[str], folder: Path) -> Options:
    """Parse the values of `--slurm`, and check that jobs can be submitted from this machine."""
    options: dict[str, str | bool] = {}
    for setting in settings:
        if not (match := _SETTING.fullmatch(setting.strip())):
            raise InputError(
                f"--slurm {setting!r}: write one of sbatch's long options on one line, as in "
                "partition=gpu"
            )
        written, key = match[1], match[1].replace("-", "_")
        # sbatch accepts any prefix of an option's name.
        if any(option.startswith(key) for option in _MULTI_PROCESS):
            raise InputError(f"--slurm {written}: each run of a sweep is one process; leave it out")
        if any(option.startswith(key) for option in _RESERVED):
            raise InputError(
                f"--slurm {written}: the sweep needs that option for itself; leave it out"
            )
        options["clusters" if key == "cluster" else key] = match[2] or True
    for name in _ENVIRONMENT_NAMES["clusters"]:
        if os.environ.get(name):
            options.setdefault("clusters", os.environ[name])
    # In the path of a log, % and \ are special to Slurm.
    if special := re.search(rf"[%\\{_NOT_TEXT}]", str(folder.absolute())):
        raise InputError(
            f"--out {str(folder.absolute())!r}: Slurm cannot write to a path that holds "
            f"{special[0]!r}; choose another folder"
        )
    if find_spec("submitit") is None:
        raise InputError("--slurm needs submitit: pip install submitit")
    for command in ("sbatch", "srun", "squeue", "scancel"):
        if not shutil.which(command):
            raise InputError(f"--slurm: there is no {command} here; use a cluster's login node")
    return options


def escape_for_script(options: Options) -> Options:
    """submitit quotes as for a shell, but sbatch takes a backslash for an escape in quotes too."""
    return {
        key: value.replace("\\", "\\\\") if isinstance(value, str) else value
        for key, value in options.items()
    }


@contextmanager
def hide_overriding_variables(options: Options) -> Iterator[None]:
    """Hide the environment variables that sbatch would obey in place of the script's lines."""
    keys = (*options, *_RESERVED)
    names = {
        name for key in keys for name in _ENVIRONMENT_NAMES.get(key, [f"SBATCH_{key.upper()}"])
    }
    hidden = {name: os.environ.pop(name) for name in names & os.environ.keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)
