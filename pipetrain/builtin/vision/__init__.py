"""The built-ins for images, under the namespace `vision`: the hook of each stage."""

# ruff: noqa: F401
from pipetrain.builtin.vision.data import pipetrain_data, pipetrain_preprocessors
from pipetrain.builtin.vision.domain import pipetrain_domains
from pipetrain.builtin.vision.models import pipetrain_models
from pipetrain.builtin.vision.reporters import pipetrain_reporters
from pipetrain.builtin.vision.starters import pipetrain_starters
from pipetrain.builtin.vision.transforms import pipetrain_transforms
