"""The hook from Python 3.12 on: a tool of `sys.monitoring`."""

import atexit
import dis
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from hcq.graph.tracing.watching.answerer import answer, warn
from hcq.graph.tracing.watching.questions import find_questions, frames_of_other_threads, sees_stand_ins

_FREE_TOOLS = 3, 4  # the others are meant for debuggers, coverage, profilers and optimizers
_CALL_WITH_ONE = bytes([dis.opmap["CALL"], 1])
_EVENTS_BEFORE_REST = 1000
_MOST_RESTS = 1 << 20  # Python 3.13 allows 2**24 changes of the events that are monitored


class Monitor:
    """It serves all threads, and what cannot be a question calls it only once.

    To switch it on or off makes Python rewrite all code that runs next, so it rests only once no capture has followed.
    """

    def __init__(self) -> None:
        self._monitoring: Any = getattr(sys, "monitoring", None)
        self._lock = threading.RLock()  # a finalizer may capture
        self._tool: int | None = None
        self._captures = self._idle_events = self._rests = 0
        self._watched: dict[int, weakref.ref[CodeType]] = {}

    def call(self, function: Callable[[], object]) -> object:
        with self._lock:
            self._captures, self._idle_events = self._captures + 1, 0
        try:
            self._wake()
            return function()
        finally:
            with self._lock:
                self._captures -= 1

    def _wake(self) -> None:
        monitoring, events = self._monitoring, self._monitoring.events
        with self._lock:
            if self._tool is None:
                self._tool = next((each for each in _FREE_TOOLS if monitoring.get_tool(each) is None), None)
                if self._tool is None:
                    warn("other tools have taken the ids of sys.monitoring")
                    return
                monitoring.use_tool_id(self._tool, "hcq")
                monitoring.register_callback(self._tool, events.PY_START, self._enter)
                monitoring.register_callback(self._tool, events.PY_RESUME, self._enter)
                monitoring.register_callback(self._tool, events.INSTRUCTION, self._step)
                monitoring.register_callback(self._tool, events.CALL, self._call)
                atexit.register(self._rest)  # code still runs when this module's names are gone
            monitoring.set_events(self._tool, events.PY_START | events.PY_RESUME)
        for frame in frames_of_other_threads():
            self._enter(frame.f_code, 0)

    def _enter(self, code: CodeType, _offset: int) -> object:
        if sees_stand_ins(code):
            return self._monitoring.DISABLE
        if not self._captures:
            self._count_idle()
            return None
        if id(code) not in self._watched:
            events = self._monitoring.events
            wanted = events.CALL | events.INSTRUCTION if find_questions(code) else events.CALL
            self._monitoring.set_local_events(self._tool, code, wanted)
            self._watched[id(code)] = weakref.ref(code, functools.partial(self._watched.pop, id(code)))
        return self._monitoring.DISABLE

    def _call(self, code: CodeType, offset: int, _callee: object, _first: object) -> object:
        """A call that is monitored is not specialized. One of `type` would be, into a form that nothing intercepts."""
        if not code.co_code.startswith(_CALL_WITH_ONE, offset):
            return self._monitoring.DISABLE
        self._count_idle()
        return None

    def _step(self, code: CodeType, offset: int) -> object:
        if (question := find_questions(code).get(offset)) is None:
            return self._monitoring.DISABLE
        answer(sys._getframe(1), question)
        self._count_idle()
        return None

    def _count_idle(self) -> None:
        self._idle_events += not self._captures
        if self._idle_events >= _EVENTS_BEFORE_REST and self._rests < _MOST_RESTS:
            with self._lock:
                if not self._captures:
                    self._rest()

    def _rest(self) -> None:
        self._idle_events, self._rests = 0, self._rests + 1
        self._monitoring.set_events(self._tool, 0)
        while self._watched:
            if code := self._watched.popitem()[1]():
                self._monitoring.set_local_events(self._tool, code, 0)
