"""The helpers that pipetrain, its built-ins and plugins share. See docs/toolkit.md.

The names in `__all__` are public, and the modules behind them are not. No module here imports torch
until a function needs it, so that `pipetrain check` stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipetrain.api.errors import first_few
from pipetrain.api.losses import LossInfo, LossKind, loss_info, loss_kind
from pipetrain.api.reading import ReadingRule, Rule, reading_version, trained_task
from pipetrain.api.restoring import weights_from_checkpoint
from pipetrain.toolkit.best import Best
from pipetrain.toolkit.caches import file_stamp, is_intact, locked_cache, store_checksum
from pipetrain.toolkit.column_names import (
    is_date_name,
    is_group_name,
    is_id_name,
    loose_name,
)
from pipetrain.toolkit.cores import usable_cores
from pipetrain.toolkit.disk_errors import quoted
from pipetrain.toolkit.escaping import escape_controls, escape_formula
from pipetrain.toolkit.files import atomic_files, atomic_write
from pipetrain.toolkit.hashing import hash_rows
from pipetrain.toolkit.images import (
    adopt_normalization,
    as_pixels,
    class_color,
    first_images,
    image_grid,
    label_font,
)
from pipetrain.toolkit.lazy_fields import LazyFields
from pipetrain.toolkit.losses import cross_entropy_denominator, ensemble_outcome
from pipetrain.toolkit.models import (
    caller,
    check_widths,
    matches_pattern,
)
from pipetrain.toolkit.output_guard import OutputGuard
from pipetrain.toolkit.pipelines import component_tables
from pipetrain.toolkit.split_columns import starter_split
from pipetrain.toolkit.targets import (
    check_target_scale,
    encode_labels,
    expected_task,
    ignored_label,
    labels_as_written,
    list_classes,
    target_form,
)
from pipetrain.toolkit.walk import list_data, walk_data

if TYPE_CHECKING:
    from pipetrain.toolkit.options import (
        BelowOne,
        Count,
        Finite,
        NonNegative,
        Positive,
        Probability,
        Seed,
        Whole,
    )

__all__ = [
    "BelowOne",
    "Best",
    "Count",
    "Finite",
    "LazyFields",
    "LossInfo",
    "LossKind",
    "NonNegative",
    "OutputGuard",
    "Positive",
    "Probability",
    "ReadingRule",
    "Rule",
    "Seed",
    "Whole",
    "adopt_normalization",
    "as_pixels",
    "atomic_files",
    "atomic_write",
    "caller",
    "check_target_scale",
    "check_widths",
    "class_color",
    "component_tables",
    "cross_entropy_denominator",
    "encode_labels",
    "ensemble_outcome",
    "escape_controls",
    "escape_formula",
    "expected_task",
    "file_stamp",
    "first_few",
    "first_images",
    "hash_rows",
    "ignored_label",
    "image_grid",
    "is_date_name",
    "is_group_name",
    "is_id_name",
    "is_intact",
    "label_font",
    "labels_as_written",
    "list_classes",
    "list_data",
    "locked_cache",
    "loose_name",
    "loss_info",
    "loss_kind",
    "matches_pattern",
    "quoted",
    "reading_version",
    "starter_split",
    "store_checksum",
    "target_form",
    "trained_task",
    "usable_cores",
    "walk_data",
    "weights_from_checkpoint",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # The option types are imported on first use, so that `--help` does not load pydantic.
        if name not in __all__:
            raise AttributeError(f"module 'pipetrain.toolkit' has no attribute {name!r}")
        return getattr(import_module("pipetrain.toolkit.options"), name)
