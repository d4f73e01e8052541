# mypy: disable-error-code="empty-body"
"""How a component's optional members are declared and found.

A `typing.Protocol` has only required members. So each kind of component has a second declaration,
such as `LossMethods`, with its optional ones. Callers see a component through that declaration, and
mypy makes them allow for a member that is missing:

    methods = members_of(loss, LossMethods)
    if methods.denominator is not None:
        weight = methods.denominator(target)

A component needs no base class. If it does inherit from its declaration, which is empty at run
time, mypy checks the members that it has.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, Protocol, TypeGuard, TypeVar, cast

_Declaration = TypeVar("_Declaration")
_Method = TypeVar("_Method", bound=Callable[..., Any])
_Value = TypeVar("_Value")

_declared: dict[type, list[str]] = defaultdict(list)
_views: dict[type, type] = {}


class _Declared:
    """Notes a member's name and leaves the class, so that a subclass does not inherit it."""

    def __set_name__(self, declaration: type, name: str) -> None:
        _declared[declaration].append(name)
        delattr(declaration, name)


def optional_method(signature: _Method) -> _Method | None:
    """Declares a method that a component may have."""
    return cast("_Method", _Declared())


def optional_attribute(signature: Callable[[Any], _Value]) -> _Value | None:
    """Declares an attribute or property that a component may have."""
    return cast("_Value", _Declared())


def members_of(component: object, declaration: type[_Declaration]) -> _Declaration:
    """A read-only view of the component's declared members. One that it lacks is None.

    The view copies nothing, so it also shows a member that the component sets later.
    """
    view: _Declaration = (_views.get(declaration) or _view_class(declaration))(component)
    return view


def member_names(declaration: type) -> list[str]:
    return [name for base in declaration.__mro__ for name in _declared.get(base, ())]


class StateMethods:
    """What any component may have. With both methods, it is saved and restored with the run."""

    @optional_method
    def state_dict(self) -> Any:
        """Gives the state: tensors, arrays, numbers, strings and paths, in lists and dicts."""

    @optional_method
    def load_state_dict(self, state: Any, /) -> object:
        """Restores what `state_dict` gave."""


class Stateful(Protocol):
    """A component that has both of `StateMethods`."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def is_stateful(component: object) -> TypeGuard[Stateful]:
    methods = members_of(component, StateMethods)
    return methods.state_dict is not None and methods.load_state_dict is not None


def has_state(component: object) -> bool:
    """Whether its state holds anything. A module's `state_dict` is often empty."""
    state_dict = members_of(component, StateMethods).state_dict
    return state_dict is not None and bool(state_dict())


def _view_class(declaration: type) -> type:
    class View:
        __slots__ = ("_component", "_getattr")

        def __init__(self, component: object) -> None:
            self._component, self._getattr = component, partial(getattr, component)

        def __reduce__(self) -> tuple[Any, ...]:
            return members_of, (self._component, declaration)

    for name in member_names(declaration):
        # This is `getattr(component, name, None)` with no Python frame, since steps read members.
        setattr(View, name, property(methodcaller("_getattr", name, None)))
    return _views.setdefault(declaration, View)
