"""What this plugin does differently for runs that an earlier release began."""

from pipetrain.toolkit import ReadingRule


class HuggingFaceRule(ReadingRule):
    """Each rule says what holds from its reading version on."""

    SAVE_IN_TARGET_UNITS = 3, "A model that cannot be saved in the target's units is refused."
    INHERIT_STANDARDIZED_SCALE = 3, "A warm start inherits only the scale of a standardised target."
