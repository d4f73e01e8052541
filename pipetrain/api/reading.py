"""The rules for stored runs: each change to how a run is read, split or trained.

A run must resume as it would have under the release that began it. So a run records the reading
version that it began with, and follows only the rules that came with that version or earlier.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from enum import Enum, unique
from typing import Any

from pipetrain.api.data import TaskKind

# Raise it once in a release that adds a rule, and list the change in CHANGELOG.md.
LATEST = 3

_version = ContextVar("reading_version", default=LATEST)
_data: ContextVar[Mapping[str, Any] | None] = ContextVar("trained_data", default=None)
_runs_before: ContextVar[datetime | None] = ContextVar("reads_runs_before", default=None)


class ReadingRule(Enum):
    """The base of a table of rules, each written as `NAME = version, "What it changes."`."""

    def __init__(self, since: int, summary: str) -> None:
        self.since, self.summary = since, summary

    def applies(self, version: int | None = None) -> bool:
        """Whether the current run follows this rule, or else a run of the given reading version."""
        return (_version.get() if version is None else version) >= self.since


@unique
class Rule(ReadingRule):
    """The rules of the host and the built-ins. Each says what holds from its version on."""

    # Tables.
    STRAY_QUOTES = 2, "A quote that encloses no cell is plain text, and swallows no rows."
    AMBIGUOUS_DECIMALS = 2, "Any number that is valid with both decimal separators is ambiguous."
    TRAINING_FILE_FORMAT = 2, "New files are read with the training file's separators and codes."
    DROP_REPEATED_IDS = 2, "An id column of whole numbers is no input, even if its values repeat."
    STRAY_QUOTES_BESIDE_QUOTED = 3, "A stray quote is found also in a row that has quoted cells."
    SEPARATORS_IN_CELLS = 3, "A quoted cell's commas and tabs alone do not make its lines rows."
    DECIMAL_NOT_BY_ROW = 3, "A row's other numbers never overrule the training file's decimals."
    DECIMAL_BY_OWN_COLUMN = 3, "A list such as 1,2 never decides another column's decimals."
    DROP_GROUPS_AND_COUNTERS = 3, "Group numbers and row counters are no inputs."
    MORE_DATE_FORMATS = 3, "Dates with months' names or two-digit years are read unaided."
    TIME_COLUMNS = 3, "Durations, times of day and periods are read as such in every format."
    TIME_LABELS = 3, "A date or time may be a class, and is the same class in any spelling."
    WORKBOOK_LAYOUT = 3, "Merged cells are filled in, and a formula with no value is an error."
    TYPED_SAMPLE_FIELDS = 3, "A table gives the split its ids as text and its dates by value."
    LABELS_AS_WRITTEN = 3, "Classes such as 1.0 and TRUE keep the file's spelling."

    # Images and masks.
    IMAGE_BIT_DEPTH = 2, "Images of more than 8 bits keep their levels."
    UPRIGHT_EMNIST = 2, "EMNIST's images are transposed, so that they stand upright."
    LEVELS_AFTER_SPLIT = 3, "The levels of deep images are fitted to the training split alone."
    LABEL_LIST_CHECK = 3, "Cells with several labels are refused unless a separator is set."
    MASK_EXPORT_LAYOUTS = 3, "Labelling tools' exports give the masks, classes and splits."
    MASK_EDGE_REPAIR = 3, "Smoothed edges and stray pixels in masks are repaired."
    VOID_MASK_CHECKS = 3, "An all-void test split is dropped, and an unclear 255 is refused."
    EXIF_CHECKS = 3, "Labels whose EXIF orientation is unclear are refused."
    INPUT_ONLY_AUGMENTATION_CHECK = 3, "Moving the input's pixels but not the target's is refused."

    # Splits and loading.
    SAMPLE_NAMES_CHECK = 2, "A split must have as many sample names as samples."
    SEED_DATASET_GENERATORS = 2, "A dataset's own random generator is seeded for each sample."
    REFUSE_LOCKSTEP_GENERATORS = 3, "A dataset whose two generators draw alike stops the run."
    SKIP_OWN_OUTPUT = 3, "Runs, sweeps and evaluations inside a data folder are not data."
    SPLIT_BY_ID_OR_DATE = 3, "Ids, dates and duplicates decide the split without being named."
    DROP_TRAIN_OVERLAP = 3, "A sample that several splits have is used only in the first."
    LOADER_SEES_CHANGES = 3, "A change to a dataset between epochs reaches the next batches."
    AUGMENT_ON_GPU = 3, "Whole-batch augmentations run on the GPU if there are no workers."
    EXACT_STREAM_RESUME = 3, "A stream resumes at its next sample, whatever its own state says."
    SAME_DATA_CHECK = 3, "The processes of a distributed run must have the same samples."

    # Tasks, losses and metrics.
    TASK_SETS_SHAPES = 2, "The task decides the number of outputs and the axis of the classes."
    METRICS_IN_TARGET_UNITS = 2, "Metrics get a standardised target in its original units."
    CHANCE_SCORES = 2, "The accuracy and perplexity of guessing are recorded."
    LOSS_DECIDES_TASK = 3, "The loss decides whether a target holds classes or numbers."
    TASK_FROM_ALL_TARGETS = 3, "The task is chosen from all targets, and not the first alone."
    TASK_CHECKS = 3, "Outputs or targets that contradict the task are refused."
    UNKNOWN_OUTPUTS = 3, "Outputs whose meaning the loss does not confirm count as unknown."
    TASK_DECODES_LABELS = 3, "Losses and augmentations read -1, 255 and void as the task does."
    EVAL_OUTPUT_CHECK = 3, "The first step also checks the model's output in evaluation mode."
    ADAPT_LOSSES = 3, "Losses get their arguments in the order and dtype that they need."
    FLOAT32_LOSSES = 3, "Losses are computed in float32 under half precision."
    TOTAL_LOSS = 3, "A weighted loss has a total too, and a monitor of loss watches the total."
    ADAPT_METRICS = 3, "Metrics get arguments in their order, and functions score a whole pass."
    DROP_ALL_DEFAULT_METRICS = 3, "Dropping the default metric drops all of the task's metrics."
    SKLEARN_CLASS_SCORES = 3, "Precision, recall and F1 pick and average classes like sklearn."
    MULTILABEL_F1 = 3, "The default metric of a multi-label task is F1."

    # Building and training.
    FLOAT64_INPUTS = 2, "A float64 model gets its inputs in float64."
    SIZE_LIMITS = 3, "Models, chains of refs and sweeps that are too large are refused."
    FACTORY_BY_RETURN_TYPE = 3, "A function annotated to return a component is a factory."
    KEEP_FUNCTION_ATTRIBUTES = 3, "A function that is given options keeps its attributes."
    TRAIN_MODE_AT_BUILD = 3, "All layers start in training mode, unless the step keeps modes."
    TRAIN_MODE_AFTER_EVAL = 3, "After an evaluation, a frozen model's train() gets True too."
    SHARED_OVERFLOW = 3, "With fp16 and clipping, one overflow skips every optimizer's step."
    SCHEDULER_INTERVALS = 3, "A torch scheduler is stepped as documented, or else is refused."
    EMA_WARMUP = 3, "The moving average of the weights warms up by default."

    # Checkpoints and sweeps.
    WARM_START_INHERITS_DATA = 2, "A warm start keeps the classes, preprocessing and splits."
    BEST_WEIGHTS = 3, "Tests, warm starts and sweeps use a run's best weights, not its last."
    BEST_BREAKS_TIES = 3, "Of two equal scores, the one with the lower loss is the best."
    BEST_DEFAULT_MONITOR = 3, "The best is by a schedule's monitor, or else by a suitable loss."
    BEST_RESETS_WITH_LOSS = 3, "A change to the loss or its weights discards the best score."
    SWEEP_SHARES_MONITOR = 3, "A sweep and its runs watch one metric, comparable across trials."


def reading_version() -> int:
    """The current run's reading version: the latest, or the one that a stored run began with."""
    return _version.get()


