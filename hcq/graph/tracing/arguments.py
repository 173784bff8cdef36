"""A call's arguments as a flat list of tokens, which is its signature, and the leaves that are rebound."""

import enum
import inspect
import math
import numbers
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.encoding.expression import Expr
from hcq.errors import UsageError
from hcq.graph.tracing.containers import MAX_DEPTH, member_name, members, rebuild

_ACCESS = ("__getitem__", "__iter__")  # a class with its own has other items than its tuple holds


class Token(NamedTuple):
    """One node of the arguments, in preorder.

    `detail` is a sequence's length; a record's type and keys; a buffer's device, place, dtype and shape; the id of
    a method's receiver; or for a static value something that equals only that of an interchangeable value.
    """

    kind: Literal["sequence", "record", "buffer", "int", "float", "static", "receiver"]
    detail: Any = None

    @property
    def is_container(self) -> bool:
        return self.kind in ("sequence", "record")

    @property
    def is_plain_record(self) -> bool:
        """A dict or a named tuple, which the native core reads as it is. It gets others as `(token, *items)`."""
        if self.kind != "record":
            return False
        kind = self.detail[0]
        is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__
        return kind is dict or (is_named_tuple and all(getattr(kind, name) is getattr(tuple, name) for name in _ACCESS))

    @property
    def children(self) -> int:
        return int(self.detail if self.kind == "sequence" else len(self.detail[1]) if self.kind == "record" else 0)


class Flat(NamedTuple):
    """Three lists of one length. The root holds the positional arguments, then the keywords as one record, if any."""

    tokens: list[Token]
    values: list[Any]
    names: list[str]

    def add(self, token: Token, value: object, name: str) -> None:
        self.tokens.append(token)
        self.values.append(value)
        self.names.append(name)


class Keywords(dict[str, Any]):
    """Told apart by its type from a dict that is passed by position."""


class BufferSpec:
    """Serves as a capture's example where no buffer exists."""

    def __init__(self, device: Device, host: bool, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.device = device
        self.host = host
        self.dtype = dtype
        self.shape = shape
        self.nbytes = math.prod(shape) * dtype.itemsize


class Signature:
    """How a function takes its arguments, so that a keyword and a position mean the same."""

    def __init__(self, parameters: Sequence[inspect.Parameter], static: Collection[str] = ()) -> None:
        optional = [each if each.default is each.empty else each.replace(default=None) for each in parameters]
        self.parameters = [each.replace(annotation=each.empty) for each in optional]
        self.static = frozenset(static)
        self.owners: tuple[type, ...] = ()  # the classes of which the function is a method
        self._signature = inspect.Signature(self.parameters)
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.names = tuple(  # by position: the keyword that can stand for it
            None if each.kind is each.POSITIONAL_ONLY else each.name for each in parameters[: len(self._positional)]
        )
        self._rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
        self._extra = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
        if unknown := [name for name in static if name not in self._signature.parameters and not self._extra]:
            raise UsageError(f"static names {unknown[0]!r}, but the parameters are {list(self._signature.parameters)}")

    @classmethod
    def of(cls, function: Any, static: Collection[str] = ()) -> "Signature":
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError) as error:
            raise UsageError(f"only a function can be captured: {error}") from None
        return cls(parameters, static)

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Flat:
        try:
            bound = self._signature.bind(*args, **kwargs or {})
        except TypeError as error:
            raise UsageError(f"the arguments do not fit {self._signature}: {error}") from None
        args, keywords = bound.args, Keywords(bound.kwargs)  # only those for ** are left in the caller's order
        flat = Flat([Token("sequence", len(args) + bool(keywords))], [()], ["the call"])
        for index, value in enumerate(args):
            extra = index - len(self._positional)
            name = self._positional[index] if extra < 0 else self._rest
            if not index and self._is_receiver(name, value):
                flat.add(Token("receiver", id(value)), value, name)
            else:
                _flatten(flat, value, name if extra < 0 else f"{name}[{extra}]", name in self.static, 0)
        if keywords:
            flat.add(Token("record", (Keywords, tuple(keywords))), keywords, "the keywords")
            for name, value in keywords.items():
                is_extra = name not in self._signature.parameters
                _flatten(flat, value, name, name in self.static or (is_extra and self._extra in self.static), 0)
        return flat

    def _is_receiver(self, name: str, value: Any) -> bool:
        """By its name too, since a function that was wrapped or attached later never hears of its class."""
        ordinary = Buffer, BufferSpec, Expr, numbers.Number, np.generic, str, list, tuple, dict, type(None)
        return isinstance(value, self.owners) or (name in ("self", "cls") and not isinstance(value, ordinary))


