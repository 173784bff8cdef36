"""The Python objects that a function reaches, so that what it does to them while it is traced can be undone."""

import contextlib
import functools
import sys
import types
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hcq.interop.torch import _private

_MOST_ITEMS = 10_000  # a larger container is data, such as a vocabulary, and not searched
_HOLDERS = dict, list, tuple, deque, types.CellType
_SEARCHED = *_HOLDERS, types.FunctionType, types.MethodType, types.SimpleNamespace, functools.partial
_OPAQUE_PACKAGES = sys.stdlib_module_names - {"__main__"} | {"hcq"}
ABSENT = object()


class Change(NamedTuple):
    path: str
    before: Any
    after: Any


class _Noted(NamedTuple):
    tensor: torch.Tensor
    version: int
    requires_grad: bool
    gradient: torch.Tensor | None


class Snapshot:
    """Of a module's attributes, a function's closure and the globals that it names, and all that those hold."""

    def __init__(self, root: Any) -> None:
        self._contents: list[tuple[str, Any, dict[Any, Any]]] = []
        self._noted: dict[int, _Noted] = {}
        self.paths: dict[int, list[str]] = {}  # by the id of a tensor
        self._places: Counter[torch.UntypedStorage] = Counter()
        pending, seen = deque([("", root)]), {}
        while pending:
            path, value = pending.popleft()
            if isinstance(value, torch.Tensor):
                self.paths.setdefault(id(value), []).append(path)
                if value.layout == torch.strided:
                    self._places[value.untyped_storage()] += 1
                self.note(value)
            if id(value) not in seen and not _is_opaque(value):
                seen[id(value)] = value
                pending += self._search(path, value)

    def note(self, tensor: torch.Tensor) -> None:
        """Before the function or autograd changes anything about it but its values."""
        if id(tensor) not in self._noted and not isinstance(tensor, _private.FakeTensor):
            gradient = tensor.grad if tensor.is_leaf else None
            self._noted[id(tensor)] = _Noted(tensor, _private.version(tensor), tensor.requires_grad, gradient)
            if (base := _private.base_of(tensor)) is not None:
                self.note(base)

    def name(self, tensor: torch.Tensor) -> str:
        return self.paths.get(id(tensor), ["a tensor"])[0]

    def is_alone(self, tensor: torch.Tensor) -> bool:
        """Whether nothing else that the function reaches has this tensor's memory."""
        return self._places[tensor.untyped_storage()] == 1

    def changes(self) -> list[Change]:
        changes = []
        for path, holder, before in self._contents:
            after = _items(holder)
            for key in before | after:
                if (old := before.get(key, ABSENT)) is not (new := after.get(key, ABSENT)):
                    changes.append(Change(_join(path, holder, key), old, new))
        return changes

    def changed_gradients(self) -> list[Change]:
        leaves = (each for each in self._noted.values() if each.tensor.is_leaf)
        changed = (each for each in leaves if each.tensor.grad is not each.gradient)
        return [Change(f"{self.name(each.tensor)}.grad", each.gradient, each.tensor.grad) for each in changed]

    def forget_history(self) -> None:
        """A write in place counts a version, and may tie a tensor to autograd's record of the trace."""
        for tensor, version, requires_grad, _ in self._noted.values():
            if tensor.requires_grad and not requires_grad and _private.base_of(tensor) is None:
                tensor.detach_()
            _private.set_version(tensor, version)

    def restore(self, only: torch.Tensor | None = None) -> None:
        """Everything, or `only` the place that held this tensor."""
        for _, holder, before in self._contents:
            if only is not None:
                for key in (key for key, value in before.items() if value is only):
                    _fill(holder, _items(holder) | {key: only})
            elif [*map(id, (after := _items(holder)).values())] != [*map(id, before.values())] or [*after] != [*before]:
                _fill(holder, before)
        if only is None:
            self.forget_history()
            for each in self._noted.values():
                if each.tensor.is_leaf:
                    each.tensor.grad = each.gradient

    def _search(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, types.FunctionType):
            code = value.__code__
            yield from zip(code.co_freevars, value.__closure__ or (), strict=True)
            named = {name: value.__globals__[name] for name in _names(code) if name in value.__globals__}
            if not _is_library(value):
                self._contents.append(("", _Globals(value.__globals__, tuple(_names(code))), named))
                yield from named.items()
            yield path, value.__defaults__
        elif isinstance(value, types.MethodType):
            yield from ((path, value.__self__), (path, value.__func__))
        elif isinstance(value, functools.partial):
            yield from ((path, each) for each in (value.func, value.args, value.keywords))
        elif isinstance(value, _HOLDERS) and len(items := _items(value)) <= _MOST_ITEMS:
            self._contents.append((path, value, items))
            yield from ((_join(path, value, key), item) for key, item in items.items())
        if not isinstance(value, types.FunctionType) and isinstance(getattr(value, "__dict__", None), dict):
            self._contents.append((path, _Attributes(vars(value)), dict(vars(value))))
            for key, item in vars(value).items():
                if isinstance(value, torch.nn.Module) and key in ("_parameters", "_buffers", "_modules"):
                    yield path, _Attributes(item)
                else:
                    yield _join(path, None, key), item
            yield from ((path, method) for method in _own_methods(type(value)))
        elif isinstance(value, _Attributes):
            self._contents.append((path, value, dict(value.entries)))
            yield from ((_join(path, None, key), item) for key, item in value.entries.items())


class _Attributes:
    """A dict whose items are reached with a dot."""

    __slots__ = ("entries",)

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries


class _Globals(NamedTuple):
    entries: dict[str, Any]
    names: tuple[str, ...]


def _is_opaque(value: Any) -> bool:
    """Locks, files, queues and hcq's own objects change by themselves, and must not be set back."""
    if isinstance(value, (*_SEARCHED, _Attributes)):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, type | types.ModuleType | torch.Tensor) or package in _OPAQUE_PACKAGES


def _is_library(function: types.FunctionType) -> bool:
    return any(folder in function.__code__.co_filename for folder in ("site-packages", "dist-packages"))


def _own_methods(kind: type) -> Iterator[types.FunctionType]:
    """Those of the user's classes, and `forward`."""
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] not in _OPAQUE_PACKAGES and not base.__module__.startswith("torch."):
            functions = {name: each for name, each in vars(base).items() if isinstance(each, types.FunctionType)}
            yield from (each for name, each in functions.items() if name == "forward" or not _is_library(each))


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _items(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, _Globals):
        return {name: holder.entries[name] for name in holder.names if name in holder.entries}
    if isinstance(holder, _Attributes):
        return dict(holder.entries)
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # it is empty
            return {None: holder.cell_contents}
        return {}
    return dict(dict.items(holder) if isinstance(holder, dict) else enumerate(holder))


def _fill(holder: Any, items: dict[Any, Any]) -> None:
    if isinstance(holder, types.CellType):
        if items:
            holder.cell_contents = items[None]
    elif isinstance(holder, list | deque):
        holder.clear()
        holder.extend(items.values())
    else:
        entries = holder if isinstance(holder, dict) else holder.entries
        for key in _items(holder).keys() - items.keys():
            del entries[key]
        for key, value in items.items():
            entries[key] = value


def _join(path: str, holder: Any, key: Any) -> str:
    if isinstance(holder, types.CellType):
        return path
    if isinstance(holder, dict | list | deque) or type(holder) is tuple:
        return f"{path}[{'...' if isinstance(key, torch.Tensor) else repr(key)}]"
    return f"{path}.{key}" if path else str(key)