def stored_version(attributes: Mapping[str, Any]) -> int:
    """The reading version in a record's attributes. The first release recorded none."""
    return int(attributes.get("reading_version", 1))


def trained_task() -> TaskKind | None:
    """In a data factory, the `DataInfo.task` of the run that is resumed or evaluated, if one is.

    A source that guesses it from the values must not guess anew from a small file.
    """
    return (_data.get() or {}).get("task")


def trained_classes() -> Sequence[str]:
    """The classes of the run that is resumed or evaluated, if there is one."""
    return (_data.get() or {}).get("classes") or ()


def reads_runs_before() -> datetime | None:
    """When a stored run began, if the folders of the runs before it were part of its data."""
    return _runs_before.get()


@contextmanager
def reading_as(attributes: Mapping[str, Any] | None) -> Iterator[None]:
    """Read as the run with these recorded attributes did. None changes nothing."""
    if attributes is None:
        yield
        return
    version = _version.set(stored_version(attributes))
    data = _data.set(attributes.get("data"))
    started = None if Rule.SKIP_OWN_OUTPUT.applies() else attributes.get("started")
    runs_before = _runs_before.set(datetime.fromisoformat(started) if started else None)
    try:
        yield
    finally:
        _version.reset(version)
        _data.reset(data)
        _runs_before.reset(runs_before)
