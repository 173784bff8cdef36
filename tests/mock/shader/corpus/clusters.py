"""Blocks that share their memory, and warps and clusters that share out registers and work."""

import numpy as np

from tests.mock.shader.corpus.asynchronous import BULK, MBARRIER
from tests.mock.shader.corpus.family import Family, integers

clusters = Family(MBARRIER + BULK, minimum_sm=90)
blackwell = Family(MBARRIER + BULK, minimum_sm=100)


@clusters.kernel(r"""
KERNEL __cluster_dims__(3, 2, 1) cluster_places(unsigned *out) {
  out += 8 * (blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z));
  *out++ = SPECIAL("clusterid.x"), *out++ = SPECIAL("clusterid.y"), *out++ = SPECIAL("clusterid.z");
  *out++ = SPECIAL("cluster_ctaid.x"), *out++ = SPECIAL("cluster_ctaid.y"), *out++ = RANK;
  *out++ = SPECIAL("cluster_nctarank"), *out++ = SPECIAL("nclusterid.x");
}""")
def cluster_places(launch, rng):
    out = np.zeros((2, 4, 15, 8), np.uint32)
    launch((15, 4, 2), 1, out)
    z, y, x = np.indices(out.shape[:3])
    columns = np.broadcast_arrays(x // 3, y // 2, z, x % 3, y % 2, x % 3 + y % 2 * 3, 6, 5)
    np.testing.assert_array_equal(out, np.stack(columns, -1))


@clusters.kernel(r"""
KERNEL __cluster_dims__(4, 1, 1) distributed_shared(int *out, float *sums, const int *x) {
  __shared__ int own[64], given[64], total;
  __shared__ float float_total;
  int i = threadIdx.x, next = (RANK + 1) % 4, fetched;
  own[i] = x[THREAD];
  if (i == 0) total = float_total = 0;
  sync_cluster();
  PTX("ld.shared::cluster.u32 %0, [%1];" : "=r"(fetched) : "r"(in_block(own + 63 - i, next)));
  int *remote = (int *)__cluster_map_shared_rank(given, next);
  remote[i] = own[i] + __isShared(remote) + 2 * __isClusterShared(remote);
  PTX("red.shared::cluster.add.u32 [%0], %1;" :: "r"(in_block(&total, 0)), "r"(own[i]));
  atomicAdd((float *)__cluster_map_shared_rank(&float_total, 3), own[i]);
  sync_cluster();
  out[2 * THREAD] = fetched, out[2 * THREAD + 1] = given[i];
  if (i == 0) sums[blockIdx.x] = total + 2 * float_total;
}""")
def distributed_shared(launch, rng):
    out, sums, x = np.zeros((3, 4, 64, 2), np.int32), np.zeros((3, 4), np.float32), integers(rng, -99, 99, 3, 4, 64)
    launch(12, 64, out, sums, x)
    np.testing.assert_array_equal(out[..., 0], np.roll(x, -1, 1)[..., ::-1])
    np.testing.assert_array_equal(out[..., 1], np.roll(x, 1, 1) + 2)
    np.testing.assert_array_equal(sums, np.outer(x.sum((1, 2)), [1, 0, 0, 2]))


@clusters.kernel(r"""
KERNEL __cluster_dims__(2, 1, 1) messages(int4 *out, const int4 *x) {
  __shared__ int4 own[32], stored[32], copied[32], summed[32];
  __shared__ int largest;
  __shared__ u64 barrier;
  int i = threadIdx.x, other = RANK ^ 1;
  int4 value = own[i] = summed[i] = x[THREAD];
  if (i == 0) largest = -999;
  prepare(&barrier, 2);
  publish();
  sync_cluster();
  unsigned remote = in_block(&barrier, other);
  PTX("st.async.weak.shared::cluster" COMPLETING ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
      :: "r"(in_block(stored + i, other)), "r"(remote), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
  PTX("red.async.relaxed.cluster.shared::cluster" COMPLETING ".max.s32 [%0], %2, [%1];"
      :: "r"(in_block(&largest, other)), "r"(remote), "r"(value.x));
  if (i == 0) {
    PTX("cp.async.bulk.shared::cluster.shared::cta" COMPLETING " [%0], [%2], 512, [%1];"
        :: "r"(in_block(copied, other)), "r"(remote), AT(own));
    PTX("cp.reduce.async.bulk.shared::cluster.shared::cta" COMPLETING ".add.s32 [%0], [%2], 512, [%1];"
        :: "r"(in_block(summed, other)), "r"(remote), AT(own));
    PTX("mbarrier.arrive.expect_tx.release.cluster.shared::cluster.b64 _, [%0], 1024;" :: "r"(remote));
    expect(&barrier, 512 + 128);
  }
  wait(&barrier, 0);
  out += 4 * THREAD;
  out[0] = stored[i], out[1] = copied[i], out[2] = summed[i], out[3] = {largest, largest, largest, largest};
  sync_cluster();
}""")
def messages(launch, rng):
    out, x = np.zeros((3, 2, 32, 4, 4), np.int32), integers(rng, -99, 99, 3, 2, 32, 4)
    launch(6, 32, out, x)
    other = x[:, ::-1]
    expected = np.broadcast_arrays(other, other, x + other, other[..., :1].max(2, keepdims=True))
    np.testing.assert_array_equal(out, np.stack(expected, -2))


@clusters.kernel(r"""
KERNEL __launch_bounds__(384, 1) shared_out_registers(float *out, const float *x) {
  if (threadIdx.x >= 256) {
    PTX("setmaxnreg.dec.sync.aligned.u32 40;" ::);
    return;
  }
  PTX("setmaxnreg.inc.sync.aligned.u32 232;" ::);
  float held[200];
  _Pragma("unroll") for (int i = 0; i < 200; i++) held[i] = ((const volatile float *)x)[i] + threadIdx.x;
  _Pragma("unroll") for (int i = 0; i < 200; i++) ((volatile float *)out)[200 * threadIdx.x + i] = held[199 - i];
}""")
def shared_out_registers(launch, rng):
    out, x = np.zeros((256, 200), np.float32), integers(rng, -99, 99, 200).astype(np.float32)
    launch(1, 384, out, x)
    np.testing.assert_array_equal(out, np.arange(256)[:, None] + x[::-1])


@blackwell.kernel(r"""
KERNEL stolen_blocks(int *visits, int *started) {
  __shared__ uint4 answer;
  __shared__ u64 barrier;
  prepare(&barrier, 1);
  atomicAdd(started, 1);
  uint3 block = blockIdx;
  for (int parity = 0, taken = 1; taken; parity ^= 1) {
    visits[block.x + gridDim.x * (block.y + gridDim.y * block.z)]++;
    publish();
    expect(&barrier, 16);
    PTX("clusterlaunchcontrol.try_cancel.async.shared::cta" COMPLETING ".b128 [%0], [%1];"
        :: AT(&answer), AT(&barrier));
    wait(&barrier, parity);
    PTX("{ .reg .b128 answer; .reg .pred p; ld.shared.b128 answer, [%4];"
        "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer; selp.u32 %3, 1, 0, p;"
        "clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {%0, %1, %2, _}, answer; }"
        : "=r"(block.x), "=r"(block.y), "=r"(block.z), "=r"(taken) : AT(&answer));
  }
}""")
def stolen_blocks(launch, rng):
    visits, started = np.zeros(30, np.int32), np.zeros(1, np.int32)
    launch((5, 3, 2), 1, visits, started)
    assert visits.tolist() == [1] * 30
    assert started[0] < 30


@blackwell.kernel(r"""
KERNEL cleared_and_masked(char *out) {
  __shared__ alignas(16) char staged[64];
  staged[threadIdx.x] = threadIdx.x;
  __syncthreads();
  if (threadIdx.x) return;
  PTX("st.bulk.weak.shared::cta [%0], 24, 0; fence.proxy.async;" :: AT(staged + 8));
  PTX("cp.async.bulk.global.shared::cta.bulk_group.cp_mask [%0], [%1], 64, 0x8F03;" :: "l"(out), AT(staged));
  finish_stores();
}""")
def cleared_and_masked(launch, rng):
    out, places = np.full(64, -1, np.int8), np.arange(64)
    launch(1, 64, out)
    staged = np.where((places >= 8) & (places < 32), 0, places)
    np.testing.assert_array_equal(out, np.where(0x8F03 >> places % 16 & 1, staged, -1))


@blackwell.kernel(r"""
KERNEL released(u64 *out) {
  PTX("st.async.release.gpu.global.u32 [%0 + 12], %1; pmevent 1;" :: "l"(out + threadIdx.x), "r"(threadIdx.x));
  PTX("red.async.release.gpu.global.add.u64 [%0], %1;" :: "l"(out), "l"(threadIdx.x * 0x100000001));
}""")
def released(launch, rng):
    out = np.zeros(41, np.uint64)
    launch(1, 40, out)
    assert out.tolist() == [sum(range(40)) * 0x100000001, *(thread << 32 for thread in range(40))]
