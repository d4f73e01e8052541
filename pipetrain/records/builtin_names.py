"""All that the readers of a record know about particular built-in components.

A record stores a component as its `use` name and options, and says nothing of what it does. Asking
its plugin would import torch, and would describe the installed version instead of the one that
trained the run. So the few findings and rules that depend on a built-in take its name from here.
A component that is not listed only gets more general advice.
"""

CHECKPOINT_SAVER = "checkpoint"
"""It chooses best.pt, by its options `monitor` and `use_best`."""

EARLY_STOP_SCHEDULE = "early_stop"
EMA_SCHEDULE = "ema"
FREEZE_SCHEDULE = "freeze"
WARMUP_SCHEDULES = ("warmup", "one_cycle")

ADAPTIVE_OPTIMIZERS = ("adam", "adamw", "rmsprop")
"""They move each weight by about the learning rate, whatever the size of the gradient."""

CROSS_ENTROPY_LOSS = "cross_entropy"
LOG_LOSSES = (CROSS_ENTROPY_LOSS, "nll", "bce")
"""Their value is minus the log of the probability given to the target."""
CLASS_WEIGHT_OPTIONS = frozenset({"weight", "pos_weight"})

AUGMENTED_INPUT_NDIM = 3
"""The built-in augmentations are for inputs with this many axes."""

MULTILABEL_TASK = "multilabel"
SEGMENTATION_TASK = "segmentation"
CLASSIFICATION_TASKS = ("classification", "tokens")
SINGLE_LABEL_TASKS = (*CLASSIFICATION_TASKS, SEGMENTATION_TASK)
REGRESSION_TASKS = ("regression", "image_to_image")

# A metric's column has whatever name the user gave it, so the names below are matched as the
# field's usual ones, and apply to a user's own metric too.
DEFAULT_METRICS = {"accuracy": {"use": "accuracy", "top_k": 1}}
"""A run may have these columns without a table for them."""
CONFUSION_KEYWORD = "confusion"
"""A square array whose name contains this is drawn as a confusion matrix."""
UNIT_SCORES = ("accuracy", "f1", "iou", "dice", "auroc", "average_precision", "r2")
"""Each is 1 at best, so a drop of a given size means much the same in all."""
HIGHER_IS_BETTER = {
    **dict.fromkeys((*UNIT_SCORES, "precision", "recall"), True),
    **dict.fromkeys(("mae", "mse", "rmse", "perplexity"), False),
}
"""For a metric whose direction the record does not state."""
