"""When a graph may stand for its function, and when the function has to be traced again.

A replay runs no Python, so it equals the eager call only if the trace depends on nothing but the signature. A function
that keeps a stand-in, changes a number or a buffer of its object, or asks for an argument's text or hash may depend on
more. It is *unsettled*: traced again before each replay, until a trace shows that it no longer does.
"""

import gc
import logging
import numbers
import os
import weakref
from collections.abc import Callable
from typing import Any

from hcq.api.buffer import Buffer
from hcq.api.symbol import StandIn
from hcq.errors import UsageError
from hcq.graph.tracing.arguments import Flat
from hcq.graph.tracing.compare import find_difference
from hcq.graph.tracing.trace import Trace
from hcq.graph.tracing.tracer import Tracer

log = logging.getLogger("hcq")

_TRACES_BEFORE_WARNING = 20
_SWITCH = dict.fromkeys(("", "0", "false", "no", "off"), False) | dict.fromkeys(("1", "true", "yes", "on"), True)


class Recipe:
    """The function behind one graph."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        *,
        example: Flat | None = None,
        follows_numpy: bool = False,
        check: bool | None = None,
    ) -> None:
        """With `check` it is traced at every call, and must not differ. None leaves that to `HCQ_CHECK`."""
        self.function = function
        self.example = example  # the call that it was captured with
        self.checks = _check_by_default() if check is None else check
        self.doubt = ""  # why it is unsettled
        self.has_state = False
        self._name = name
        self._follows_numpy = follows_numpy
        self._oldest_kept: list[weakref.ref[Any]] = []
        self.asked: dict[int, object] = {}  # by their places, the arguments that the last trace depends on
        self._traces = 0

    def is_due(self, flat: Flat) -> bool:
        """Whether the last trace may be wrong for this call, even if the function has not run since."""
        return self.checks or any(_remember(flat.values[place]) != value for place, value in self.asked.items())

    def trace(self, flat: Flat, last: Trace | None = None) -> tuple[Trace, str | None]:
        """Also tells how the new trace differs from the `last`."""
        tracer, attributes = Tracer(self._name, follows_numpy=self._follows_numpy), self._attributes(flat)
        trace = tracer.run(self.function, flat)
        difference = find_difference(last, trace) if last else None
        if tracer.kept() and last is None:
            gc.collect()  # the holder may be garbage in a cycle
        changed = next((name for name, value in self._attributes(flat).items() if attributes.get(name) != value), None)

        # Stand-ins that were overwritten without being read show that the function only stores them.
        is_overwritten = all(watcher() is None for watcher in self._oldest_kept)
        only_stores = last is not None and not difference and is_overwritten
        kept = tracer.kept()
        if is_overwritten:
            self._oldest_kept = kept
        self.asked = {place: _remember(flat.values[place]) for place in tracer.asked}
        self.has_state = bool(changed or (kept and not only_stores))
        names = ", ".join(flat.names[place] for place in sorted(tracer.asked)[:3])
        if changed:
            self.doubt = f"changes its object's attribute {changed}"
        elif self.has_state:
            self.doubt = "keeps one of its arguments, or a buffer that it allocates"
        else:
            self.doubt = f"asks for the text, hash or value of {names}" if names else ""

        self._traces += 1
        if self._traces == _TRACES_BEFORE_WARNING and self.doubt and not self.checks:
            log.warning("%s %s, so it is traced again and again, which is slow", self._name, self.doubt)
        if difference and self.checks:
            raise UsageError(f"{self._name} no longer does what its graph does: {difference}")
        return trace, difference

    def _attributes(self, flat: Flat) -> dict[str, object]:
        """The numbers and buffers of the object whose method the function is."""
        is_method = len(flat.tokens) > 1 and flat.tokens[1].kind == "receiver"
        owner = flat.values[1] if is_method else getattr(self.function, "__self__", self.function)
        return {
            name: _remember(value)
            for name, value in list(getattr(owner, "__dict__", {}).items())
            if (value._capture is None if type(value) is Buffer else _is_number(value))
        }


def _is_number(value: object) -> bool:
    return not issubclass(type(value), StandIn) and isinstance(value, numbers.Number)


def _remember(value: object) -> object:
    """Equal for the same number, or for the same buffer while it lives."""
    return weakref.ref(value) if type(value) is Buffer else (type(value), repr(value))


def _check_by_default() -> bool:
    text = os.environ.get("HCQ_CHECK", "")
    if (switch := _SWITCH.get(text.strip().lower())) is None:
        raise UsageError(f"HCQ_CHECK is {text!r}; set it to 1 or 0")
    return switch
