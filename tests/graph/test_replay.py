"""A replay gives the result of calling the function, without waiting for the GPU."""

import gc
import itertools
import tracemalloc

import numpy as np
import pytest

import hcq
import hcq.mock
from hcq.graph.graph import MAX_SCHEDULES
from tests.graph.kernels import add, geometry, mix, narrow, plus, read, serial, words

MIB = 1 << 20


def test_numbers_reach_arguments_grids_blocks_fills_and_slices(gpu):
    def step(y, x, shape, n, start):
        hcq.fill(y, n * 100)
        hcq.copy(y[start : start + n], x[-n:])
        mix[(n + 1) // 2, 2](y[:n], x, n % 3, n)
        geometry[n + start, 2 * n](shape)

    x = words(gpu, *range(1, 9))
    graph = hcq.capture(step, words(gpu, *[0] * 8), x, gpu.zeros(2, np.int32), 1, 0)
    for n, start in [(1, 0), (5, 2), (8, 0), (2, 5)]:
        outcomes = []
        for run in (step, graph):
            y, shape = gpu.empty(8, np.uint32), gpu.zeros(2, np.int32)
            run(y, x, shape, n, start)
            outcomes.append((read(y), read(shape)))
        assert outcomes[0] == outcomes[1] and outcomes[1][1] == [n + start, 2 * n]


def test_a_length_of_zero_does_nothing(gpu):
    def step(y, x, n):
        add[n, 1](y, y, 1)
        hcq.copy(y[:n], x[:n])
        hcq.fill(y[2 : 2 + n], 9)
        add[0, 1](y, y, 1)
        hcq.copy(y[:0], x[:0])
        add[1, 4](y, y, 10)

    y, x = words(gpu, 1, 2, 3, 4), words(gpu, 5, 6)
    graph = hcq.capture(step, y, x, 1)
    graph(y, x, 0)
    assert read(y) == [11, 12, 13, 14]
    graph(y, x, 1)
    assert read(y) == [15, 22, 19, 24]


REFUSALS = {
    "slice": (lambda y, n: hcq.fill(y[:n], 0), 5, "end of a slice is 5"),
    "reversed slice": (lambda y, n: hcq.fill(y[n:2], 0), 3, "length of a slice is -1"),
    "window": (lambda y, n: hcq.fill(y[n : n + 2], 0), 3, "end of a slice is 5"),
    "index": (lambda y, n: hcq.fill(y[n], 0), 4, "index is 4"),
    "copy": (lambda y, n: hcq.copy(y[:n], y[3:]), 2, "copy's source is 4, but must be 8"),
    "fill value": (lambda y, n: hcq.fill(y, n), -1, "is -1, but must be from 0"),
    "argument": (lambda y, n: narrow[1, 1](y, n), 128, "argument 1 of narrow is 128"),
    "fraction": (lambda y, n: narrow[1, 1](y, (n + 1) / 2), 2, "whole number"),
    "division": (lambda y, n: narrow[1, 1](y, 1 // n), 0, "divides by zero"),
    "grid": (lambda y, n: geometry[n, 1](y), -1, "grid.x of geometry is -1"),
    "block": (lambda y, n: geometry[1, (n, 2)](y), 1000, "threads in a block of geometry is 2,000"),
    "shared": (lambda y, n: geometry[1, 1, n](y), MIB, "shared memory"),
    "alignment": (lambda y, n: hcq.fill(y.view(np.uint8)[n - 1 : n + 3].view(np.uint32), 0), 2, "multiple"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_number_is_refused_before_anything_runs(any_gpu, name):
    work, bad, message = REFUSALS[name]

    def step(calls, y, n):
        add[1, 1](calls, calls, 1)
        work(y, n)

    calls, y = words(any_gpu, 0), words(any_gpu, 1, 2, 3, 4)
    graph = hcq.capture(step, calls, y, 1)
    with pytest.raises(hcq.UsageError, match=message):
        graph(calls, y, bad)
    assert (read(calls), read(y)) == ([0], [1, 2, 3, 4])
    graph(calls, y, 1)
    assert read(calls) == [1]


def test_an_input_is_rebound_however_it_is_used(gpus):
    def step(out, copied, viewed, remote):
        hcq.copy(out[:1], copied)
        add[1, 1](out[1:], viewed.reshape(2, 1)[1], 0)
        hcq.copy(out[2:], plus(remote, 0))

    def inputs(k):
        return words(gpus[0], 0, 0, 0), words(gpus[0], k), words(gpus[0], 0, 2 * k), words(gpus[1], 3 * k)

    graph, calls = hcq.capture(step, *inputs(0)), [inputs(k) for k in (1, 2, 3)]
    for call in calls:
        graph(*call)
    assert [read(call[0]) for call in calls] == [[1, 2, 3], [2, 4, 6], [3, 6, 9]]


def test_eager_work_on_any_gpu_is_ordered_around_a_replay(gpus):
    here, there, host = words(gpus[0], 0, 0, 0, 0), words(gpus[1], 0, 0), words(gpus[1], 0, 0, host=True)

    def step(whole):
        hcq.copy(whole[:2], there)
        add[1, 2](whole[2:], whole[:2], 1)
        hcq.copy(host, whole[1:3])

    graph = hcq.capture(step, here)
    for k in range(1, 4):
        add[1, 2](there, there, 10)
        graph(here)
        hcq.fill(there[:1], k)
        add.on(gpus[1])[1, 1](there[1:], host[1:], 0)
    assert (read(here), read(there), read(host)) == ([12, 22, 13, 23], [3, 13], [22, 13])


def test_results_that_are_kept_keep_their_values(gpus):
    def step(x, a):
        host = x.device.empty(1, np.uint32, host=True)
        hcq.copy(host, plus(x, a))
        there = gpus[1].empty(1, np.uint32)
        hcq.copy(there, host)
        return host, there

    x = words(gpus[0], 10)
    graph = hcq.capture(step, x, 0)
    results = [graph(x, a) for a in range(5)]
    assert [read(host) + read(there) for host, there in results] == [[10 + a] * 2 for a in range(5)]


@pytest.mark.parametrize("host", [False, True])
def test_arguments_may_overlap_each_other_and_the_closure(gpu, host):
    def step(a, b, c):
        hcq.copy(a, b)
        serial.on(gpu)[1, 1](c, a, 1, 3)
        hcq.copy(memory[4:7], c)
        serial.on(gpu)[1, 1](b, memory[5:8], 2, 3)
        hcq.fill(a[:1], 3)

    start = np.arange(20, dtype=np.uint32)
    memory = gpu.array(start, host=host)
    graph = hcq.capture(step, memory[9:12], memory[12:15], memory[15:18])
    for offsets in [(9, 12, 15), (9, 9, 9), (9, 10, 15), (10, 9, 11), (3, 12, 15), (12, 15, 6), (5, 4, 3), (15, 12, 9)]:
        outcomes = []
        for run in (step, graph):
            memory.write(start)
            run(*(memory[offset : offset + 3] for offset in offsets))
            outcomes.append(read(memory))
        assert outcomes[0] == outcomes[1], offsets


@pytest.mark.mock
@pytest.mark.parametrize("hcq_spec", ["mock:gfx1100"])
def test_any_number_of_overlap_patterns_share_their_temporaries(gpu, hcq_devices):
    def step(xs):
        hcq.fill(gpu.empty(8 * MIB)[:4], 0)
        for x in xs:
            add[1, 1](x, x, 1)

    xs, expected = [words(gpu, 0) for _ in range(7)], np.zeros(7, int)
    graph = hcq.capture(step, xs)
    before = hcq_devices.machine.stats.vram_bytes
    pairs = list(itertools.combinations(range(7), 2))
    assert len(pairs) > MAX_SCHEDULES
    for first, second in [*pairs, pairs[0]]:
        chosen = [first if index == second else index for index in range(7)]
        graph([xs[index] for index in chosen])
        np.add.at(expected, chosen, 1)
    assert [read(x)[0] for x in xs] == expected.tolist()
    assert hcq_devices.machine.stats.vram_bytes == before


@pytest.mark.parametrize("p2p", ["off", "broken"])
@pytest.mark.parametrize("spec", ["gfx1100*2", "sm_90*2"])
def test_a_long_copy_without_a_link_stays_in_the_graph(spec, p2p):
    data = np.random.default_rng(0).integers(0, 256, 9 * MIB, np.uint8)
    with hcq.open(hcq.mock.Machine(spec, p2p=p2p)) as gpus:
        src, dest = gpus[0].array(data), gpus[1].zeros(len(data))
        graph = hcq.capture(lambda dest, src, n: hcq.copy(dest[1 : n + 1], src[:n]), dest, src, 0)
        for n in (0, 5, 4 * MIB + 1, len(data) - 1):
            graph(dest, src, n)
            result = dest.numpy()
            assert np.array_equal(result[1 : n + 1], data[:n]) and not result[0] and not result[n + 1 :].any()


@pytest.mark.mock
def test_replays_queue_up_on_a_paused_gpu(gpu, hcq_devices):
    def step(y, a):
        for _ in range(33):
            hcq.copy(y, plus(plus(y, a), 1))
        return plus(y, 0)

    machine, ys = hcq_devices.machine, [words(gpu, 1000 * call) for call in range(64)]
    graph = hcq.capture(step, ys[0], 0)
    gpu.synchronize()
    machine.pause()
    kernels = machine.stats.kernels
    results = [graph(y, call) for call, y in enumerate(ys)]
    assert len(graph) == 100 and machine.stats.kernels == kernels
    machine.resume()
    assert [read(result) for result in results] == [[1000 * call + 33 * (call + 1)] for call in range(64)]


@pytest.mark.mock
def test_a_replay_is_one_doorbell_for_each_queue_and_no_ioctl(gpu, hcq_devices):
    y, stats = words(gpu, 0), hcq_devices.machine.stats
    graph = hcq.capture(lambda y, a: hcq.copy(y, plus(plus(y, a), a)), y, 0)
    graph(y, 1)
    gpu.synchronize()
    doorbells, ioctls = stats.doorbells, stats.ioctls
    graph(y, 2)
    assert (stats.doorbells - doorbells, stats.ioctls - ioctls) == (2, 0)
    assert read(y) == [6]


@pytest.mark.mock
def test_temporaries_share_memory(gpu, hcq_devices):
    def step(x):
        for _ in range(50):
            wide = gpu.empty(MIB, np.uint32)
            add[1, 1](wide[-1:], x, 1)
            x = wide[-1:]
        return plus(x, 0)

    x, stats = words(gpu, 0), hcq_devices.machine.stats
    add.load(gpu)
    before = stats.vram_bytes
    graph = hcq.capture(step, x)
    assert stats.vram_bytes - before <= 12 * MIB
    assert read(graph(x)) == [50]


PRIVATE = """
template <int N> __global__ void deep(unsigned *y) {
  volatile unsigned table[N];
  for (int i = 0; i < 8; i++) table[(*y + i * 7) % N] = i;
  *y += table[(*y + 21) % N];
}
template __global__ void deep<64>(unsigned *);
template __global__ void deep<4096>(unsigned *);
"""
small, large = hcq.Kernel(PRIVATE, "deep<64>"), hcq.Kernel(PRIVATE, "deep<4096>")


def test_a_graph_follows_scratch_that_grows(gpu):
    y = words(gpu, 0)
    graph = hcq.capture(lambda y: small[1, 1](y), y)
    graph(y)
    old = gpu._agent.scratch[0].address
    large[1, 1](y)
    gpu.synchronize()
    assert gpu._agent.scratch[0].address != old
    gpu._runtime.agents[0].vram.reclaim(0)  # the old block is unmapped, so a graph that still used it would fault
    graph(y)
    assert read(y) == [9]


@pytest.mark.parametrize("arch", ["gfx1100", "sm_90"])
def test_running_out_of_memory_leaks_nothing_and_spares_older_graphs(arch):
    def hungry(y, nbytes):
        hcq.fill(gpu.empty(nbytes)[:4], 0)
        add[1, 1](y, y, 1)

    with hcq.open(hcq.mock.Machine(arch, vram=96 * MIB)) as gpus:
        (gpu,), stats = gpus, gpus.machine.stats
        y = words(gpu, 0)
        older = hcq.capture(lambda y: hungry(y, 4), y)
        returning = hcq.capture(lambda y: (hungry(y, 4), gpu.empty(200 * MIB)), y)
        before = stats.vram_bytes
        for attempt in (
            lambda: hcq.capture(lambda y: hungry(y, 200 * MIB), y),
            lambda: hcq.capture(lambda y: large[1, 1](y), y),
            lambda: returning(y),
        ):
            with pytest.raises(hcq.OutOfMemoryError):
                attempt()
        assert stats.vram_bytes <= before
        gpu.empty(60 * MIB).free()  # stays cached, and must make way
        hcq.capture(lambda y: hungry(y, 50 * MIB), y)(y)
        older(y)
        assert read(y) == [2]


def test_a_fault_names_the_node():
    def step(y):
        for _ in range(20):
            add[1, 1](y, y, 1)

    for arch in ("gfx1100", "sm_90"):
        machine = hcq.mock.Machine(arch)
        machine.inject_fault(kernel=8)
        with pytest.raises(hcq.DeviceFaultError, match=r"step, at node 7 \(kernel add\)"), hcq.open(machine) as (gpu,):
            hcq.jit(step)(words(gpu, 0))


def allocated_by(work):
    """What stays allocated, outside the mock, which remembers recent accesses."""
    gc.collect()
    tracemalloc.start()
    try:
        work()
        gc.collect()
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/hcq/mock/*")])
        return sum(each.size for each in snapshot.traces)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "calls", [1000, pytest.param(10_000, marks=pytest.mark.slow), pytest.param(100_000, marks=pytest.mark.exhaustive)]
)
def test_replays_take_constant_memory(any_gpu, calls):
    y = words(any_gpu, 0, 0)
    graph = hcq.capture(lambda y, n: hcq.fill(y[n % 2], n), y, 0)

    def replay(count):
        for call in range(count):
            graph(y, call)
            if call % 50 == 49:
                any_gpu.synchronize()

    replay(100)
    pinned = any_gpu._runtime.host.nbytes
    assert allocated_by(lambda: replay(calls)) < 20_000 and any_gpu._runtime.host.nbytes == pinned
    assert read(y) == [calls - 2, calls - 1]


@pytest.mark.mock
@pytest.mark.parametrize("hcq_spec", ["mock:sm_90"])  # whose images are the larger
@pytest.mark.slow
def test_many_small_graphs_take_little_memory(gpu, hcq_devices):
    y, stats = words(gpu, 0), hcq_devices.machine.stats
    add.load(gpu)
    before = stats.vram_bytes + stats.pinned_bytes
    graphs = [hcq.capture(lambda y: add[1, 1](y, plus(y, 1), 1), y) for _ in range(2000)]
    assert stats.vram_bytes + stats.pinned_bytes - before <= 12 * MIB
    graphs[0](y)
    graphs[-1](y)
    assert read(y) == [4]


def test_graphs_that_take_turns_run_their_own_kernels_and_arguments(gpu):
    """On NVIDIA their launches have the same addresses, so a stale cache would mix them up."""

    def adding(y, a):
        for _ in range(6):
            add[8, 32](y, y, a)

    def mixing(y, a):
        for _ in range(5):
            mix[2, 128](y, y, a, 256)

    wanted = np.arange(256, dtype=np.uint32)
    y = gpu.array(wanted)
    first, second = (hcq.capture(step, y, 0) for step in (adding, mixing))
    for a in range(0, 100, 2):
        first(y, a)
        second(y, a)
        wanted = (wanted + np.uint32(6 * a)) * np.uint32((3 + a) ** 5 % 2**32)
    assert read(y) == wanted.tolist()
