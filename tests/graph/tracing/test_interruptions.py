"""What finalizers and signal handlers do during a capture happens once, and is no part of the graph."""

import dataclasses
import gc
import signal
import weakref

import pytest

import hcq
from tests.graph.kernels import add, plus, read, words


@dataclasses.dataclass
class Inputs:
    x: object
    amount: int


class Resource:
    def __init__(self, action=None):
        self.action = action

    def __del__(self):
        if self.action:
            self.action()


def by_the_last_reference(action, request):
    return [Resource(action)].clear


def by_the_collector(action, request):
    def generator():
        try:
            yield
        finally:
            action()

    cycle = [generator()]
    next(cycle[0])
    cycle.append(cycle)
    held = [cycle]
    return lambda: (held.clear(), gc.collect())


def by_a_weak_reference(action, request):
    held = [Resource()]
    request.node.watcher = weakref.ref(held[0], lambda _: action())
    return held.clear


def by_finalize(action, request):
    held = [Resource()]
    weakref.finalize(held[0], action)
    return held.clear


def by_a_signal(action, request):
    earlier = signal.signal(signal.SIGUSR1, lambda *_: action())
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, earlier))
    return lambda: signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize(
    "arrange", [by_the_last_reference, by_the_collector, by_a_weak_reference, by_finalize, by_a_signal]
)
def test_an_interruption_runs_eagerly(any_gpu, arrange, request):
    count, doomed, x, seen = words(any_gpu, 0), words(any_gpu, 0), words(any_gpu, 0), []

    def action():
        add[1, 1](count, count, 1)
        seen.extend(read(hcq.jit(plus)(count, 10)))
        doomed.free()

    interrupt = arrange(action, request)

    def step(x):
        add[1, 1](x, x, 1)
        interrupt()
        add[1, 1](x, x, 1)

    graph = hcq.capture(step, x)
    graph(x), graph(x)
    assert (len(graph), read(x), read(count), seen, "freed" in repr(doomed)) == (2, [4], [1], [11], True)


def test_a_finalizer_that_holds_a_stand_in_belongs_to_the_function(any_gpu):
    x = words(any_gpu, 0)
    graph = hcq.capture(lambda x: Resource(lambda: add[1, 1](x, x, 1)) and None, x)
    graph(x), graph(x)
    assert read(x) == [2]


@pytest.mark.parametrize("threshold", range(1, 8))
def test_a_finalizer_cannot_enter_the_middle_of_a_replay(any_gpu, threshold, request):
    step = hcq.jit(lambda state: add[1, 1](state.x, state.x, state.amount))
    mine, other, usual = words(any_gpu, 0), words(any_gpu, 0), gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*usual))
    step(Inputs(mine, 0))
    any_gpu.synchronize()
    gc.collect(0)
    inputs, garbage = Inputs(mine, 40), Resource(lambda: step(Inputs(other, 5)))
    garbage.cycle = garbage
    del garbage
    gc.set_threshold(gc.get_count()[0] + threshold - 1)
    step(inputs)
    gc.collect(1)
    assert (read(mine), read(other)) == ([40], [5])
