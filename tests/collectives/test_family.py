import numpy as np
import pytest

import hcq
from tests.collectives.reference import assert_all_hold, assert_each_holds, mock, reduced, samples, upload

COUNTS = [0, 1, 13, 2503]


@pytest.fixture(
    params=[
        ("sm_90", "on"),
        ("gfx1100*3", "on"),
        ("sm_90*4", "on"),
        ("sm_90*3", "broken"),
        ("gfx1100*3,sm_90*2", "on"),
    ],
    ids=str,
)
def ranks(request, small_pieces):
    spec, p2p = request.param
    with mock(spec, p2p=p2p, seed=request.param_index, schedule=["lazy", "random"][request.param_index % 2]) as gpus:
        yield gpus


def own_blocks(wholes, count):
    return [whole[rank * count : (rank + 1) * count] for rank, whole in enumerate(wholes)]


def test_broadcast_from_each_root(ranks):
    for count in COUNTS:
        data = samples(len(ranks), count, np.int32).astype(np.uint8)
        for root in np.arange(len(ranks)):
            buffers = upload(ranks, data)
            hcq.broadcast(buffers, root)
            assert_all_hold(buffers, data[root])


def test_allgather(ranks):
    for count in COUNTS:
        data = samples(len(ranks), count, np.float16)
        out = upload(ranks, np.zeros((len(ranks), *data.shape), data.dtype))
        hcq.allgather(out, upload(ranks, data))
        assert_all_hold(out, data)


def test_reduce_scatter_gives_the_bits_of_allreduce(ranks):
    for count in COUNTS:
        data = samples(len(ranks), len(ranks) * count, np.float16)
        buffers, out = upload(ranks, data), [gpu.empty(count, np.float16) for gpu in ranks]
        hcq.reduce_scatter(out, buffers, "mean")
        assert_each_holds(out, np.split(reduced(data, "mean"), len(ranks)))
        assert_each_holds(buffers, data)


def test_reduce_scatter_and_allgather_in_place_make_an_allreduce(ranks):
    for count in COUNTS:
        data = samples(len(ranks), len(ranks) * count)
        buffers = upload(ranks, data)
        hcq.reduce_scatter(own_blocks(buffers, count), buffers)
        hcq.allgather(buffers, own_blocks(buffers, count))
        assert_all_hold(buffers, reduced(data))


def test_alltoall_transposes(ranks):
    for count in COUNTS:
        data = samples(len(ranks), len(ranks) * count, np.int64).reshape(len(ranks), len(ranks), count)
        out = upload(ranks, np.zeros_like(data))
        hcq.alltoall(out, upload(ranks, data))
        assert_each_holds(out, data.transpose(1, 0, 2))


def test_all_take_symbolic_lengths_and_offsets(ranks):
    size = len(ranks)

    def everything(buffers, results, start, count):
        wholes = [buffer[start : start + size * count] for buffer in buffers]
        scattered, gathered, transposed, spread = zip(*results, strict=True)
        hcq.reduce_scatter([each[:count] for each in scattered], wholes)
        hcq.allgather([each[: size * count] for each in gathered], [each[:count] for each in wholes])
        hcq.alltoall([each[: size * count] for each in transposed], wholes)
        hcq.broadcast([each[start : start + count] for each in spread], size - 1)

    data, blank = samples(size, size * 600 + 9), samples(size, 4 * (size * 600 + 9), seed=1).reshape(size, 4, -1)
    buffers = upload(ranks, data)
    graph = hcq.capture(everything, buffers, [list(each) for each in upload(ranks, blank)], 0, 1)
    for start, count in [(0, 0), (3, 5), (9, 600)]:
        direct, replayed = upload(ranks, blank), upload(ranks, blank)
        everything(buffers, [list(each) for each in direct], start, count)
        graph(buffers, [list(each) for each in replayed], start, count)
        assert_each_holds(replayed, [each.numpy() for each in direct])
