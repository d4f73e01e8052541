"""What this plugin does differently for runs that an earlier release began."""

from pipetrain.toolkit import ReadingRule


class LightningRule(ReadingRule):
    """Each rule says what holds from its reading version on."""

    OWN_LOADERS = 3, "Lightning's loaders make the batches, and a data module's state is saved."
    TRAINER_HOOKS = 3, "The module's hooks are called when Lightning's Trainer would call them."
    DEFAULT_LOGGER = 3, "The module gets Lightning's default logger."
