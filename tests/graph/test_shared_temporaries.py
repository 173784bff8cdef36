import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hcq
from hcq.mock import Machine
from tests.graph.kernels import add, plus, read, words

pytestmark = pytest.mark.mock

MIB = 1 << 20


def rotation(gpu, nbytes, *, via=None, host=False):
    """A graph that moves the first of four numbers to the end, through the far end of a temporary."""

    def rotate(x):
        spare = (via or gpu).empty(nbytes // 4, np.int32, host=host)[-4:]
        hcq.copy(spare, x)
        hcq.copy(x[:3], spare[1:])
        hcq.copy(x[3:], spare[:1])

    return hcq.capture(rotate, gpu.empty(4, np.int32))


def rotates(gpu, *graphs):
    x = gpu.array(np.arange(4, dtype=np.int32))
    for graph in graphs:
        graph(x)
    return x.numpy().tolist() == np.roll(np.arange(4), -len(graphs)).tolist()


def taken(gpu):
    info = gpu.memory_info()
    return info.total - info.free


@pytest.mark.parametrize("sizes", [[64] * 7, [8, 16, 32, 48, 64], [16, 64, 1, 32, 48]], ids=str)
def test_graphs_together_take_what_the_largest_needs(arch, sizes):
    with hcq.open(Machine(arch)) as (gpu,):
        before, graphs = taken(gpu), []
        for size in sizes:
            graphs.append(rotation(gpu, size * MIB))
            assert rotates(gpu, *graphs)
        assert 64 * MIB <= taken(gpu) - before <= 66 * MIB


def test_loaded_graphs_share_too(arch, tmp_path):
    with hcq.open(Machine(arch)) as (gpu,):
        rotation(gpu, 32 * MIB).save(tmp_path / "graph.hcq")
    with hcq.open(Machine(arch)) as (gpu,):
        before = taken(gpu)
        graphs = [rotation(gpu, 8 * MIB), *(hcq.load(tmp_path / "graph.hcq", gpu) for _ in range(2))]
        assert rotates(gpu, *graphs)
        assert taken(gpu) - before <= 34 * MIB


def test_memory_goes_back_when_the_largest_graph_does(arch):
    with hcq.open(Machine(arch)) as (gpu,):
        before = taken(gpu)
        graphs = [rotation(gpu, size * MIB) for size in (4, 16, 64)]
        for left in (16, 4):
            assert rotates(gpu, *graphs)
            graphs.pop()
            assert left * MIB <= taken(gpu) - before <= (left + 2) * MIB
        assert rotates(gpu, *graphs)


@pytest.mark.parametrize("host", [False, True])
def test_queued_work_keeps_its_block_while_the_shared_one_grows_and_shrinks(arch, host):
    with hcq.open(machine := Machine(arch)) as (gpu,):
        x, small = gpu.array(np.arange(4, dtype=np.int32)), rotation(gpu, 2 * MIB, host=host)
        gpu.synchronize()
        machine.pause()
        small(x)
        large = rotation(gpu, 8 * MIB, host=host)
        large(x), small(x), large(x)
        del large
        gpu.memory_info()
        small(x)
        others = [gpu.zeros(size * MIB, host=host) for size in (2, 8)]
        machine.resume()
        assert x.numpy().tolist() == [1, 2, 3, 0]
        assert not any(each[-16:].numpy().any() for each in others)


def test_the_block_grows_and_shrinks_where_two_do_not_fit(arch):
    with hcq.open(Machine(arch, vram=256 * MIB)) as (gpu,):
        small, large = rotation(gpu, 100 * MIB), rotation(gpu, 200 * MIB)
        assert rotates(gpu, small, large)
        del large
        kept = gpu.empty(120 * MIB)
        assert rotates(gpu, small)
        with pytest.raises(hcq.OutOfMemoryError):
            rotation(gpu, 200 * MIB)
        with pytest.raises(hcq.OutOfMemoryError):  # the older graph has its memory back
            gpu.empty(100 * MIB)
        assert rotates(gpu, small)
        assert kept.nbytes == 120 * MIB


def test_a_peer_reaches_each_new_block(arch):
    with hcq.open(Machine(f"{arch}*2")) as (first, second):
        remote = rotation(first, 2 * MIB, via=second)
        local = rotation(second, 8 * MIB)
        assert rotates(first, remote)
        assert rotates(second, local)
        del local
        second.synchronize()
        assert rotates(first, remote)


def test_symbolic_slices_follow_the_block_though_their_numbers_stay(arch):
    with hcq.open(Machine(arch)) as (gpu,):

        def ones_from(x, start):
            spare = gpu.zeros(MIB // 2 * 3)
            hcq.fill(spare[start:8], 1)
            hcq.copy(x, spare[:8])

        x = gpu.empty(8)
        graph, kept = hcq.capture(ones_from, x, 0), []
        for size in (2, 4, 8):
            kept.append(rotation(gpu, size * MIB))
            graph(x, 3)
            assert x.numpy().tolist() == [0, 0, 0, 1, 1, 1, 1, 1]


def test_temporaries_cost_the_packets_of_fixed_buffers(arch):
    with hcq.open(Machine(arch)) as (gpu,):
        fixed = gpu.empty(64)
        graphs = [
            hcq.capture(lambda make=make: hcq.fill(make()[4:], 1)) for make in (lambda: fixed, lambda: gpu.empty(64))
        ]
        assert graphs[0].stats.command_bytes == graphs[1].stats.command_bytes


def test_threads_capture_call_and_drop_at_once(arch):
    with hcq.open(Machine(arch)) as (gpu,):
        before = taken(gpu)

        def serve(seed):
            sizes, kept = random.Random(seed), rotation(gpu, 2 * MIB)
            assert all(rotates(gpu, kept, rotation(gpu, sizes.randrange(2, 40) * MIB), kept) for _ in range(8))
            return kept

        with ThreadPoolExecutor(4) as pool:
            graphs = list(pool.map(serve, range(4)))
        assert rotates(gpu, *graphs[:3])
        gpu.synchronize()
        assert taken(gpu) - before <= 6 * MIB


def test_a_loop_and_a_grid_in_temporaries_follow_the_block(arch):
    with hcq.open(Machine(arch)) as (gpu,):

        def count(y):
            flag, grid = gpu.empty(1, np.uint32), gpu.empty(3, np.uint32)
            hcq.fill(flag, 3), hcq.fill(grid, 1)
            hcq.while_loop(flag, lambda: (add[grid, 1](y, plus(y, 1), 1), add[1, 1](flag, flag, 2**32 - 1)), at_most=5)

        graph = hcq.capture(count, y := words(gpu, 0))
        graph(y)
        large = rotation(gpu, 2 * MIB)
        graph(y)
        assert rotates(gpu, large) and read(y) == [12]
