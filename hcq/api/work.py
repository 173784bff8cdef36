"""The one path of ordered work. A node goes to its thread's capture if there is one, and else to the GPU."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from hcq.api.nodes import Body, Copy, Disjoint, Launch, Node, Work, operands
from hcq.api.view import View
from hcq.encoding.expression import Expr, Number, Operand, bounded
from hcq.errors import UsageError
from hcq.native import core

if TYPE_CHECKING:
    import numpy as np

    from hcq.api.buffer import Buffer
    from hcq.api.device import Device
    from hcq.api.queue import Queue
    from hcq.runtime.executable import Executable

_Value = TypeVar("_Value", bound=Operand)


class Profiler(Protocol):
    """Submits work with timestamps around it. The nodes that it gets are routed."""

    def add(self, node: Work) -> None: ...

    def submit(self, queue: "Queue", patched: "Executable") -> None: ...

    def replay(self, graph: Any, overlaps: bytes, *arguments: object) -> None: ...


class Capture(Protocol):
    """Records work. The function under it holds stand-ins: symbols, and buffers that have no address yet."""

    follows_numpy: bool  # whether arithmetic on numpy scalars keeps their types
    is_running: bool
    has_told_types: bool  # whether `isinstance` has taken a symbol for a number
    refusal: str | None  # raised again in the end, since a function that caught it has taken another path
    closure: list["Buffer"]  # those that the function reaches by itself, once or more
    recorder: core.Recorder

    def add(self, node: Node) -> None: ...

    def record_body(self, function: Callable[[], None]) -> Body:
        """Call it, and take what it issues out of the capture."""

    def remember(self, node: Launch, configuration: tuple[Any, ...], args: tuple[Any, ...]) -> None:
        """Let the native core record further launches like this one."""

    def is_interrupted(self) -> bool:
        """Whether the caller is a finalizer or a signal handler, and so not the captured function."""

    def allocate(self, device: "Device", nbytes: int, host: bool) -> View: ...

    def snapshot(self, device: "Device", array: "np.ndarray") -> View: ...

    def check(self, condition: Expr) -> None: ...

    def require_disjoint(self, pair: Disjoint) -> None: ...

    def track(self, stand_in: object) -> None:
        """Notice if the function keeps it."""

    def ask_types(self) -> None:
        """What the function does may depend on the exact types of its numeric arguments."""

    def ask_values(self) -> None:
        """What the function does may depend on the values of its numeric arguments."""

    def evaluate(self, number: Expr) -> Number:
        """Its value in this call."""

    def ask_identity(self, argument: "Buffer") -> None:
        """What the function does may depend on which object this argument is."""


class _Thread(threading.local):
    capture: Capture | None = None


current = _Thread()
profiler: Profiler | None = None  # of all threads


def capturing() -> Capture | None:
    capture = current.capture
    return None if capture is None or capture.is_interrupted() else capture


def submit(node: Work) -> None:
    capture = current.capture
    # A finalizer that holds the function's stand-ins is the function's own.
    if capture is not None and (not capture.is_interrupted() or any(map(_is_symbolic, operands(node)))):
        capture.add(node)
    else:
        node.device._eager.add(node)


def copy(dest: View, src: View) -> None:
    check_equal_sizes(dest, src)
    submit(Copy(dest.device, dest, src))


def check_equal_sizes(dest: View, src: View) -> None:
    if not (isinstance(dest.nbytes, int) and isinstance(src.nbytes, int)):
        check(bounded(src.nbytes, dest.nbytes, dest.nbytes, "the size in bytes of a copy's source"))
    elif dest.nbytes != src.nbytes:
        raise UsageError(f"a copy needs equal sizes, but has {src.nbytes:,} bytes for a buffer of {dest.nbytes:,}")


def check(condition: _Value) -> _Value:
    """Have every call evaluate a symbolic `bounded` or `require`, whether or not any work uses its value."""
    if isinstance(condition, Expr):
        assert current.capture is not None
        current.capture.check(condition)
    return condition


def require_disjoint(first: View, second: View, message: str, *, or_equal: bool = False) -> None:
    """During a capture."""
    assert current.capture is not None
    current.capture.require_disjoint(Disjoint(first, second, message, or_equal))


def refuse_in_capture(what: str, *, stand_in: bool = False) -> None:
    if stand_in or capturing():
        raise UsageError(f"{what} is not possible during a capture, which runs nothing; do it outside the function")


def refuse_kept(what: str, advice: str) -> NoReturn:
    message = f"{what} exists only in the capture that made it, and the function has kept it; {advice}"
    if capture := capturing():
        capture.refusal = message
    raise UsageError(message)


def _is_symbolic(operand: object) -> bool:
    return isinstance(operand, Expr) or (isinstance(operand, View) and not operand.is_concrete)
