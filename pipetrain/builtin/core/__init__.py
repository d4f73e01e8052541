"""The built-ins with bare names: the hook of each stage."""

# ruff: noqa: F401
from pipetrain.builtin.core.data import pipetrain_data, pipetrain_preprocessors
from pipetrain.builtin.core.losses import pipetrain_losses
from pipetrain.builtin.core.metrics import pipetrain_metrics
from pipetrain.builtin.core.models import pipetrain_models
from pipetrain.builtin.core.optimizers import pipetrain_optimizers
from pipetrain.builtin.core.reporters import pipetrain_reporters
from pipetrain.builtin.core.savers import pipetrain_savers
from pipetrain.builtin.core.schedules import pipetrain_schedules
from pipetrain.builtin.core.starters import pipetrain_starters
from pipetrain.builtin.core.steps import pipetrain_steps
from pipetrain.builtin.core.tasks import pipetrain_tasks
