"""Use of what an asynchronous copy or product works on, before its wait."""

import numpy as np
import pytest

import hcq
from hcq.mock import Machine, RuleError
from hcq.mock.shader import KernelBugError
from hcq.mock.shader.builder import Completion
from tests.mock.shader.corpus.asynchronous import BULK, MBARRIER
from tests.mock.shader.toy import Memory, save

pytestmark = pytest.mark.mock

# Each kernel has 128 threads, and with `waits` copies x to out.
COPIES = r"""
#define KERNEL(name) __global__ void name(int *out, const int *x, int waits)
#define T threadIdx.x
HELPER void copy(int *to, const int *from) { PTX("cp.async.ca.shared.global [%0], [%1], 4;" :: AT(to), "l"(from)); }
HELPER void commit() { PTX("cp.async.commit_group;" ::); }

KERNEL(one_group_too_few) {
  __shared__ int s[2][128];
  copy(&s[0][T], x + T), commit();
  copy(&s[1][T], x + T), commit();
  PTX("cp.async.wait_group 1;" ::);
  out[T] = s[!waits][T];
}
KERNEL(no_commit) {
  __shared__ int s[128];
  copy(s + T, x + T);
  if (waits) commit();
  PTX("cp.async.wait_group 0;" ::);
  out[T] = s[T];
}
KERNEL(barrier_before_the_wait) {
  __shared__ int s[128];
  copy(s + T, x + T);
  __syncthreads();
  PTX("cp.async.wait_all;" ::);
  if (waits) __syncthreads();
  out[127 - T] = s[127 - T];
}
KERNEL(copy_after_the_arrival) {
  __shared__ int s[2][128];
  __shared__ u64 barrier;
  prepare(&barrier, 128);
  copy(&s[0][T], x + T);
  PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: AT(&barrier));
  copy(&s[1][T], x + T);
  wait(&barrier, 0);
  out[127 - T] = s[!waits][127 - T];
}
"""
HOPPER = r"""
KERNEL(bulk_load) {
  __shared__ __align__(16) int s[128];
  __shared__ u64 barrier;
  prepare(&barrier, 1);
  if (T == 0) {
    expect(&barrier, 512);
    PTX("cp.async.bulk.shared::cluster.global" COMPLETING " [%0], [%1], 512, [%2];" :: AT(s), "l"(x), AT(&barrier));
  }
  __syncthreads();
  if (waits) wait(&barrier, 0);
  out[T] = s[T];
}
KERNEL(bulk_store) {
  __shared__ __align__(16) volatile int s[128];
  s[T] = x[T];
  publish();
  if (T == 0) PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512;" :: "l"(out), AT(s));
  if (T == 0 && waits) finish_stores();
  __syncthreads();
  s[T] = -1;
}

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error wgmma needs sm_90a
#endif
// Every element of the factors is 1, so every element of the product is 32.
KERNEL(factor) {
  __shared__ __align__(128) volatile int s[512];
  for (int i = T; i < 512; i += 128) s[i] = 0x01010101;
  publish();
  u64 factor = address(s) / 16 | 8ull << 16 | 16ull << 32;
  int d[4];
  PTX("wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%0, %1, %2, %3}, %4, %4, 0;"
      "wgmma.commit_group.sync.aligned;" : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "l"(factor));
  if (!waits) s[T] = 0;
  PTX("wgmma.wait_group.sync.aligned 0;" : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) :);
  out[T] = x[T] + d[0] + d[1] + d[2] + d[3] - 128;
}
"""
SOURCES = {"mock:sm_80": MBARRIER + COPIES, "mock:sm_90": MBARRIER + BULK + COPIES + HOPPER}
SMALL_COPIES = ("one_group_too_few", "no_commit", "barrier_before_the_wait", "copy_after_the_arrival")


def copies_right(gpu, source, name, waits):
    x, out = np.arange(128, dtype=np.int32), gpu.zeros(128, np.int32)
    hcq.Kernel(source, name)[2, 128](out, gpu.array(x), waits)
    return np.array_equal(out.numpy(), x)


@pytest.mark.parametrize(
    ("hcq_spec", "name", "what"),
    [
        *((spec, name, "copy before its wait: read of shared") for spec in SOURCES for name in SMALL_COPIES),
        ("mock:sm_90", "bulk_load", "copy before its wait: read of shared"),
        ("mock:sm_90", "bulk_store", "copy before its wait: write of shared"),
        ("mock:sm_90", "factor", "matrix product before its wait: write of shared"),
    ],
)
def test_only_the_kernel_that_does_not_wait_is_reported(gpu, hcq_spec, name, what):
    assert copies_right(gpu, SOURCES[hcq_spec], name, 1)
    with pytest.raises(RuleError, match=rf"kernel {name} .*asynchronous {what}.* offset 0x.* offset 0x"):
        copies_right(gpu, SOURCES[hcq_spec], name, 0)


def test_a_product_holds_its_registers_until_its_group_is_waited_for():
    """In micro-ops, because ptxas adds the wait where it sees one missing."""

    def multiply(out, name):
        out.move_range([5], into=[out.register(name)])
        out.hold_until_wait([out.register(name)])
        out.commit_group(immediate=Completion.PRODUCTS)

    steps = (
        lambda out: multiply(out, "first"),
        lambda out: multiply(out, "second"),
        lambda out: out.wait_groups(1, immediate=Completion.PRODUCTS),
        lambda out: save(out, out.register("first")),
        lambda out: save(out, out.register("second")),
    )
    memory = Memory()
    with pytest.raises(KernelBugError, match=r"read of its registers at code offset 0x10 .* offset 0x4 "):
        memory.run(*steps, shared_bytes=16)
    assert set(memory.data[:32]) == {5}


@pytest.mark.parametrize("name", ["no_commit", "bulk_load", "bulk_store"])
def test_the_check_can_be_turned_off(name):
    with hcq.open(Machine("sm_90", check_waits=False)) as (gpu,):
        assert copies_right(gpu, SOURCES["mock:sm_90"], name, 0)


def test_the_check_stays_on_without_the_one_for_races():
    machine = Machine("sm_90", check_shared_races=False)
    with pytest.raises(RuleError, match="before its wait"), hcq.open(machine) as (gpu,):
        copies_right(gpu, SOURCES["mock:sm_90"], "no_commit", 0)
