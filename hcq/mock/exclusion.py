"""Makes a call into the mock atomic, as a call into a kernel is."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, at ten times the cost
import gc
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

INTERRUPTIONS = (_signal.SIGINT, _signal.SIGALRM, _signal.SIGTERM)


class Exclusion:
    """A re-entrant lock that also holds back finalizers and Python's signal handlers until it is released.

    An exception from a handler would otherwise end an engine in the middle of a packet.
    """

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        self._turnstile = threading.RLock()  # a waiter holds it, so that a busy thread cannot take the lock back
        self._main_thread = threading.main_thread().ident

    def held(self) -> bool:
        """Whether this thread is inside a call already."""
        return bool(self._lock._is_owned())

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.held():
            return function(*arguments)
        handlers = {}
        caught: list[tuple[int, FrameType | None]] = []
        try:
            if threading.get_ident() == self._main_thread:
                for number in INTERRUPTIONS:
                    if callable(handler := _signal.getsignal(number)):
                        handlers[number] = handler
                        _signal.signal(number, lambda *delivery: caught.append(delivery))
            return self._locked(function, arguments)
        finally:
            _restore(handlers)
            for number, frame in caught:
                handlers[number](number, frame)

    def _locked(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        with self._turnstile:
            self._lock.acquire()
        if collecting := gc.isenabled():
            gc.disable()
        try:
            return function(*arguments)
        finally:
            if collecting:
                gc.enable()
            self._lock.release()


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
