"""Every path in a run's folder, and in a sweep's.

The constants are POSIX paths relative to that folder, which is how the record stores them. Stored
runs have these names, so none may change.
"""

import itertools
from pathlib import Path

# The record, and what the run was made from.
STATS_FILE = "stats.h5"
JOURNAL_FILE = "stats.journal"
ORIGIN_FILE = "stats.origin.json"
SPLITS_FILE = "splits.h5"
TAGS_FILE = "marks.json"
LOG_FILE = "log.jsonl"
PIPELINE_FILE = "pipeline.toml"
CODE_FOLDER = "code"

CHECKPOINTS_FOLDER = "checkpoints"
CHECKPOINT_SUFFIX = ".pt"
BEST_CHECKPOINT = f"{CHECKPOINTS_FOLDER}/best.pt"
LAST_CHECKPOINT = f"{CHECKPOINTS_FOLDER}/last.pt"
FORK_CHECKPOINT = f"{CHECKPOINTS_FOLDER}/fork.pt"

# What reporters and later commands add.
IMAGES_FOLDER = "images"
TEXTS_FOLDER = "texts"
EVALUATIONS_FOLDER = "evaluations"
PROFILES_FOLDER = "profiles"
EXPORT_FILE = "model.safetensors"

# Locks and scratch files, which a copy of the run does not need.
LOCK_FILE = ".lock"
TAGS_LOCK_FILE = f".{TAGS_FILE}.lock"
REQUEUED_PIPELINE_FILE = ".requeued.toml"
FORK_STAGING_FOLDER = ".fork.tmp"

# A sweep's folder.
SWEEP_FILE = "sweep.json"
SWEEP_BACKUP_FILE = "sweep.backup.json"
BEST_PIPELINE_FILE = "best.toml"
TRIALS_FOLDER = "trials"
OUTPUT_FOLDER = "output"
SLURM_FOLDER = "slurm"


def checkpoint_path(folder: Path, name: str | Path) -> Path:
    """The file of a checkpoint that is named without its suffix, such as "last"."""
    return folder / CHECKPOINTS_FOLDER / f"{name}{CHECKPOINT_SUFFIX}"


def checkpoint_files(folder: Path) -> list[Path]:
    return sorted((folder / CHECKPOINTS_FOLDER).glob(f"*{CHECKPOINT_SUFFIX}"))


def staged_path(checkpoint: Path) -> Path:
    """Where a checkpoint is written while another program has the old file open."""
    return checkpoint.with_name(f"{checkpoint.name}.new")


def checkpoints_with_staged_file(folder: Path) -> list[Path]:
    staged = (folder / CHECKPOINTS_FOLDER).glob(f"*{CHECKPOINT_SUFFIX}.new")
    return [path.with_suffix("") for path in staged]


def partial_checkpoint_files(folder: Path) -> list[Path]:
    """The temporary files of writes that a kill cut short."""
    checkpoints = folder / CHECKPOINTS_FOLDER
    return [*checkpoints.glob(".*.tmp"), *checkpoints.glob(".*.link")]


def damaged_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.damaged")


def former_best_path(folder: Path, step: int) -> Path:
    return checkpoint_path(folder, f"former-best-{step:08d}")


def next_set_aside_folder(folder: Path) -> Path:
    """An unused folder for the checkpoints that a resume would overwrite."""
    numbered = (
        folder / CHECKPOINTS_FOLDER / f"set-aside-{number}" for number in itertools.count(1)
    )
    return next(path for path in numbered if not path.exists())
