"""The hook in Python 3.11: a function for `sys.settrace`."""

import inspect
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from hcq.graph.tracing.watching.answerer import answer, answerers, warn
from hcq.graph.tracing.watching.questions import OWN_FOLDER, Questions, find_questions, frames_of_other_threads
from hcq.native import core

_API_FOLDER = os.path.join(OWN_FOLDER, "api", "")
_lock = threading.RLock()  # so that a capture that ends does not take the other threads from one that begins


class TraceFunction:
    """A thread has only one, so this one hands every event on to the one that it displaces."""

    def __init__(self) -> None:
        self._displaced: Any = None if sys.gettrace() is _enter_elsewhere else sys.gettrace()
        self._is_installed = False
        outer = getattr(self._displaced, "__self__", None)  # of a capture that a finalizer has interrupted
        is_alone = self._displaced is None and sys.getprofile() is None  # other tools must see hcq's frames too
        self._mutes: bool = outer._mutes if isinstance(outer, TraceFunction) else is_alone

    def call(self, function: Callable[[], object]) -> object:
        if not _takes_events(self._displaced):
            warn("another tool's trace function cannot be called")
            return function()
        try:
            if self._mutes:
                core.begin_muting(OWN_FOLDER, _API_FOLDER)
            self._is_installed = True
            sys.settrace(self._enter)
            with _lock:
                _trace_other_threads(True)
            if self._mutes:
                core.filter_tracing()
            return function()
        finally:
            self._is_installed = False
            if self._mutes:
                core.end_muting()
            if (present := sys.gettrace()) != self._enter:
                warn("a debugger or an error has removed hcq's trace function")
            if present is None or present == self._enter:
                sys.settrace(self._displaced)
            with _lock:
                if len(answerers) == 1:  # this capture's
                    _trace_other_threads(False)
                elif sys.gettrace() is None:
                    sys.settrace(_enter_elsewhere)

    def hand_on(self, function: Any, frame: FrameType, event: str, arg: object) -> Any:
        """It may install itself again, as coverage.py does, or leave, as a debugger does that is told to continue."""
        try:
            return function(frame, event, arg)
        finally:
            if (present := sys.gettrace()) != self._enter and self._is_installed:
                self._displaced = present
                sys.settrace(self._enter)

    def _enter(self, frame: FrameType, event: str, arg: object) -> Any:
        questions = find_questions(frame.f_code)
        theirs = None if self._displaced is None else self.hand_on(self._displaced, frame, event, arg)
        return _FrameTrace(self, frame, questions, theirs) if questions or theirs else None


class _FrameTrace:
    """Python 3.11 can stop at all instructions or at none, so this asks for them only on the lines with questions."""

    def __init__(self, owner: TraceFunction | None, frame: FrameType, questions: Questions, theirs: Any) -> None:
        self._owner = owner
        self._questions = questions
        self._lines = {each.line for each in questions.values()}
        self._theirs = theirs
        self._they_take_opcodes = frame.f_trace_opcodes
        frame.f_trace_opcodes |= frame.f_lineno in self._lines  # a generator may resume within a line

    def __call__(self, frame: FrameType, event: str, arg: object) -> None:
        if self._owner and self._theirs and (event != "opcode" or self._they_take_opcodes):
            self._theirs = self._owner.hand_on(self._theirs, frame, event, arg) or self._theirs
            frame.f_trace = self
        if event == "opcode":
            answer(frame, self._questions.get(frame.f_lasti))
        elif event == "line":
            frame.f_trace_opcodes = self._they_take_opcodes or frame.f_lineno in self._lines
        elif event == "return":  # a generator may go on after the capture
            self.leave(frame)

    def leave(self, frame: FrameType) -> None:
        frame.f_trace, frame.f_trace_opcodes = self._theirs, self._they_take_opcodes


def _enter_elsewhere(frame: FrameType, _event: str, _arg: object) -> Any:
    """The trace function of the threads that do not capture."""
    if not answerers:  # captures ended side by side, or as this thread began
        with _lock:
            sys.settrace(_enter_elsewhere if answerers else None)
    return _FrameTrace(None, frame, questions, None) if (questions := find_questions(frame.f_code)) else None


def _trace_other_threads(wanted: bool) -> None:
    """Those that have no trace function, and those yet to be started."""
    if threading.gettrace() in (None, _enter_elsewhere):
        threading.settrace(_enter_elsewhere if wanted else None)
    core.trace_other_threads(_enter_elsewhere, wanted)
    for frame in frames_of_other_threads():
        if wanted and frame.f_trace is None:
            frame.f_trace = _enter_elsewhere(frame, "call", None)
        elif not wanted and isinstance(frame.f_trace, _FrameTrace) and not frame.f_trace._owner:
            frame.f_trace.leave(frame)


def _takes_events(function: Any) -> bool:
    """For a tool in C, `sys.gettrace` gives whatever object that has left there."""
    try:
        return function is None or bool(inspect.signature(function).bind(None, None, None))
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # it is callable, but does not tell how
