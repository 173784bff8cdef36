"""What a replay returns is the caller's alone, although the native core reuses the memory of dropped results."""

import collections
import dataclasses
import random
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import hcq
from hcq.mock import Machine
from hcq.runtime.allocator import CACHED_BYTES, LEAST_BIN_BLOCKS, MAX_BIN_BYTES
from tests.graph.kernels import add, plus, read, words

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Box:
    item: object


def described(tree):
    if isinstance(tree, hcq.Buffer):
        return repr(tree), tree.nbytes, tree.address % 256, tree.numpy().tobytes()
    if isinstance(tree, dict | Box):
        return type(tree), [(key, described(item)) for key, item in getattr(tree, "__dict__", tree).items()]
    return (type(tree), list(map(described, tree))) if isinstance(tree, list | tuple) else tree


RESULTS = {
    "a buffer": lambda xs, y: y,
    "views": lambda xs, y: (y[1:], y.view(np.uint8)[2:6], y.reshape(2, 2)[1], y[0], y[2:2]),
    "two outputs": lambda xs, y: [plus(y, 5), y],
    "arguments and constants": lambda xs, y: (xs[1], [xs, "text"], None, 3, ()),
    "records": lambda xs, y: {"pair": Pair(y, xs[0]), 2: Box([y[:1]])},
}


@pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)
def test_a_replay_returns_what_the_function_would_without_python(any_gpu, through_python, result):
    def step(xs):
        return result(xs, plus(xs[0], 1))

    calls = [[words(any_gpu, 1, 2, 3, first), words(any_gpu, first)] for first in range(6)]
    graph = hcq.capture(step, calls[0])
    graph(calls[0])
    any_gpu.synchronize()
    through_python.clear()
    for xs in calls:
        assert described(graph(xs)) == described(step(xs))
    assert not through_python


def test_a_result_may_repeat_a_buffer_or_be_a_view_of_an_argument(any_gpu):
    def twice(x):
        y = plus(x, 1)
        return y, y

    x = words(any_gpu, 1, 2)
    same, view = hcq.jit(twice), hcq.jit(lambda x: x[1:])
    for _ in range(3):
        first, second = same(x)
        assert first is second and read(first) == [2, 3] and read(view(x)) == [2]


def test_a_loop_on_its_own_result_goes_between_two_places(gpu, through_python):
    step, x = hcq.jit(lambda x: plus(x, 1)), words(gpu, 0)
    step(x)
    gpu.compute_queue().wait(gate := gpu.signal(), 1).submit()
    for _ in range(9):  # held, so that they make as many images as the calls below can need
        step(x)
    gate.value = 1
    gpu.synchronize()
    through_python.clear()
    addresses = set()
    for _ in range(9):
        x = step(x)
        addresses.add(x.address)
    assert read(x) == [9] and len(addresses) == 2 and not through_python


@pytest.mark.parametrize("holder", ["view", "queue", "graph"])
def test_a_result_is_not_reused_while_anything_holds_it(any_gpu, holder):
    step, out = hcq.jit(plus), any_gpu.zeros(1, np.uint32)
    result = step(words(any_gpu, 1), 1)
    if holder == "view":
        held = result[:1]
    elif holder == "queue":
        held = any_gpu.copy_queue().copy(out, result).submit
    else:
        held = hcq.capture(lambda: hcq.copy(out, result))
    result = None
    for _ in range(3):
        step(words(any_gpu, 50), 1)
    hcq.copy(out, held) if holder == "view" else held()
    assert read(out) == [2]


def test_reuse_waits_for_work_that_still_reads_a_dropped_result(gpus):
    reader = gpus[1] if gpus[1].can_reach(gpus[0]) else gpus[0]
    step, gate, seen, x = hcq.jit(plus), reader.signal(), reader.zeros(1, np.uint32), words(gpus[0], 1)
    result = step(x, 1)
    address = result.address
    gpus.synchronize()
    reader.copy_queue().wait(gate, 1).copy(seen, result).submit()
    del result
    result = step(x, 7)
    gate.value = 1
    assert (result.address, read(result), read(seen)) == (address, [8], [2])


def test_an_output_that_no_node_uses_is_not_reused_under_a_queued_reader(gpus):
    near, far = gpus[0], gpus[1]
    step, x = hcq.jit(lambda x: (plus(x, 1), far.empty(1, np.uint32))), words(near, 1)
    gate, seen, nine = far.signal(), far.zeros(1, np.uint32), words(far, 9)
    add.load(far)
    unused = step(x)[1]
    hcq.fill(unused, 7)
    gpus.synchronize()
    far.copy_queue().wait(gate, 1).copy(seen, unused).submit()
    del unused
    far.compute_queue().exec(add, (step(x)[1], nine, 0), 1, 1).signal(gate, 1).submit()
    assert read(seen) == [7]


