"""Conditions and loops that the GPUs decide."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hcq.api import work
from hcq.api.buffer import Buffer, check_buffer
from hcq.api.nodes import Body, Cond, WhileLoop
from hcq.api.symbol import Symbol, is_a, type_name
from hcq.api.view import View
from hcq.errors import UsageError
from hcq.graph.graph import Graph
from hcq.graph.tracing.containers import leaves
from hcq.graph.tracing.signature import Signature
from hcq.graph.tracing.tracer import Tracer

MOST_ROUNDS = 2**32 - 1
_FLAG_TYPES = np.dtype(np.int32), np.dtype(np.uint32)
_NO_PARAMETERS = Signature(())


def cond(flag: Buffer, then: Callable[[], object], otherwise: Callable[[], object] | None = None) -> None:
    """Run `then()` if `flag` is not zero when the GPU gets there, else `otherwise()`, as ordered work.

    `flag` is a buffer of one int32 or uint32. The Python of both bodies runs once, now, as in a capture.
    """
    view = check_flag(flag)
    _check_body(then, "then")
    if otherwise is not None:
        _check_body(otherwise, "otherwise")
    if capture := work.capturing():
        first = _record(capture, then)
        capture.add(Cond(view, first, Body() if otherwise is None else _record(capture, otherwise)))
    else:
        _run_alone("a cond", lambda: cond(flag, then, otherwise))


def while_loop(flag: Buffer, body: Callable[[], object], *, at_most: int | None = None) -> None:
    """Run `body()` while `flag` is not zero, tested before each round, and `at_most` times at most, as ordered work.

    `flag` is a buffer of one int32 or uint32. The body's Python runs once, now, as in a capture.
    """
    view, bound = check_flag(flag), check_bound(at_most)
    _check_body(body, "the body")
    if capture := work.capturing():
        capture.add(WhileLoop(view, _record(capture, body), bound))
    else:
        _run_alone("a while_loop", lambda: while_loop(flag, body, at_most=bound))


def check_flag(flag: object) -> View:
    view = check_buffer(flag, "a flag")
    if view.dtype not in _FLAG_TYPES or type(view.size) is not int or view.size != 1:
        raise UsageError(f"a flag is a buffer of one int32 or uint32, not {flag!r}")
    return view


def check_bound(at_most: Any) -> int:
    if at_most is None:
        raise UsageError("while_loop needs a bound, so that it always ends: give at_most=")
    if is_a(at_most, Symbol):
        raise UsageError("at_most cannot be symbolic; make that argument static, or have a kernel clear the flag")
    if isinstance(at_most, bool) or not isinstance(at_most, int | np.integer):
        raise UsageError(f"at_most takes an integer, not {type_name(at_most)}")
    if not 0 <= at_most <= MOST_ROUNDS:
        raise UsageError(f"at_most is {at_most}, but must be from 0 to {MOST_ROUNDS:,}")
    return operator.index(at_most)


def _check_body(body: object, what: str) -> None:
    if not callable(body):
        raise UsageError(f"{what} must be a function without arguments, not {type_name(body)}")
    if inspect.isfunction(body) or inspect.ismethod(body):
        try:
            inspect.signature(body, follow_wrapped=False).bind()
        except TypeError as error:
            raise UsageError(f"{what} must be a function without arguments: {error}") from None


def _record(capture: work.Capture, function: Callable[[], object]) -> Body:
    def run() -> None:
        for _, leaf in leaves(function()):
            if leaf is not None:
                raise UsageError(
                    f"a body returns nothing, but this one returns {type_name(leaf)}; have it write to a buffer that "
                    "was made before it"
                )

    return capture.record_body(run)


def _run_alone(name: str, function: Callable[[], None]) -> None:
    """Outside a capture the node is a graph of its own, which is called once."""
    Graph(Tracer(name).run(function, _NO_PARAMETERS.flatten((), None)), _NO_PARAMETERS)()
