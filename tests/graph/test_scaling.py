"""Capture is linear in the nodes. Time is counted in lines of Python that run."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest

import hcq
from tests.graph.kernels import add, through_integer


def chain(gpu, y, n, nodes):
    x = y[:1]
    for _ in range(nodes):
        x, earlier = gpu.empty(1, np.uint32), x
        add[1, 1](x, earlier, 1)


def small_writes_then_whole_reads(gpu, y, n, nodes):
    for index in reversed(range(nodes // 2)):
        hcq.fill(y[index], 1)
    for _ in range(nodes // 2):
        add[1, 1](gpu.empty(1, np.uint32), y, 1)


def small_writes_among_whole_reads(gpu, y, n, nodes):
    for index in range(nodes // 2):
        hcq.fill(y[index * 7919 % nodes], 1)
        add[1, 1](gpu.empty(1, np.uint32), y, 1)


def all_alive_at_once(gpu, y, n, nodes):
    temporaries = [gpu.zeros(1 + index % 500, np.uint32) for index in range(nodes // 2)]
    for temporary in temporaries[::2] + temporaries[1::2]:
        hcq.copy(y[:1], temporary[:1])


def symbolic_everywhere(gpu, y, n, nodes):
    for _ in range(nodes):
        n = n * 3 % 7
        add[n, 1](y[n:], y[:n].view(np.int32), n)


def reshaped_at_a_running_offset(gpu, y, n, nodes):
    start = 0
    for _ in range(nodes):
        add[1, 1](y[start:].reshape(-1, 1), y[start:].view(np.uint8), 1)
        start = start + n


PATTERNS = [
    chain,
    small_writes_then_whole_reads,
    small_writes_among_whole_reads,
    all_alive_at_once,
    symbolic_everywhere,
    reshaped_at_a_running_offset,
]


def cost(gpu, pattern, nodes):
    """The lines of Python that a capture runs, and the most memory that it holds."""
    y, lines = gpu.empty(nodes, np.uint32), 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    def capture():
        assert len(hcq.capture(lambda y, n: pattern(gpu, y, n, nodes), y, 1)) == nodes

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        capture()
    finally:
        sys.settrace(earlier)
    gc.collect()  # empties Python's free lists, whose tuples would not be counted
    tracemalloc.start()
    try:
        capture()
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_linear(gpu, pattern, nodes):
    cost(gpu, pattern, 2)
    small, large = cost(gpu, pattern, nodes // 10), cost(gpu, pattern, nodes)
    assert large[0] < 12 * small[0] and large[1] < 15 * small[1]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.slow
def test_ten_times_the_nodes_cost_ten_times_as_much(any_gpu, pattern):
    assert_linear(any_gpu, pattern, {symbolic_everywhere: 100, reshaped_at_a_running_offset: 400}.get(pattern, 600))


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [10_000, pytest.param(100_000, marks=pytest.mark.exhaustive)])
def test_so_do_very_many(any_gpu, nodes):
    assert_linear(any_gpu, small_writes_then_whole_reads, nodes)


@pytest.mark.slow
def test_a_graph_longer_than_its_rings_runs(gpu):
    def step(y):
        for _ in range(25_000):
            add[1, 1](y[1:], y[:1], 1)
            hcq.copy(y[:1], y[1:])

    y = gpu.zeros(2, np.uint32)
    hcq.capture(step, y)(y)
    assert y.numpy().tolist() == [25_000] * 2


def test_a_profiler_may_keep_the_frames_of_a_capture(gpu):
    y, kept, earlier = gpu.zeros(2, np.uint32), [], sys.getprofile()

    def step():
        for _ in range(5):
            add[1, 1](y, y, 1)

    add.load(gpu)
    sys.setprofile(lambda frame, *_: kept.append(dict(frame.f_locals)))
    try:
        graph = hcq.capture(step)
    finally:
        sys.setprofile(earlier)
    graph()
    assert y.numpy()[0] == 5


def grids_in_any_order(gpu, y, n, nodes):
    for blocks in np.random.default_rng(0).integers(1, 21, nodes).tolist():
        add[blocks, 1](y, y, 1)


def a_wide_number_that_changes_once(gpu, y, n, nodes):
    launch = through_integer.on(gpu)[1, 1]
    for index in range(nodes):
        launch(1 if index < 2 else 2, 0)


@pytest.mark.parametrize("pattern", [grids_in_any_order, a_wide_number_that_changes_once])
def test_a_launch_that_comes_again_runs_none_of_hcqs_python_on_amd(pattern):
    with hcq.open("mock:gfx1100") as (gpu,):
        cost(gpu, pattern, 100)
        assert cost(gpu, pattern, 700)[0] - cost(gpu, pattern, 100)[0] < 6 * 600


def test_a_launch_on_a_new_temporary_is_recorded_without_python(any_gpu, monkeypatch):
    launch, checked = hcq.Kernel._launch, []
    monkeypatch.setattr(hcq.Kernel, "_launch", lambda *args: checked.append(launch(*args)))
    assert len(hcq.capture(lambda y: chain(any_gpu, y, 1, 50), any_gpu.zeros(1, np.uint32))) == 50
    assert len(checked) == 1


@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
def test_what_a_replay_patches_lies_together_on_amd(arch):
    def step(out, x):
        add[1, 1](state, x, 1)
        for _ in range(200):
            add[1, 1](state, state, 1)
        add[1, 1](out, state, 1)

    with hcq.open(f"mock:{arch}") as (gpu,):
        state, first, second = (gpu.zeros(1, np.uint32) for _ in range(3))
        graph, images = hcq.capture(step, first, second), []
        for arguments in ((first, second), (second, first)):
            graph(*arguments)
            images.append(np.array(graph._executable.snapshot()))
        assert (first.numpy()[0], second.numpy()[0]) == (202, 404)
    assert 0 < np.ptp(np.flatnonzero(images[0] != images[1])) < 1024
