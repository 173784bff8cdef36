"""Installing the hooks that this version of Python has."""

import sys
from collections.abc import Callable, Iterable

from hcq.graph.tracing.watching.answerer import Answerer, answer_call, answerers, current, warn
from hcq.graph.tracing.watching.hashing import asking_answerer
from hcq.graph.tracing.watching.monitor import Monitor
from hcq.graph.tracing.watching.questions import OWN_FOLDER
from hcq.graph.tracing.watching.stack import is_layout_known
from hcq.graph.tracing.watching.trace_function import TraceFunction
from hcq.native import core

_monitor = Monitor()


def call_watched(function: Callable[[], object], answerer: Answerer, records: Iterable[type]) -> object:
    """The answerer gets its questions. `records` are the classes of the arguments that are copied.

    It is no context manager, since the hooks would watch the code of `contextlib` too.
    """
    interrupted = current.answerer
    with asking_answerer(records):
        try:
            current.answerer = answerer
            if not is_layout_known():
                warn("hcq does not know this version of Python")
                return function()
            answerers.add(answerer)
            core.intercept(answer_call, OWN_FOLDER, answerers)
            return (_monitor if hasattr(sys, "monitoring") else TraceFunction()).call(function)
        finally:
            current.answerer = interrupted
            if answerer in answerers:
                answerers.remove(answerer)
                core.intercept(answer_call, OWN_FOLDER, answerers)
