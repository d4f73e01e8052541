"""What this plugin does differently for runs that an earlier release began."""

from pipetrain.toolkit import ReadingRule


class DetectionRule(ReadingRule):
    """Each rule says what holds from its reading version on."""

    TOOL_EXPORTS = 3, "Labelling tools' exports give the photos, boxes and splits."
    EXIF_BOX_CHECK = 3, "Boxes that fit a photo only in its other orientation are refused."
    CROPPED_OUT_METRIC = 3, "The default metrics include cropped_out."
    TORCHVISION_SETUP = 3, "torchvision's detectors are frozen as published, and keep enough boxes."
