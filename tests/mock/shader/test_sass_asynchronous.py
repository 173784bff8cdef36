"""What the mock says when mbarriers and bulk copies are misused."""

from dataclasses import replace

import numpy as np
import pytest

import hcq
from tests.mock.shader.corpus.asynchronous import BULK, MBARRIER
from tests.mock.shader.corpus.family import PREAMBLE
from tests.mock.shader.corpus.tensors import NAN_FILL, TF32, Case, tensors

LOAD = """PTX("cp.async.bulk.shared::cta.global" COMPLETING " [%0], [%1], 32, [%2];"
  :: AT(cells{}), "l"(x{}), AT(barrier));"""
MISUSES = {
    "wait(barrier + 1, 0);": "an mbarrier that is not initialized",
    'PTX("mbarrier.inval.shared.b64 [%0];" :: AT(barrier)); arrive(barrier);': "an mbarrier that is not initialized",
    "expect(barrier, 16); arrive(barrier);": "more arrivals at an mbarrier than its phase expects",
    "expect(barrier, x[0] + (1 << 20));": "a megabyte or more",
    "arrive((u64 *)((char *)barrier + x[0] + 4));": "misaligned",
    "expect(barrier, 48);" + LOAD.format("", "") + "wait(barrier, 0);": "will never reach",
    "expect(barrier, 32);" + LOAD.format("", "") + "x[9] = cells[7];": "before its wait",
    'PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 32;" :: "l"(x), AT(cells));'
    "cells[7] = 1;": "before its wait",
    LOAD.format("", " + 56"): "out-of-bounds read",
    LOAD.format(" + 1", ""): "not a multiple of 16",
    LOAD.format("", " + 1"): "not a multiple of 16",
    LOAD.format(" + x[0] + 4096", ""): "out of range",
    'PTX("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%1, {0}], [%0];" :: AT(cells), "l"(x + 4));': (
        "own address is not a multiple of 64"
    ),
}
MISUSING = (
    PREAMBLE
    + MBARRIER
    + BULK
    + """
KERNEL misuse(int *x, int which) {
  __shared__ alignas(128) int cells[32];
  __shared__ u64 barrier[2];
  prepare(barrier, 1);
"""
    + "".join(f"if (threadIdx.x == 0 && which == {number}) {{ {text} }}\n" for number, text in enumerate(MISUSES))
    + """__syncthreads();
}
KERNEL convolution(int *x) {
  PTX("cp.async.bulk.tensor.3d.shared::cta.global.im2col" COMPLETING " [%1], [%0, {0, 0, 0}], [%1], {0};"
      :: "l"(x), "r"(*x));
}"""
)


@pytest.mark.parametrize(("which", "message"), list(enumerate(MISUSES.values())))
def test_a_misuse_is_a_fault_with_a_reason(which, message, caplog):
    with pytest.raises(hcq.Error) as caught, hcq.open("mock:sm_90") as (gpu,):
        hcq.Kernel(MISUSING, "misuse")[1, 64](gpu.zeros(62, np.int32), which)
    assert message in f"{caught.value} {caplog.text}"


def test_warps_that_ask_for_more_registers_than_the_others_gave_up_wait_for_ever(caplog):
    source = """__global__ __launch_bounds__(384, 1) void greedy(int *x) {
      if (threadIdx.x < 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
      else asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      x[threadIdx.x] = 1;
    }"""
    with pytest.raises(hcq.Error), hcq.open("mock:sm_90") as (gpu,):
        hcq.Kernel(source, "greedy")[1, 384](gpu.zeros(384, np.int32))
    assert "will never reach" in caplog.text


def test_im2col_is_refused_by_name():
    with pytest.raises(hcq.Error, match="UTMALDG with im2col mode"), hcq.open("mock:sm_90") as (gpu,):
        hcq.Kernel(MISUSING, "convolution")[1, 1](gpu.zeros(64, np.int32))


@pytest.mark.parametrize(
    ("changes", "operation", "message"),
    [
        ({"box": [2, 3]}, -1, "rows are not a multiple of 16 bytes"),
        ({"swizzle": 1, "box": [2, 16]}, -1, "wider than its swizzle"),
        ({"swizzle": 3}, -1, "narrower than its swizzle, which the mock lacks"),
        ({"box": [256, 256]}, -1, "larger than the block's shared memory"),
        ({"flags": 1}, -1, "not a tiled tensor map"),
        ({"flags": 2 << 4}, -1, "rank is not that of the instruction"),
        ({"flags": 1 << 11}, -1, "an interleaved tensor map, which the mock lacks"),
        ({"flags": 1 << 19}, -1, "swizzles more than 16 bytes together"),
        ({"element": 11}, -1, "packed 4-bit or 6-bit elements"),
        ({"flags": NAN_FILL}, -1, "fills integers with NaN"),
        ({"flags": TF32}, -1, "rounds to tf32 what is not f32"),
        ({"start": 64}, -1, "shared address is not a multiple of 128"),
        ({"corner": [0, 2]}, -1, "first coordinate is not at a multiple of 16 bytes"),
        ({"corner": [-1, 0]}, -1, "a tensor store at a negative coordinate"),
        ({"element": 7}, 1, "not defined for its type of element"),
    ],
)
def test_a_bad_map_or_box_is_a_fault_with_a_reason(changes, operation, message):
    def launch(grid, block, *args):
        uploaded = [gpu.array(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        hcq.Kernel(tensors.source, "store_box")[grid, block](*uploaded)

    case = replace(Case(np.zeros((4, 16), np.int32), 3, 16, [2, 8], [0, 0], [1, 1]), **changes)
    with pytest.raises(hcq.Error, match=message), hcq.open("mock:sm_90") as (gpu,):
        case.run(launch, np.zeros(64, np.uint8), operation)
