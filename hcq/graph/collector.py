"""Pausing the garbage collector, for work that makes many objects and drops them all.

Collections would only age those objects, and so bring on full ones. The pause sets the threshold to zero, since
the allocators rely on `gc.disable`, which its end must not undo.
"""

import functools
import gc
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_thresholds: dict[int, int] = {}  # by thread: what its pause will restore


def uncollected(function: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(function)
    def paused(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        thread, threshold = threading.get_ident(), gc.get_threshold()[0]
        if not threshold:
            return function(*args, **kwargs)
        try:
            _thresholds[thread] = threshold
            gc.set_threshold(0)
            return function(*args, **kwargs)
        finally:
            gc.set_threshold(threshold)
            _thresholds.pop(thread, None)

    return paused


def _end_pauses() -> None:
    """The threads that would have ended them do not survive a fork."""
    while _thresholds:
        gc.set_threshold(_thresholds.popitem()[1])


os.register_at_fork(after_in_child=_end_pauses)
