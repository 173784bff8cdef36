import functools
import gc
import threading

import numpy as np
import pytest

import hcq

accumulate = hcq.Kernel("__global__ void accumulate(int *total, int *x) { *x = *total += *x; }", "accumulate")


class Optimizer:
    def __init__(self):
        self.state = {}

    def update(self, x):
        if not self.state:
            self.state["totals"] = [x.device.zeros(1, np.int32)]
        accumulate[1, 1](self.state["totals"][0], x)

    step = hcq.jit(update)


def test_state_made_on_first_use_is_refused_not_reset(gpu):
    in_closure = Optimizer()
    for step in (Optimizer().step, Optimizer().step, hcq.jit(lambda x: in_closure.update(x))):
        step(x := gpu.array(np.int32([3])))
        with pytest.raises(hcq.UsageError, match="before the first call"):
            step(x)
        assert x.numpy().tolist() == [3]


def behind_a_cache(make):
    return functools.cache(make)


def in_a_thread_local(make):
    local = threading.local()
    return lambda: vars(local).setdefault("state", make())


def as_a_view_in_a_generator(make):
    def forever():
        view = make().reshape(1, 1)[0]
        while True:
            yield view

    return forever().__next__


def on_a_class(make):
    class Holder:
        state = None

    def get():
        Holder.state = Holder.state or make()
        return Holder.state

    return get


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("keep", [behind_a_cache, in_a_thread_local, as_a_view_in_a_generator, on_a_class])
def test_state_is_noticed_wherever_it_is_kept(gpu, keep, returned):
    state = keep(lambda: gpu.zeros(1, np.int32))

    @hcq.jit
    def step(x):
        accumulate[1, 1](state(), x)
        return state() if returned else None

    step(x := gpu.array(np.int32([3])))
    with pytest.raises(hcq.UsageError, match="before the first call"):
        step(x)


def test_temporaries_that_nobody_keeps_cost_no_second_capture_and_no_collection(gpu, monkeypatch):
    captures = []
    inner = hcq.capture(lambda x: accumulate[1, 1](gpu.zeros(1, np.int32), x), gpu.empty(1, np.int32))

    @hcq.jit
    def step(x, n):
        captures.append(None)
        first, second = gpu.zeros(4, np.int32), gpu.array(np.int32([1, 2, 3, 4]))
        hcq.copy(first[:n], second[:n])
        hcq.copy(second[n : n + 1], second[:1])
        hcq.allreduce([first])
        inner(second[:1])
        accumulate[1, 1](first, x)
        return first, {"again": [first, second[1:]]}

    monkeypatch.setattr(gc, "collect", lambda: pytest.fail("the trace holds a stand-in"))
    x = gpu.zeros(1, np.int32)
    for _ in range(3):
        step(x, 2)
    assert (x.numpy().tolist(), len(captures)) == ([3], 1)


def test_a_temporary_in_a_dead_cycle_is_no_state(gpu):
    captures = []

    @hcq.jit
    def step(x):
        captures.append(None)
        cycle = [gpu.array(np.int32([1]))]
        cycle.append(cycle)
        accumulate[1, 1](cycle[0], x)

    x = gpu.zeros(1, np.int32)
    step(x), step(x)
    assert (x.numpy().tolist(), len(captures)) == ([2], 1)


def test_a_function_that_only_notes_a_temporary_goes_on_working(gpu):
    noted = []

    @hcq.jit
    def step(x):
        noted.append(x.device.array(np.int32([1])))
        accumulate[1, 1](noted[-1], x)

    x = gpu.zeros(1, np.int32)
    for _ in range(5):
        step(x)
    assert (x.numpy().tolist(), len(noted)) == ([5], 5)
