"""How a pipeline writes what TOML has no type for: tensors, arrays, dtypes and abstract numbers.

Nothing is imported here. A signature that names torch's or NumPy's class has imported it already.
"""

import numbers
import sys
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema
from pydantic_core import PydanticCustomError


def _numbers(value: Any) -> Any:
    _shape(value)
    return value


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, int | float):
        return ()
    if not isinstance(value, list):
        raise PydanticCustomError("numbers", "an array of numbers")
    shapes = set(map(_shape, value)) or {()}
    if len(shapes) > 1:
        raise ValueError("its rows must all have one length")
    return (len(value), *shapes.pop())


def _tensor(value: Any) -> Any:
    torch = sys.modules["torch"]
    is_mask = torch.tensor(_numbers(value)).dtype == torch.bool
    # Whole numbers too, since weights of [1, 9] mean the same as [1.0, 9.0].
    return torch.tensor(value, dtype=torch.bool if is_mask else torch.get_default_dtype())


def _dtype(value: Any) -> Any:
    torch = sys.modules["torch"]
    found = vars(torch).get(str(value).removeprefix("torch."))
    if not isinstance(found, torch.dtype):
        raise PydanticCustomError("dtype", 'the name of a type, such as "float32"')
    return found


_ARRAY = WithJsonSchema({"type": ["array", "number"]})
_FORMS: dict[tuple[str, str], Any] = {
    (numbers.__name__, "Number"): int | float,
    (numbers.__name__, "Real"): int | float,
    (numbers.__name__, "Integral"): int,
    ("torch", "Tensor"): Annotated[Any, PlainValidator(_tensor), _ARRAY],
    ("torch", "dtype"): Annotated[Any, PlainValidator(_dtype), WithJsonSchema({"type": "string"})],
    ("numpy", "ndarray"): Annotated[
        Any, PlainValidator(lambda value: sys.modules["numpy"].array(_numbers(value))), _ARRAY
    ],
}


def written_form(cls: Any) -> Any:
    """An annotation that makes the class's objects from plain values, or None."""
    return _FORMS.get((cls.__module__, cls.__name__)) if isinstance(cls, type) else None
