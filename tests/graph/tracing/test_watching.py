"""The hook that answers `is`, `id` and `type` leaves other tools, other threads and the interpreter as they were."""

import argparse
import asyncio.base_events
import bdb
import contextlib
import cProfile
import dis
import gc
import inspect
import itertools
import operator
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import hcq
from hcq.graph.tracing.watching import answerer, hook, trace_function
from hcq.graph.tracing.watching.stack import find_operands

OWN = [1]


def helper(items):
    answer = items is OWN
    return answer  # noqa: RET504


def ask():
    return hcq.jit(lambda items: helper(items))(OWN)


@contextlib.contextmanager
def tracing(function):
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("installs_itself", [False, True])
def test_a_trace_function_sees_what_it_sees_in_the_eager_call(installs_itself):
    events = []

    def trace(frame, event, _):
        if installs_itself and event == "call":  # as coverage.py does
            sys.settrace(trace)
        if frame.f_code is helper.__code__:
            events.append((event, frame.f_lineno))
        return trace

    with tracing(trace):
        helper(OWN)
        assert ask() and sys.gettrace() is trace
    assert len(events) == 8 and events[:4] == events[4:]


def test_a_debugger_stops_in_a_helper_and_leaves_when_told_to_continue():
    stops = []

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code is helper.__code__:
                stops.append(frame.f_locals.get("answer"))
            self.set_continue() if len(stops) == 2 else self.set_step()

    with tracing(None):
        assert Debugger().runcall(hcq.jit(lambda items: [helper(items), helper(items)]), OWN) == [True, True]
        assert sys.gettrace() is None
    assert stops == [None, True]


def test_a_profiler_counts_a_helper():
    with cProfile.Profile() as profile:
        assert ask()
    assert [each.callcount for each in profile.getstats() if each.code is helper.__code__] == [1]


def test_the_hook_goes_when_the_function_raises():
    before = sys.gettrace()
    with pytest.raises(ZeroDivisionError):
        hcq.capture(lambda items: 1 / (items is not OWN), OWN)
    assert sys.gettrace() is before and ask()


def test_a_question_is_answered_after_an_error_in_hcq_and_in_a_finalizer_that_captures(any_gpu):
    answers = []

    class Length:
        def __index__(self):
            Garbage()
            return -1

    class Garbage:
        def __del__(self):
            answers.append(ask())

    def step(items):
        with pytest.raises(hcq.UsageError) as kept:
            any_gpu.empty(Length())
        return helper(items), bool(kept)

    assert hcq.jit(step)(OWN) == (True, True) and answers and all(answers)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="sys.monitoring calls the hook once for each function")
def test_hcqs_own_frames_do_not_call_the_hook(any_gpu, monkeypatch):
    seen = []
    monkeypatch.setattr(trace_function, "find_questions", lambda code: seen.append(code.co_filename) or {})
    with tracing(None):
        hcq.capture(lambda n: hcq.fill(any_gpu.empty(8)[n:], n + (n is OWN)), 1)
    assert __file__ in seen and not [each for each in seen if "/hcq/api/" in each]


def test_threads_get_their_own_answers():
    barrier, answers = threading.Barrier(3), {}

    def step(items):
        barrier.wait(30)
        answer = helper(items)
        barrier.wait(30)
        return answer

    calls = {"own": (hcq.jit(step), OWN), "other": (hcq.jit(step), [1]), "eager": (step, [1])}
    threads = [
        threading.Thread(target=lambda name, run, items: answers.update({name: run(items)}), args=(name, *call))
        for name, call in calls.items()
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert answers == {"own": True, "other": False, "eager": False}


def test_other_threads_and_the_builtins_are_left_as_they_were():
    table, before = {id: 1, type: 2}, threading.gettrace()
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(sys.gettrace).result()
        assert hcq.jit(lambda items: pool.submit(helper, items).result() and table[id] + table[type])(OWN) == 3
        assert pool.submit(sys.gettrace).result() is theirs and threading.gettrace() is before
    for function, args in [(id, ()), (type, (1, 2)), (operator.is_, (1,))]:
        with pytest.raises(TypeError, match="argument"):
            hcq.jit(lambda: function(*args))()  # noqa: B023


def test_a_thread_still_gets_answers_after_a_capture_of_its_own():
    with ThreadPoolExecutor(1) as pool:
        assert hcq.jit(lambda items: pool.submit(lambda: ask() and helper(items)).result())(OWN)


def test_an_answer_leaves_reference_counts_as_they_were():
    def step(items):
        assert items is OWN  # the capture notes it
        gc.collect()  # earlier tests' graphs refer to it too
        before = sys.getrefcount(items), sys.getrefcount(OWN), sys.getrefcount(id)
        for _ in range(100):
            assert items is OWN and OWN is items and id(items) == id(OWN)
        return before == (sys.getrefcount(items), sys.getrefcount(OWN), sys.getrefcount(id))

    assert hcq.jit(step)(OWN)


def test_a_helper_is_answered_however_often_it_has_run_outside_captures():
    kind_of = type
    is_int = lambda n: kind_of(n) is int  # noqa: E731
    for _ in range(3):
        assert ask() and hcq.jit(is_int)(1)
        assert all(helper(OWN) and is_int(1) for _ in range(3000))
        if hasattr(sys, "monitoring"):
            assert not any(sys.monitoring.get_events(each) for each in (3, 4) if sys.monitoring.get_tool(each) == "hcq")


def test_an_unknown_python_captures_with_a_warning(monkeypatch, caplog):
    answerer.warn.cache_clear()
    monkeypatch.setattr(hook, "is_layout_known", lambda: False)
    assert hcq.jit(lambda n: n + 1)(1) == 2
    assert "does not know this version of Python" in caplog.text


def all_code(code):
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from all_code(each)


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, contextlib])
def test_the_places_of_operands_agree_with_the_compiler(module):
    for code in all_code(compile(inspect.getsource(module), "", "exec")):
        places = find_operands(code, list(dis.get_instructions(code))).values()
        variables = []
        with contextlib.suppress(IndexError):
            variables.extend(map(code._varname_from_oparg, itertools.count()))
        assert {each.start for each in places} == {len(variables)}
        assert code.co_stacksize - max(map(len, places)) in (0, 1), code


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="sys.monitoring calls the hook once for each function")
def test_only_code_with_a_question_calls_the_hook_however_many_functions_there_are(any_gpu, monkeypatch):
    x, seen, answers = any_gpu.empty(8), [], []
    find = trace_function.find_questions
    monkeypatch.setattr(trace_function, "find_questions", lambda code: seen.append(code) or find(code))
    quiet = [eval("lambda value: value") for _ in range(600)]  # more than the native core remembers
    asking = [eval("lambda left, right: left is right") for _ in range(600)]
    with tracing(None):
        hcq.capture(lambda y: answers.extend(ask(hand(y), x) for hand, ask in zip(quiet, asking, strict=True)), x)
    assert answers == [True] * 600
    assert not {id(each.__code__) for each in quiet} & set(map(id, seen))
