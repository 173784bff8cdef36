"""A call's arguments as a flat list of tokens, which is its signature, and the leaves that are rebound."""

import inspect
import numbers
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from hcq.buffer import Buffer
from hcq.errors import UsageError
from hcq.expression import Expr

MAX_DEPTH = 32


class Token(NamedTuple):
    """One node of the arguments, in preorder.

    `detail` is a sequence's length; a record's type and keys; a buffer's device, place, dtype and shape;
    or for a static value something that equals only that of an interchangeable value.
    """

    kind: Literal["sequence", "record", "buffer", "int", "float", "static"]
    detail: Any = None

    @property
    def children(self) -> int:
        return int(self.detail if self.kind == "sequence" else len(self.detail[1]) if self.kind == "record" else 0)


class Flat(NamedTuple):
    """Three lists of one length. The root holds the positional arguments, then the keywords as one record, if any."""

    tokens: list[Token]
    values: list[Any]
    names: list[str]


class Keywords(dict[str, Any]):
    """Told apart by its type from a dict that is passed by position."""


class Signature:
    """How a function takes its arguments, so that a keyword and a position mean the same."""

    def __init__(
        self, parameters: Sequence[inspect.Parameter], static: Collection[str] = (), *, method: bool = False
    ) -> None:
        """A method's first argument is static, by identity."""
        optional = [each if each.default is each.empty else each.replace(default=None) for each in parameters]
        self.parameters = [each.replace(annotation=each.empty) for each in optional]
        self.static = frozenset(static)
        self.method = method
        self._signature = inspect.Signature(self.parameters)
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
        self._extra = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
        if unknown := [name for name in self.static if name not in self._signature.parameters and not self._extra]:
            raise UsageError(f"static names {unknown[0]!r}, but the parameters are {list(self._signature.parameters)}")

    @classmethod
    def of(cls, function: Any, static: Collection[str] = (), *, method: bool = False) -> "Signature":
        try:
            return cls(list(inspect.signature(function).parameters.values()), static, method=method)
        except (TypeError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"only a function can be captured: {error}") from None

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Flat:
        try:
            bound = self._signature.bind(*args, **kwargs or {})
        except TypeError as error:
            raise UsageError(f"the arguments do not fit {self._signature}: {error}") from None
        args, keywords = bound.args, Keywords(sorted(bound.kwargs.items()))
        flat = Flat([Token("sequence", len(args) + bool(keywords))], [()], ["the call"])
        for index, value in enumerate(args):
            extra = index - len(self._positional)
            name = self._positional[index] if extra < 0 else self._rest
            if self.method and not index:
                _add(flat, Token("static", ("self", id(value))), value, name)
            else:
                _flatten(flat, value, name if extra < 0 else f"{name}[{extra}]", name in self.static, 0)
        if keywords:
            _add(flat, Token("record", (Keywords, tuple(keywords))), keywords, "the keywords")
            for name, value in keywords.items():
                _flatten(flat, value, name, name in self.static, 0)
        return flat


def _add(flat: Flat, token: Token, value: object, name: str) -> None:
    flat.tokens.append(token)
    flat.values.append(value)
    flat.names.append(name)


def _flatten(flat: Flat, value: Any, name: str, static: bool, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(f"{name[:40]}... is nested deeper than {MAX_DEPTH} levels")
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        if type(value) in (list, tuple):
            token = Token("sequence", len(value))
        else:
            token = Token("record", (type(value), tuple(value if isinstance(value, dict) else range(len(value)))))
        _add(flat, token, value, name)
        for key, item in items:
            _flatten(flat, item, f"{name}[{key!r}]", static, depth + 1)
    else:
        _add(flat, _static(value, name) if static else _leaf(value, name), value, name)


def _leaf(value: Any, name: str) -> Token:
    if isinstance(value, Buffer):
        value._check(f"the argument {name}")
        if any(isinstance(length, Expr) for length in value.shape):
            raise UsageError(f"the argument {name} has a symbolic length, which a graph cannot take; use hcq.jit")
        return Token("buffer", (value.device._unit.home, value.host, value.dtype, value.shape))
    if value is None or isinstance(value, str | bool | np.bool_):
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
    return Token("static", (type(value), repr(value) if isinstance(value, float | np.floating) else value))


def rebuild(like: Any, items: Sequence[Any]) -> Any:
    """A container of the type and keys of `like`."""
    if isinstance(like, dict):
        rebuilt = like.copy() if type(like) is not Keywords else Keywords()
        rebuilt.update(zip(like, items, strict=True))
        return rebuilt
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def unflatten(flat: Flat, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The call that `flat` came from, with other leaves. `leaves` has an entry for every token."""

    def build(nodes: Iterator[tuple[Token, Any, Any]]) -> Any:
        token, value, leaf = next(nodes)
        if token.kind in ("sequence", "record"):
            return rebuild(value, [build(nodes) for _ in range(token.children)])
        return leaf

    args = list(build(zip(flat.tokens, flat.values, leaves, strict=True)))
    return args, args.pop() if args and type(args[-1]) is Keywords else {}


def describe(token: Token, value: Any) -> str:
    match token.kind:
        case "sequence":
            return f"a sequence of {token.detail}"
        case "record":
            return f"a {token.detail[0].__name__.lower()} with {list(token.detail[1])}"
        case "buffer" | "static":
            return repr(value)
    return "an integer" if token.kind == "int" else "a float"