def _flatten(flat: Flat, value: Any, name: str, static: bool, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(f"{name[:40]}... is nested deeper than {MAX_DEPTH} levels")
    has_identity = isinstance(value, enum.Enum) or (static and _compares_by_identity(type(value)))
    items = None if has_identity else members(value)
    if items is None:
        flat.add(_static(value, name) if static else _leaf(value, name), value, name)
        return
    is_plain = type(value) in (list, tuple)
    flat.add(Token("sequence", len(items)) if is_plain else Token("record", (type(value), tuple(items))), value, name)
    for key, item in items.items():
        _flatten(flat, item, member_name(name, value, key), static, depth + 1)


def _compares_by_identity(kind: Any) -> bool:
    return bool(kind.__eq__ is object.__eq__)


def _leaf(value: Any, name: str) -> Token:
    if isinstance(value, Buffer):
        value._check(f"the argument {name}")
        if any(isinstance(length, Expr) for length in value.shape):
            raise UsageError(f"the argument {name} has a symbolic length, which a graph cannot take; use hcq.jit")
    if isinstance(value, Buffer | BufferSpec):
        return Token("buffer", (value.device._agent.device_id, value.host, value.dtype, value.shape))
    if value is None or isinstance(value, str | bool | np.bool_ | enum.Enum):
        return _static(value, name)
    if isinstance(value, Expr):
        return Token("float" if value.is_float else "int")
    if isinstance(value, numbers.Real):
        return Token("int" if isinstance(value, numbers.Integral) else "float")
    hint = "upload it with device.array()" if isinstance(value, np.ndarray) else "name it in static=, or use a closure"
    raise UsageError(f"the argument {name} is a {type(value).__name__}, which a graph cannot rebind; {hint}")


def _static(value: Any, name: str) -> Token:
    try:
        hash(value)
    except TypeError:
        raise UsageError(f"the static argument {name} is a {type(value).__name__}, which cannot be hashed") from None
    # By their text: 0.0 equals -0.0 yet computes otherwise, and NaN equals nothing.
    by_text = isinstance(value, float | complex | np.inexact)
    return Token("static", (type(value), repr(value) if by_text else value))


class SymbolicCall:
    """The call that a `Flat` came from, with other leaves and new containers."""

    def __init__(self, flat: Flat, leaves: Sequence[Any]) -> None:
        """`leaves` has an entry for every token."""
        self._containers: list[tuple[str, Any, list[tuple[Any, Any]]]] = []
        self.args = list(self._build(zip(*flat, leaves, strict=True)))
        self.kwargs = self.args.pop() if self.args and type(self.args[-1]) is Keywords else {}

    def refuse_changes(self) -> None:
        """A replay runs no Python, so it would leave the caller's containers as they are."""
        for name, container, before in self._containers:
            after = members(container) or {}
            if [(key, id(item)) for key, item in before] != [(key, id(item)) for key, item in after.items()]:
                raise UsageError(
                    f"the function changes the {type(container).__name__} {name}, which a replay would not do; "
                    "return the new items, or change a copy"
                )

    def _build(self, nodes: Iterator[tuple[Token, Any, str, Any]]) -> Any:
        token, value, name, leaf = next(nodes)
        if not token.is_container:
            return leaf
        keys = token.detail[1] if token.kind == "record" else range(token.children)
        items = [self._build(nodes) for _ in keys]
        container = rebuild(value, keys, items)
        self._containers.append((name, container, list(zip(keys, items, strict=True))))
        return container


def to_number(value: Any, token: Token, name: str) -> int | float:
    """As the native core takes it."""
    if token.kind == "int" and not -(1 << 63) <= int(value) < 1 << 64:
        raise UsageError(f"the argument {name} does not fit 64 bits")
    try:
        return float(value) if token.kind == "float" else int(value)
    except OverflowError:
        raise UsageError(f"the argument {name} is too large for a float") from None


def describe(token: Token, value: Any) -> str:
    match token.kind:
        case "sequence":
            return f"a sequence of {token.detail}"
        case "record":
            return f"a {token.detail[0].__name__} with {list(token.detail[1])}"
        case "buffer" | "static" | "receiver":
            return repr(value)
    return "an integer" if token.kind == "int" else "a float"
