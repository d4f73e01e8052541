"""Values that any JSON parser takes."""

import math
from collections.abc import Mapping
from typing import Any


def strict(value: Any) -> Any:
    """NumPy's and torch's values as Python's, with null for the numbers that JSON lacks."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if isinstance(value, str | int) or not isinstance(value, Mapping):
        return value
    return {key: strict(item) for key, item in value.items()}
