"""Blocks that need one another: clusters, and grids that wait on a counter."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hcq.mock.shader import SharedRaceError
from hcq.mock.shader.builder import ACTIVE, Relation, Space
from tests.mock.shader.toy import DATA, Memory, Toy, equal, jump, load, save, word

PAIR = {"blocks": 2, "cluster": (2, 1, 1), "shared_bytes": 4}
SYNC = (lambda out: out.cluster_arrive(), lambda out: out.cluster_wait())


def block_number(out):
    x, y, z = (out.block_index(immediate=axis) for axis in range(3))
    return out.multiply_add(out.multiply_add(z, out.grid_size(immediate=1), y), out.grid_size(), x)


def publish(out):
    out.store(Space.SHARED, 0, 4, block_number(out), guard=ACTIVE)


def from_neighbour(out):
    return load(out, out.shift_left(out.bit_xor(out.cluster_rank(), 3), 24), Space.CLUSTER)


def read_peer(out):
    save(out, load(out, out.shift_left(out.bit_xor(out.cluster_rank(), 1), 24), Space.CLUSTER))


def test_blocks_read_the_shared_memory_of_their_own_cluster():
    memory = Memory()
    memory.run(
        publish,
        *SYNC,
        lambda out: out.store(Space.GLOBAL, word(out, block_number(out)), 4, from_neighbour(out), guard=ACTIVE),
        *SYNC,
        grid=(4, 3, 4),
        cluster=(2, 1, 2),
        threads=70,
        shared_bytes=4,
    )
    assert_array_equal(memory.data[:48], np.arange(48).reshape(2, 2, 3, 2, 2)[:, ::-1, :, :, ::-1].ravel())


def test_an_arrival_without_its_wait_orders_nothing():
    with pytest.raises(SharedRaceError, match=r"shared address 0x1000000 .* by wave 0 of block \(0, 0, 0\)"):
        Memory().run(publish, SYNC[0], read_peer, SYNC[1], *SYNC, **PAIR)


def test_the_memory_of_a_block_that_has_exited_is_gone():
    fault = Memory().fault(publish, *SYNC, read_peer, **PAIR)
    assert (fault.kind, fault.offset) == ("in a block that has exited", 12)


@pytest.mark.parametrize(("space", "rank"), [(Space.CLUSTER, 2), (Space.SHARED, 1)])
def test_a_block_out_of_reach_faults(space, rank):
    assert Memory().fault(lambda out: load(out, rank << 24, space), **PAIR).kind == "out of range"


def test_a_cluster_barrier_does_not_wait_for_threads_that_left():
    memory = Memory()
    memory.run(lambda out: out.exit(guard=out.cluster_rank()), *SYNC, *SYNC, lambda out: save(out, 1), **PAIR)
    assert memory.data[:64].tolist() == [1] * 32 + [0, *[1] * 31]


def test_a_cluster_barrier_that_a_wave_never_reaches_is_a_deadlock():
    stuck = (lambda out: out.barrier(0, 0, 0, guard=equal(out, out.wave_index(), 0)), *SYNC)
    assert Memory().fault(*stuck, threads=64, **PAIR).kind == "deadlock"


@pytest.mark.parametrize("cluster", [(3, 1, 1), (32, 1, 1), (0, 1, 1)])
def test_a_cluster_must_be_small_and_divide_the_grid(cluster):
    with pytest.raises(ValueError, match="in clusters of"):
        Memory().start(Toy(), blocks=32, cluster=cluster)


@pytest.mark.parametrize(("blocks", "threads"), [(132 * 2, 1024), (132 * 32, 64)])
def test_a_grid_that_fills_a_chip_meets_twice_in_few_steps(blocks, threads):
    def meet(first_step, count):
        def poll(out):
            counter = load(out, DATA, coherent=True)
            jump(out, first_step + 2, out.u32_compare(counter, count, immediate=Relation.LESS))

        return (
            lambda out: jump(out, first_step + 3, out.bit_not(equal(out, out.thread_index(), 0))),
            lambda out: out.atomic("add", Space.GLOBAL, DATA, 4, 1, guard=ACTIVE),
            poll,
            lambda out: out.barrier(0, 0, 0),
        )

    memory = Memory()
    dispatch = memory.start(Toy(*meet(0, blocks), *meet(4, 2 * blocks)), blocks=blocks, threads=threads)
    assert dispatch.run(1000 * blocks)
    assert memory.data[0] == 2 * blocks
