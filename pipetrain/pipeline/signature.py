"""Reads a factory's signature, which is its schema, without calling it or importing more."""

import collections.abc
import enum
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from pipetrain.api.data import Data, DataInfo
from pipetrain.api.monitor import Monitor
from pipetrain.api.reading import Rule
from pipetrain.api.span import Span
from pipetrain.api.view import RunView

REQUIRED: Any = inspect.Parameter.empty

STAGE_OF_CLASS = {
    **dict.fromkeys(("Data", "Dataset", "IterableDataset", "TensorDataset"), "data"),
    **dict.fromkeys(("Schedule", "LRScheduler"), "schedules"),
    "Transform": "transforms",
    "Module": "models",
    "Loss": "losses",
    "Optimizer": "optimizers",
    "Step": "steps",
    "Metric": "metrics",
    "Reporter": "reporters",
    "Saver": "savers",
}
# How many arguments the host passes when a plain function is itself the component.
_CALL_ARGUMENT_COUNTS = {
    "transforms": 1,
    "losses": 2,
    "metrics": 2,
    "reporters": 2,
    "steps": 2,
    "savers": 3,
}
# Python has imported the root package before this module, which only reads its public names.
_ROOT = sys.modules["pipetrain"]
# Names that mean the same everywhere, even if they were imported under TYPE_CHECKING.
_WELL_KNOWN = {
    **{name: getattr(typing, name) for name in ("Annotated", "Any", "Literal", "Optional")},
    **{name: getattr(collections.abc, name) for name in ("Callable", "Mapping", "Sequence")},
    **{name: value for name, value in vars(_ROOT).items() if name in _ROOT.__all__},
    "Path": Path,
    "pipetrain": _ROOT,
}


class Placeholder(type):
    """Stands for a name that exists only for type checkers, such as `torch.nn.Module`."""

    def __getattr__(cls, name: str) -> "Placeholder":
        if name.startswith("_"):
            raise AttributeError(name)
        return Placeholder(name, (), {})

    def __getitem__(cls, arguments: object) -> "Placeholder":
        return cls


@dataclass(frozen=True)
class Option:
    """A parameter that the pipeline may set."""

    annotation: Any
    default: Any = REQUIRED


@dataclass(frozen=True)
class Signature:
    """A factory's parameters, sorted into the pipeline's options and what the host fills in."""

    options: Mapping[str, Option]
    injected: Mapping[str, type]
    open_ended: bool
    """The factory takes `**kwargs`."""
    gets_host_arg: bool
    """The host fills the first parameter, with the model's parameters or with an optimizer."""
    is_plain_function: bool
    """The function is itself the component, and is not called to make one."""
    positional: int
    """How many of the first parameters the host fills."""


def read_signature(
    factory: Callable[..., Any], stage: str | None = None, *, given: Collection[str] | None = None
) -> Signature:
    """`given` are the options that the pipeline writes, which cannot be the host's arguments.

    Without a pipeline, any parameter whose annotation TOML can fill counts as given.
    """
    is_class = isinstance(unwrapped(factory), type)
    may_be_plain = stage in _CALL_ARGUMENT_COUNTS and not is_class
    try:
        written = inspect.signature(factory)
    except (TypeError, ValueError):
        # A function written in C may have no signature to read.
        return Signature({}, {}, True, stage == "optimizers", may_be_plain, 0)
    parameters = list(written.parameters.values())
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    scope = _scope(factory)
    named = [
        parameter.replace(
            annotation=_torch_correction(factory, parameter) or _annotation(parameter, scope)
        )
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]

    if given is None:
        given = [parameter.name for parameter in named if _fits_toml(parameter.annotation)]
    if may_be_plain and Rule.FACTORY_BY_RETURN_TYPE.applies():
        returned = _evaluate(written.return_annotation, scope)
        may_be_plain = not _is_component(returned, (stage, "models"))

    count = _CALL_ARGUMENT_COUNTS.get(stage or "", 0)
    arguments = [parameter for parameter in named[:count] if _is_argument(parameter, given)]
    first = named[0].name if named else None
    # Some of scikit-learn's metrics have a default for their second argument.
    is_score = first == "y_true" and first not in given and len(named) >= count
    is_plain = may_be_plain and (len(arguments) == count or is_score)
    for_host = stage == "optimizers" or (stage == "schedules" and first == "optimizer")

    options: dict[str, Option] = {}
    injected: dict[str, type] = {}
    positional = count if is_plain else int(for_host)
    for parameter in named[positional:]:
        if host_type := _host_type(parameter.annotation):
            injected[parameter.name] = host_type
        elif parameter.kind is not parameter.POSITIONAL_ONLY:
            options[parameter.name] = Option(parameter.annotation, parameter.default)
    return Signature(options, injected, open_ended, for_host, is_plain, positional)


def is_from_torch(value: Any) -> bool:
    """Whether a class, a function or an object comes from torch or torchvision."""
    module = getattr(unwrapped(value), "__module__", None) or ""
    return module.partition(".")[0] in ("torch", "torchvision")


