"""Train a PyTorch model from a TOML file, with every batch on record.

The public API is `__all__`, `pipetrain.toolkit`, `pipetrain.vision` and `pipetrain.testing`.
All else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipetrain.api.columns import add_loss, publish, timed
from pipetrain.api.data import (
    Batch,
    Data,
    DataInfo,
    DatasetMethods,
    NewSamples,
    Preprocess,
    PreprocessMethods,
    StreamMethods,
)
from pipetrain.api.domain import Domain
from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.members import members_of
from pipetrain.api.monitor import Monitor
from pipetrain.api.names import LossName, ModelName, OptimizerName
from pipetrain.api.protocols import (
    Factories,
    FactoryMethods,
    Loss,
    LossMethods,
    Metric,
    MetricMethods,
    ModelMethods,
    Outcome,
    Reporter,
    ReporterMethods,
    Rows,
    Saver,
    SaverMethods,
    Schedule,
    ScheduleMethods,
    Snapshot,
    Step,
    StepMethods,
    Summary,
    Transform,
    TransformMethods,
    Update,
)
from pipetrain.api.span import Span
from pipetrain.api.step_hooks import LoopHooks, Predicted, Predicts, RestoresModels
from pipetrain.api.targets import TargetFacts, Targets
from pipetrain.api.task import AnswerFile, FirstStep, Move, Task
from pipetrain.api.view import RunView
from pipetrain.hookspecs import hookimpl

if TYPE_CHECKING:
    from pipetrain.analysis.output.tables import read_runs
    from pipetrain.diagnostics.fork.launch import fork
    from pipetrain.inference.trained_run import load_model
    from pipetrain.records.run import Run, open_run
    from pipetrain.tables.fields import table_fields
    from pipetrain.tables.read import read_table
    from pipetrain.training.launch import resume, train

__all__ = [
    "AnswerFile",
    "Batch",
    "Data",
    "DataInfo",
    "DatasetMethods",
    "Domain",
    "Factories",
    "FactoryMethods",
    "FirstStep",
    "InputError",
    "LoopHooks",
    "Loss",
    "LossMethods",
    "LossName",
    "Metric",
    "MetricMethods",
    "ModelMethods",
    "ModelName",
    "Monitor",
    "Move",
    "NewSamples",
    "OptimizerName",
    "Outcome",
    "Predicted",
    "Predicts",
    "Preprocess",
    "PreprocessMethods",
    "Reporter",
    "ReporterMethods",
    "RestoresModels",
    "Rows",
    "Run",
    "RunFailed",
    "RunView",
    "Saver",
    "SaverMethods",
    "Schedule",
    "ScheduleMethods",
    "Snapshot",
    "Span",
    "Step",
    "StepMethods",
    "StreamMethods",
    "Summary",
    "TargetFacts",
    "Targets",
    "Task",
    "Transform",
    "TransformMethods",
    "Update",
    "add_loss",
    "fork",
    "hookimpl",
    "load_model",
    "members_of",
    "open_run",
    "publish",
    "read_runs",
    "read_table",
    "resume",
    "table_fields",
    "timed",
    "train",
]

# Imported on first use, so that `import pipetrain` loads neither torch nor h5py.
_LAZY = {
    "Run": "pipetrain.records.run",
    "open_run": "pipetrain.records.run",
    "read_runs": "pipetrain.analysis.output.tables",
    "read_table": "pipetrain.tables.read",
    "table_fields": "pipetrain.tables.fields",
    "train": "pipetrain.training.launch",
    "resume": "pipetrain.training.launch",
    "fork": "pipetrain.diagnostics.fork.launch",
    "load_model": "pipetrain.inference.trained_run",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'pipetrain' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
