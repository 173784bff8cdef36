"""The containers that arguments and results may come in: taking them apart, and making more of their kind."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from hcq.errors import UsageError

MAX_DEPTH = 32


def members(value: Any) -> dict[Any, Any] | None:
    """A container's items by index, key or attribute; None for anything else."""
    if issubclass(type(value), list | tuple | dict):  # not `isinstance`, which a stand-in would take for a question
        if type(value) not in (list, tuple, dict) and attributes(value):
            raise UsageError(
                f"a {type(value).__name__} has attributes beside its items, which a graph would lose; "
                "use a plain list, tuple or dict, or a dataclass"
            )
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    if dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: getattr(value, name) for name in names} | attributes(value)
    return dict(vars(value)) if type(value) is SimpleNamespace else None


def slot_names(kind: type) -> list[str]:
    classes = (each for each in kind.__mro__ if "__slots__" in vars(each))
    return [name for each in classes for name, member in vars(each).items() if type(member) is MemberDescriptorType]


def attributes(value: Any) -> dict[str, Any]:
    in_slots = {name: getattr(value, name) for name in slot_names(type(value)) if hasattr(value, name)}
    return in_slots | getattr(value, "__dict__", {})


def rebuild(like: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    """A container of the type of `like`. No constructor of the user's runs: it might look at symbolic items."""
    if isinstance(like, tuple):
        with contextlib.suppress(TypeError):  # a subclass that is written in C allows only its own
            return tuple.__new__(type(like), items)
        return type(like)(items)
    rebuilt = copy.copy(like)
    if isinstance(like, list):
        rebuilt[:] = items
        return rebuilt
    for key, item in zip(keys, items, strict=True):
        if isinstance(like, dict):
            rebuilt[key] = item
        elif isinstance(like, SimpleNamespace):
            setattr(rebuilt, key, item)
        else:
            object.__setattr__(rebuilt, key, item)  # it may be frozen
    return rebuilt


def map_leaves(function: Callable[[Any], Any], tree: Any, whole: object = None, depth: int = 0) -> Any:
    """`whole` is a leaf even if it is a container."""
    items = None if tree is whole else members(tree)
    if items is None:
        return function(tree)
    if depth > MAX_DEPTH:
        raise UsageError(f"a captured function's result is nested deeper than {MAX_DEPTH} levels")
    return rebuild(tree, list(items), [map_leaves(function, item, whole, depth + 1) for item in items.values()])


def leaves(tree: Any, name: str = "result") -> list[tuple[str, Any]]:
    """Each with a name that tells its place."""
    items = members(tree)
    if items is None:
        return [(name, tree)]
    return [leaf for key, item in items.items() for leaf in leaves(item, member_name(name, tree, key))]


def member_name(name: str, container: Any, key: Any) -> str:
    return f"{name}[{key!r}]" if isinstance(container, list | tuple | dict) else f"{name}.{key}"
