"""Accesses that stay inside mapped pages, but outside every live buffer."""

import re

import numpy as np
import pytest

import hcq
from hcq.mock import Machine, RuleError

pytestmark = pytest.mark.mock

SOURCE = """
__global__ void put(char *bytes, long at) { bytes[at + threadIdx.x] = 1; }
__global__ void get(int *out, const char *bytes, long at) { out[threadIdx.x] = bytes[at + threadIdx.x]; }
__global__ void count(char *bytes, long at) { atomicAdd((unsigned long long *)(bytes + at), 1); }
__global__ void poke(long address) { *(char *)address = 1; }
__global__ void add_half(__half *sum) { atomicAdd(sum, __float2half(1.f)); }
"""
put, get, count, poke, add_half = (
    hcq.Kernel("#include <cuda_fp16.h>" + SOURCE, name) for name in re.findall(r"void (\w+)", SOURCE)
)


@pytest.mark.parametrize(("nbytes", "host"), [(33, False), (256, False), (1000, True), (2**20 + 1, False)])
def test_the_first_byte_past_the_end_is_reported(gpu, nbytes, host):
    buffer = gpu.zeros(nbytes, host=host)
    put.on(gpu)[1, 32](buffer, nbytes - 32)
    assert buffer.numpy().sum() == 32
    put.on(gpu)[1, 32](buffer, nbytes - 29)
    where = rf"{buffer.address + nbytes:#x} at code offset 0x\w+ in thread 29 "
    with pytest.raises(RuleError, match=rf"kernel put .*write of global address {where}.* the {nbytes:,} bytes at"):
        gpu.synchronize()


def test_a_read_before_the_start_is_reported(gpu):
    out, buffer = gpu.zeros(1, np.int32), gpu.zeros(4)
    get[1, 1](out, buffer, -1)
    with pytest.raises(RuleError, match=rf"out-of-bounds read of global address {buffer.address - 1:#x}"):
        gpu.synchronize()


def test_an_atomic_that_only_starts_inside_is_reported(gpu):
    count[1, 1](gpu.zeros(12), 8)
    with pytest.raises(RuleError, match="out-of-bounds atomic"):
        gpu.synchronize()


def test_an_atomic_on_the_last_half_may_swap_its_whole_word(gpu):
    total = gpu.zeros(1, np.float16)
    add_half[1, 40](total)
    assert total.numpy().tolist() == [40]


def test_a_dropped_buffer_is_live_until_its_work_is_done(gpu):
    out, buffer = gpu.zeros(32, np.int32), gpu.array(np.full(32, 5, np.int8))
    address = buffer.address
    get[1, 32](out, buffer, 0)
    del buffer
    assert out.numpy().tolist() == [5] * 32
    poke.on(gpu)[1, 1](address)
    with pytest.raises(RuleError, match="outside any live buffer"):
        gpu.synchronize()


def test_a_block_that_is_handed_out_again_has_its_new_size(gpu):
    poke.load(gpu)
    addresses = {gpu.empty(150).address for _ in range(20)}
    gpu.synchronize()
    buffer = next(each for each in (gpu.empty(100) for _ in range(5000)) if each.address in addresses)
    put[1, 1](buffer, 100)
    with pytest.raises(RuleError, match="past the end of the 100 bytes"):
        gpu.synchronize()


def test_the_neighbours_of_a_borrowed_array_are_safe(gpu):
    whole = np.zeros(8192, np.int8)
    start = -whole.ctypes.data % 4096
    put.on(gpu)[1, 32](gpu.from_dlpack(whole[start : start + 16]), 0)
    with pytest.raises(RuleError, match=r"thread 16 .* past the end of the 16 bytes"):
        gpu.synchronize()
    assert whole.sum() == 16


def test_the_check_can_be_turned_off(hcq_spec):
    with hcq.open(Machine(hcq_spec, check_bounds=False)) as (gpu,):
        buffer = gpu.zeros(4)
        put[1, 32](buffer, 0)
        assert buffer.numpy().tolist() == [1] * 4
