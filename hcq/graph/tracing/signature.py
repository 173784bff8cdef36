"""How a function takes its arguments, so that a keyword and a position mean the same."""

import copy
import inspect
import numbers
from collections.abc import Collection, Hashable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from hcq.api.buffer import Buffer
from hcq.api.buffer_type import remember
from hcq.api.symbol import StandIn, type_name
from hcq.errors import UsageError
from hcq.graph.tracing.arguments import BufferSpec, Flat, Keywords, Passing, Token, flatten, record_token
from hcq.graph.tracing.decorators import is_transparent
from hcq.graph.tracing.dynamic import Dynamic, check_dynamic, item_path, looks_dynamic, parameter_of

_HAVE_AXES = "buffer", "sequence", "record"
_ORDINARY = Buffer, BufferSpec, StandIn, numbers.Number, np.generic, str, list, tuple, dict, type(None)
_of_plain_functions: dict[Hashable, "Signature"] = {}  # `inspect` takes as long as capturing a hundred nodes


class Signature:
    def __init__(
        self,
        parameters: Sequence[inspect.Parameter],
        static: Collection[str] = (),
        function: Any = None,
        dynamic: Dynamic | None = None,
    ) -> None:
        optional = [each if each.default is each.empty else each.replace(default=None) for each in parameters]
        self.parameters = [each.replace(annotation=each.empty) for each in optional]
        self.static = frozenset(static)
        self.owners: tuple[type, ...] = ()  # the classes of which the function is a method
        self._is_transparent = is_transparent(function)
        self._signature = inspect.Signature(self.parameters)
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        names = tuple(None if each.kind is each.POSITIONAL_ONLY else each.name for each in named)
        # For the native core, which orders a call's keywords as `flatten` does.
        self.naming = (Keywords, names[: len(self._positional)], names) if self._is_transparent else None
        self._rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
        self._extra = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
        self._check_names(static, "static")
        self.dynamic = self._check_dynamic(dynamic)

    @classmethod
    def of(cls, function: Any, static: Collection[str] = (), dynamic: Dynamic | None = None) -> "Signature":
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError) as error:
            raise UsageError(f"only a function can be captured: {error}") from None
        return cls(parameters, static, function, dynamic)

    @classmethod
    def inherited(cls, function: Any) -> "Signature":
        """A jitted function has static and dynamic parameters of its own, which its bound methods show too."""
        if type(function) is FunctionType and not vars(function):
            key = function.__code__, len(function.__defaults__ or ()), *(function.__kwdefaults__ or ())
            if (known := _of_plain_functions.get(key)) is None:
                remember(_of_plain_functions, key, known := cls.of(function))
            return known
        own = getattr(function, "_signature", None)
        return cls.of(function, own.static, own.dynamic) if isinstance(own, cls) else cls.of(function)

    def take_dynamic(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple["Signature", dict[str, Any]]:
        """With the axes in the keyword `dynamic`, and the other keywords; unless that one is the function's own."""
        if "dynamic" not in kwargs or self._takes_dynamic_itself(args, kwargs):
            return self, kwargs
        signature, others = copy.copy(self), dict(kwargs)
        if (dynamic := others.pop("dynamic")) is not None:
            signature.dynamic = self._check_dynamic(dynamic)
        return signature, others

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Flat:
        positional, keywords = self._bind(args, kwargs or {})
        passing = None
        if kwargs and not self._is_transparent:
            passing = Passing(tuple(kwargs), tuple(self._positional[len(args) : len(positional)]))
        flat = Flat([Token("sequence", len(positional) + bool(keywords), passing)], [()], ["the call"])
        for index, value in enumerate(positional):
            extra = index - len(self._positional)
            name = self._positional[index] if extra < 0 else self._rest
            if not index and self._is_receiver(name, value):
                if name in self.dynamic:
                    raise UsageError(f"dynamic names {name}, which is static; pass its buffers as arguments")
                flat.add(Token("receiver", id(value)), value, name)
            else:
                self._flatten(flat, value, name if extra < 0 else f"{name}[{extra}]", name)
        if keywords:
            flat.add(record_token(keywords, keywords), keywords, "the keywords")
            for name, value in keywords.items():
                is_extra = name not in self._signature.parameters
                self._flatten(flat, value, name, name, self._extra if is_extra else None)
        flat.tie()
        return flat

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], Keywords]:
        """Only the keywords for ** are left in the caller's order."""
        if not kwargs and len(args) == len(self._positional) == len(self.parameters):
            return args, Keywords()
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"the arguments do not fit {self._signature}: {error}") from None
        return bound.args, Keywords(bound.kwargs)

    def _flatten(self, flat: Flat, value: Any, name: str, parameter: str, collector: str | None = None) -> None:
        """The `collector` is the ** parameter, for a keyword that goes there."""
        bounds = self.dynamic.get(parameter) or (self.dynamic.get(collector) if collector else None)
        first, is_static = len(flat.tokens), parameter in self.static or collector in self.static
        of_items = {item_path(item): each for item, each in self.dynamic.items() if item != parameter_of(item)}
        flatten(flat, value, name, is_static, bounds, of_items)
        if bounds and name in self.dynamic and value is not None and flat.tokens[first].kind not in _HAVE_AXES:
            raise UsageError(f"dynamic names {name}, which must be a buffer or hold buffers, not a {type_name(value)}")

    def _check_names(self, names: Collection[str], option: str) -> None:
        if unknown := [name for name in names if name not in self._signature.parameters and not self._extra]:
            raise UsageError(
                f"{option} names {unknown[0]!r}, but the parameters are {list(self._signature.parameters)}"
            )

    def _check_dynamic(self, dynamic: object) -> Dynamic:
        checked = check_dynamic(dynamic)
        parameters = dict.fromkeys(map(parameter_of, checked)).keys()
        self._check_names(parameters, "dynamic")
        if both := sorted(self.static & parameters):
            raise UsageError(f"{both[0]} cannot be both static and dynamic")
        return checked

    def _takes_dynamic_itself(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """A function that takes any keyword gets this one too, unless it gives axes of the call's arguments."""
        own = self._signature.parameters.get("dynamic")
        if own and own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY):
            return own.name not in self._positional[: len(args)]
        value, names = kwargs["dynamic"], {*self._signature.parameters, *kwargs}
        gives_axes = looks_dynamic(value) and value and names.issuperset(value)
        return bool(self._extra) and (
            not gives_axes or any(type(key) is str for each in value.values() for key in each)
        )

    def _is_receiver(self, name: str, value: Any) -> bool:
        """By its name too, since a function that was wrapped or attached later never hears of its class."""
        kind = type(value)
        return issubclass(kind, self.owners) or (name in ("self", "cls") and not issubclass(kind, _ORDINARY))
