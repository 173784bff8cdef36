"""Makes a call into the mock atomic, as a call into a kernel is."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, at ten times the cost
import gc
import threading
from types import FrameType
from typing import Any

INTERRUPTIONS = (_signal.SIGINT, _signal.SIGALRM, _signal.SIGTERM)


class Exclusion:
    """A re-entrant lock that also holds back finalizers and Python's signal handlers until it is released.

    An exception from a handler would otherwise end an engine in the middle of a packet.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._main_thread = threading.main_thread().ident

    def __call__(self, function: Any, *arguments: Any) -> Any:
        handlers = {}
        caught: list[tuple[int, FrameType | None]] = []
        collecting = gc.isenabled()
        try:
            if threading.get_ident() == self._main_thread:
                for number in INTERRUPTIONS:
                    if callable(handler := _signal.getsignal(number)):
                        handlers[number] = handler
                        _signal.signal(number, lambda *delivery: caught.append(delivery))
            with self._lock:
                if collecting:
                    gc.disable()
                return function(*arguments)
        finally:
            if collecting:
                gc.enable()
            _restore(handlers)
            for number, frame in caught:
                handlers[number](number, frame)


def _restore(handlers: dict[int, Any]) -> None:
    """Restore all, even if one that is already back raises."""
    remaining = list(handlers.items())
    try:
        while remaining:
            _signal.signal(*remaining[-1])
            remaining.pop()
    finally:
        if remaining:
            _restore(dict(remaining))