def stages_in(annotation: Any) -> list[str]:
    """The stages whose components an option takes, going by the classes in its annotation."""
    origin = get_origin(annotation)
    if origin in (Literal, collections.abc.Callable):
        return []
    if stage := stage_of_class(origin or annotation):
        return [stage]
    return list(dict.fromkeys(stage for part in get_args(annotation) for stage in stages_in(part)))


def stage_of_class(annotation: Any) -> str | None:
    """The stage whose components a class stands for, such as "models" for `nn.Module`.

    A user's own protocol or base class called `Loss` counts too, but no class of plain values does.
    """
    if not isinstance(annotation, type) or (annotation is not Data and _is_value_class(annotation)):
        return None
    return STAGE_OF_CLASS.get(annotation.__name__)


def _is_value_class(cls: type) -> bool:
    """Whether the class is an enum, a dataclass or the like, whose objects cannot be called."""
    is_plain = is_dataclass(cls) or issubclass(cls, enum.Enum | BaseModel | dict | tuple | str)
    return is_plain and not any("__call__" in vars(base) for base in cls.__mro__)


def alternatives(annotation: Any) -> Iterator[Any]:
    """The members of a union, without None or metadata."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from alternatives(member)
    elif annotation is not NoneType:
        yield annotation


def _host_type(annotation: Any) -> type | None:
    members = alternatives(annotation)
    return next((member for member in members if member is DataInfo or member is RunView), None)


def _is_component(annotation: Any, stages: Collection[str | None]) -> bool:
    kinds = [get_origin(member) or member for member in alternatives(annotation)]
    return any(kind is collections.abc.Callable or stage_of_class(kind) in stages for kind in kinds)


def _fits_toml(annotation: Any) -> bool:
    """Whether the annotation takes only components and plain values, such as `tuple[int, int]`."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _fits_toml(parts[0])
    if origin is Literal or _is_component(
        annotation, ("models", "losses", "metrics", "transforms")
    ):
        return True
    if parts:
        return all(part in (..., str, NoneType) or _fits_toml(part) for part in parts)
    is_choice = isinstance(annotation, type) and issubclass(annotation, enum.Enum)
    return is_choice or annotation in (int, float, bool, Path)


def _is_argument(parameter: inspect.Parameter, given: Collection[str]) -> bool:
    """Whether a plain function's parameter is one that the host passes, and not an option."""
    option_types = (int, float, bool, Path, Span, Monitor, DataInfo, RunView)
    if parameter.name != "split":
        option_types += (str,)  # type: ignore[assignment]
    return (
        parameter.kind is not parameter.KEYWORD_ONLY
        and parameter.default is REQUIRED
        and parameter.name not in given
        and not all(member in option_types for member in alternatives(parameter.annotation))
    )


def unwrapped(factory: Any) -> Any:
    """The function or class itself, if it is inside a `functools.partial`."""
    return unwrapped(factory.func) if isinstance(factory, functools.partial) else factory


def _scope(factory: Any) -> dict[str, Any]:
    """The globals of the module that wrote the signature."""
    factory = function = unwrapped(factory)
    if isinstance(factory, type):
        function = next(
            vars(base)["__init__"] for base in factory.__mro__ if "__init__" in vars(base)
        )
    module = sys.modules.get(getattr(factory, "__module__", ""))
    return {
        **(vars(module) if module else {}),
        **getattr(inspect.unwrap(function), "__globals__", {}),
    }


def _torch_correction(factory: Any, parameter: inspect.Parameter) -> Any:
    """The documented type of the few parameters that torch or torchvision annotate wrongly."""
    if not is_from_torch(factory):
        return None
    if parameter.name == "dtype" and parameter.annotation is REQUIRED:
        return sys.modules["torch"].dtype | None
    if parameter.name == "value" and unwrapped(factory).__name__ == "RandomErasing":
        return float | list[float] | Literal["random"]
    return None


def _annotation(parameter: inspect.Parameter, scope: dict[str, Any]) -> Any:
    if parameter.annotation is REQUIRED:
        # TOML holds these as text or numbers, so the default's type must say how to read them.
        if isinstance(parameter.default, Span | Monitor | enum.Enum):
            return type(parameter.default)
        return Path if isinstance(parameter.default, Path) else Any
    return _evaluate(parameter.annotation, scope)


def _evaluate(annotation: Any, scope: dict[str, Any]) -> Any:
    holder = SimpleNamespace(__annotations__={"value": annotation})
    missing: dict[str, Any] = {}
    while True:
        try:
            return typing.get_type_hints(holder, scope, missing, include_extras=True)["value"]
        except NameError as error:
            if not error.name or error.name in missing:
                return Any
            missing[error.name] = _WELL_KNOWN.get(error.name, Placeholder(error.name, (), {}))
        except Exception:
            # An annotation may be any expression. One that Python cannot evaluate checks nothing.
            return Any
