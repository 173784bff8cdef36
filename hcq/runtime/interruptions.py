"""Recognising code that Python runs in the middle of other code: signal handlers and finalizers."""

import inspect
import signal
import weakref
from types import FrameType


def is_signal_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts."""
    arguments = _arguments(frame)
    if len(arguments) < frame.f_code.co_argcount:  # it has deleted some
        return any(getattr(signal.getsignal(each), "__code__", None) is frame.f_code for each in signal.valid_signals())
    return any(argument is frame.f_back for argument in arguments)


def is_finalizer(frame: FrameType) -> bool:
    """A `__del__`, or the callback of a weak reference, which is given that reference once it is dead."""
    if frame.f_code.co_name == "__del__":
        return True
    last = _arguments(frame)[-1:]
    return any(issubclass(type(each), weakref.ref) and each() is None for each in last)  # type: ignore[operator]


def _arguments(frame: FrameType) -> list[object]:
    code, variables = frame.f_code, frame.f_locals
    arguments = [variables[name] for name in code.co_varnames[: code.co_argcount] if name in variables]
    if code.co_flags & inspect.CO_VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    return arguments