def test_a_named_tuple_with_an_indexing_of_its_own_gives_its_fields(any_gpu):
    class Batch(NamedTuple):
        x: hcq.Buffer
        y: hcq.Buffer

        def __getitem__(self, rows):
            return Batch(self.x[rows], self.y[rows])

    batch = Batch(words(any_gpu, 1, 2), words(any_gpu, 3, 4))
    field, view = hcq.jit(lambda batch: batch.y), hcq.jit(lambda batch: batch[1:].y)
    for _ in range(3):
        assert field(batch) is batch.y and read(view(batch)) == [4]


def test_a_dropped_host_result_does_not_hold_up_the_next(gpus):
    @hcq.jit
    def step(x, a):
        add[1, 1](out := x.device.empty(1, np.uint32, host=True), x, a)
        return out

    gate, seen, x = gpus[0].signal(), gpus[1].zeros(1, np.uint32), words(gpus[0], 1)
    result = step(x, 1)
    gpus.synchronize()
    gpus[1].copy_queue().wait(gate, 1).copy(seen, result).submit()
    del result
    assert read(step(x, 7)) == [8]
    gate.value = 1
    assert read(seen) == [2]


def test_a_dropped_result_dies_and_a_freed_one_stays_freed(any_gpu):
    step, x = hcq.jit(plus), words(any_gpu, 1)
    for _ in range(3):
        dropped = weakref.ref(step(x, 1))
        assert dropped() is None
    step(x, 1).free()
    assert read(step(x, 2)) == [3]


@pytest.mark.parametrize("seed", range(3))
def test_results_kept_and_dropped_at_random_keep_their_values(gpu, seed):
    pick, x, kept = random.Random(seed), words(gpu, 0), {}
    step = hcq.jit(lambda x, a: (plus(x, a), plus(x, a + 1)))
    for value in range(0, 80, 2):
        kept |= dict(zip((value, value + 1), step(x, value), strict=True))
        for dropped in pick.sample(sorted(kept), pick.randint(0, len(kept))):
            hcq.fill(kept.pop(dropped), 999)
        if pick.random() < 0.3:
            assert {key: read(buffer) for key, buffer in kept.items()} == {key: [key] for key in kept}


@pytest.mark.mock
def test_dropped_results_make_way_when_memory_runs_out():
    with hcq.open(Machine("gfx1100", vram=128 << 20)) as (gpu,):
        step = hcq.jit(lambda: gpu.zeros(16 << 20))
        results = [step() for _ in range(LEAST_BIN_BLOCKS)]
        del results
        assert gpu.empty(100 << 20).nbytes == 100 << 20
        assert not step().numpy().any()


def test_the_dropped_results_of_many_graphs_share_one_budget():
    with hcq.open("mock:gfx1100") as (gpu,):

        @hcq.jit(static="megabytes")
        def step(megabytes):
            hcq.fill((out := gpu.empty(megabytes << 20))[:1], 0)
            return out

        for megabytes in range(16, 48, 2):
            results = [step(megabytes) for _ in range(LEAST_BIN_BLOCKS)]
        del results
        gpu.synchronize()
        assert CACHED_BYTES < gpu.memory_info().held <= 2 * CACHED_BYTES


def test_graphs_that_take_turns_share_the_memory_of_their_results():
    def step():
        hcq.fill((out := gpu.empty(MAX_BIN_BYTES))[:1], 0)
        return out

    with hcq.open("mock:gfx1100") as (gpu,):
        graphs = [hcq.capture(step) for _ in range(8)]
        assert len({graph().address for graph in graphs * 2}) == 1


def test_a_caller_that_keeps_every_result_seldom_needs_python(any_gpu, through_python):
    step, x, kept = hcq.jit(plus), words(any_gpu, 0), []
    for value in range(300):
        kept.append(step(x, value))
        any_gpu.synchronize()
    assert [read(result) for result in kept] == [[value] for value in range(300)]
    assert len(through_python) < 20


def test_numbers_and_slices_are_returned_without_python(any_gpu, through_python):
    closure = words(any_gpu, 5, 6, 7)

    def step(x, n):
        tail = plus(x, 1)[n:]
        return n << 100, -n << 70, n / 4, x[n], x.reshape(2, 2)[:n], closure[n:], tail, [tail]

    x, replay = words(any_gpu, 1, 2, 3, 4), hcq.jit(step)
    replay(x, 0)
    any_gpu.synchronize()
    through_python.clear()
    for n in (1, 2, 0):
        result = replay(x, n)
        assert described(result) == described(step(x, n)) and result[-2] is result[-1][0]
    assert not through_python
