"""The black and white levels that scale a data set's images of more than 8 bits to 0..1."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

FULL_RANGE = {"integer": (0.0, 65535.0), "float": (0.0, 1.0)}
"""Black and white of a high-depth image in 8-bit data, or given to a model trained on such data."""

OVERSHOOT = 0.1
"""Values may exceed their range by this fraction of it, as they do after sharpening or resizing."""

_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
# A new image may be darker or brighter than any in training, but two more bits are another scale.
_MAX_RANGES_BEYOND = 2


@dataclass
class Levels:
    """Which levels are black and white, for all of a data set's images.

    A scale for each image would hide that one is brighter than another. The datasets and the
    preprocessor share this object, so the scale in a checkpoint reaches both.
    """

    black: float = 0.0
    white: float = 1.0
    clip: bool = False
    """Whether values beyond black and white are clipped. True if the pipeline states the levels."""
    depths: list[str] = field(default_factory=lambda: ["8-bit"])
    """The pixel types that occur among the data's files."""

    @property
    def is_high_depth(self) -> bool:
        return self.depths != ["8-bit"]

    @classmethod
    def spanning(cls, lowest: float, highest: float, depths: Sequence[str]) -> "Levels":
        if "8-bit" in depths:
            # To match 8-bit photos, scale by the sensor's likely range, and not by the content.
            fits = (white for white in _USUAL_WHITES if highest <= white * (1 + OVERSHOOT))
            lowest, highest = min(lowest, 0.0), float(next(fits, highest))
        if highest == lowest:
            highest += max(abs(lowest), 1.0)
        return cls(lowest, highest, False, list(depths))

    def stored(self, pixels: np.ndarray, depth: str) -> np.ndarray:
        """The pixels as the dataset yields them: floats for high-depth data, or else uint8."""
        if self.is_high_depth:
            return self.scaled(pixels, depth)
        if depth == "8-bit":
            return pixels
        return np.asarray((self.scaled(pixels, depth).clip(0, 1) * 255).round(), np.uint8)

    def scaled(self, pixels: np.ndarray, depth: str) -> np.ndarray:
        """As float32, with 0 for black and 1 for white."""
        if depth == "8-bit":
            return pixels.astype(np.float32) / np.float32(255)
        black, white = self._range(depth)
        scaled = (pixels.astype(np.float32) - np.float32(black)) / np.float32(white - black)
        return scaled.clip(0, 1) if self.clip else scaled

    def problem(self, depth: str, lowest: float, highest: float) -> str | None:
        """Why a new image is not on the training images' scale, if it is not."""
        if depth == "8-bit":
            fits = "8-bit" in self.depths
        else:
            black, white = self._range(depth)
            low, high = ((level - black) / (white - black) for level in (lowest, highest))
            if not self.is_high_depth:
                # Twelve bits in a file of sixteen would be nearly black.
                is_faint = depth == "integer" and 0 < high <= 1 / 16
                fits = low >= -OVERSHOOT and high <= 1 + OVERSHOOT and not is_faint
            elif depth not in self.depths and 0 < high - low < 0.01:
                fits = False
            else:
                fits = self.clip or max(-low, high - 1) <= _MAX_RANGES_BEYOND
        if fits:
            return None
        found = f"{depth} levels from {lowest:g} to {highest:g}"
        trained = " and ".join(self.depths) + " images"
        if self.is_high_depth:
            trained += f" with levels from {self.black:g} to {self.white:g}"
        return (
            f"it has {'8 bits' if depth == '8-bit' else found}, but the model was trained "
            f"on {trained}"
        )

    def _range(self, depth: str) -> tuple[float, float]:
        return (self.black, self.white) if self.is_high_depth else FULL_RANGE[depth]
