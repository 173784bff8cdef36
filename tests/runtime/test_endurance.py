import gc
import os

import numpy as np
import pytest

import hcq

pytestmark = pytest.mark.slow


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("count", [12_000, pytest.param(50_000, marks=pytest.mark.exhaustive)])
def test_submissions_lap_the_rings_of_a_lagging_gpu(gpu, kernels, count):
    stored, copied = gpu.zeros(count, np.int32), gpu.zeros(count, np.int32)
    for index in range(count):
        kernels.store[1, 1](stored, index, index + 1)
        hcq.copy(copied[index], stored[index])
    assert np.array_equal(copied.numpy(), np.arange(1, count + 1))


def assert_constant_memory(gpu, thousands):
    source, dest = gpu.array(np.arange(1000, dtype=np.int32)), gpu.zeros(1000, np.int32)
    sources, dests = list(source), list(dest)
    queue, levels = gpu.copy_queue().copy(0, 0, 4).bind(), []
    for shift in range(thousands):
        for index in range(1000):
            queue.update_copy(0, dests[index], sources[(index + shift) % 1000]).submit()
        if shift + 1 in (thousands // 10, thousands):
            assert np.array_equal(dest.numpy(), np.roll(np.arange(1000), -shift))
            levels.append(resident_bytes())
    assert levels[1] - levels[0] < thousands * (8 << 20) // 1000


def test_patches_and_submissions_take_constant_memory(tiny_rings, gpu):
    assert_constant_memory(gpu, 50)


@pytest.mark.exhaustive
def test_so_do_a_million(gpu):
    assert_constant_memory(gpu, 1000)


@pytest.mark.mock
def test_a_write_pointer_passes_2_to_the_32(kernels):
    with hcq.open("mock:gfx1100") as (gpu,):
        ring, y = gpu._agent.copy, gpu.zeros(1, np.int32)
        skipped = 0x3FE0  # eight submissions then all but fill the ring, whose padding the mock reads word by word
        long_nops = ([skipped << 16] + [0] * skipped) * 4
        queue = gpu.copy_queue().raw(long_nops).fill(y, 7)
        for _ in range(2**32 // (4 * len(long_nops)) + 10):
            queue.submit()
        assert hcq.native.core.view(ring.spec.write_pointer, 8).cast("Q")[0] > 2**32
        kernels.add[1, 1](y, 1, 1)
        assert y.numpy().tolist() == [8]
