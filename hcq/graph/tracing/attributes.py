"""What a method's object holds, before and after a capture: a replay would not repeat a change of it."""

import numbers
from collections import deque
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

from hcq.api.buffer import Buffer
from hcq.api.symbol import StandIn
from hcq.graph.tracing.containers import attributes
from hcq.graph.tracing.escapes import is_stand_in

_DEPTH = 3
_MAX_PLACES = 5000
_KEPT = object()  # a stand-in, for which there is another rule


def take_snapshot(owner: object) -> dict[str, object]:
    """By their paths: the numbers, strings and buffers that are nearest to the object."""
    snapshot: dict[str, object] = {}
    level = [("", owner)]
    for _ in range(0 if owner is None else _DEPTH):
        level = [(path + step, item) for path, value in level for step, item in _items(value)][:_MAX_PLACES]
        snapshot |= {path: _plain(value) for path, value in level}
    return snapshot


def find_change(before: dict[str, object], after: dict[str, object]) -> str | None:
    """A log that grows is no change, since it alters nothing that was there."""
    for path in before | after:
        old, new = before.get(path), after.get(path)
        if old != new and _KEPT not in (old, new) and (path in before or "[" not in path):
            return path.lstrip(".")
    return None


def _items(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return [(f"[{key!r}]", item) for key, item in list(value.items())[:_MAX_PLACES] if type(key) in (str, int)]
    if issubclass(kind, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(list(value)[:_MAX_PLACES])]
    if issubclass(kind, type | ModuleType | FunctionType | Enum | StandIn) or kind.__module__.startswith("hcq."):
        return []
    return [(f".{name}", item) for name, item in attributes(value).items()]


def _plain(value: Any) -> object:
    if is_stand_in(value):
        return _KEPT
    if type(value) is Buffer:
        view = value._view
        return view.address, view.dtype, view.shape, view.strides
    return (type(value), repr(value)) if value is None or isinstance(value, numbers.Number | str | Enum) else None
