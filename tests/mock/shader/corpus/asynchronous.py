"""mbarriers, bulk copies and clusters, in inline PTX."""

import numpy as np

from tests.mock.shader.corpus.family import Family, bfloat16, integers

MBARRIER = r"""
typedef unsigned long long u64;
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
#define AT(pointer) "r"(address(pointer))
#define HELPER __device__ __forceinline__
HELPER unsigned address(const volatile void *shared) { return __cvta_generic_to_shared((void *)shared); }
HELPER void init(u64 *barrier, int count) { PTX("mbarrier.init.shared.b64 [%0], %1;" :: AT(barrier), "r"(count)); }
HELPER u64 arrive(u64 *barrier) {
  u64 token;
  PTX("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(token) : AT(barrier));
  return token;
}
#define TEST(how, barrier, ...) [&] { int over; \
  PTX("{ .reg .pred p; mbarrier." how ".shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" \
      : "=r"(over) : AT(barrier), __VA_ARGS__); return over; }()
#if __CUDA_ARCH__ >= 900
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif
HELPER void wait(u64 *barrier, int parity) { while (!TEST(POLL ".parity", barrier, "r"(parity))); }
HELPER void wait_for(u64 *barrier, u64 token) { while (!TEST(POLL, barrier, "l"(token))); }
HELPER void prepare(u64 *barrier, int count) {
  if (threadIdx.x == 0) init(barrier, count);
  __syncthreads();
}
"""

BULK = r"""
#define COMPLETING ".mbarrier::complete_tx::bytes"
HELPER void expect(u64 *barrier, int bytes) {
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: AT(barrier), "r"(bytes));
}
HELPER void publish() {
  PTX("fence.proxy.async;" ::);
  __syncthreads();
}
HELPER void finish_stores() { PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::); }
HELPER void sync_cluster() { PTX("barrier.cluster.arrive; barrier.cluster.wait;" ::); }
#define SPECIAL(name) [] { unsigned value; asm("mov.u32 %0, %%" name ";" : "=r"(value)); return value; }()
#define RANK SPECIAL("cluster_ctarank")
HELPER unsigned in_block(const volatile void *shared, int rank) {
  unsigned remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : AT(shared), "r"(rank));
  return remote;
}
"""

mbarriers = Family(MBARRIER, minimum_sm=80)
bulk = Family(MBARRIER + BULK, minimum_sm=90)


@mbarriers.kernel(r"""
KERNEL ring(int *out, const int *x, int rounds) {
  __shared__ u64 full[2], empty[2];
  __shared__ int slots[2][32];
  int lane = threadIdx.x % 32, total = 0;
  if (threadIdx.x < 2) init(full + lane, 32), init(empty + lane, 64);
  __syncthreads();
  for (int i = 0; i < rounds; i++) {
    int slot = i % 2, parity = i / 2 % 2;
    if (threadIdx.x >= 64) {
      wait(empty + slot, !parity);
      slots[slot][lane] = x[32 * i + lane];
      arrive(full + slot);
    } else {
      wait(full + slot, parity);
      total += (i + 1) * slots[slot][31 - lane];
      arrive(empty + slot);
    }
  }
  if (threadIdx.x < 64) out[threadIdx.x] = total;
}""")
def ring(launch, rng):
    out, x = np.zeros((2, 32), np.int32), integers(rng, -99, 99, 9, 32)
    launch(1, 96, out, x, len(x))
    np.testing.assert_array_equal(out, [np.arange(1, 10) @ x[:, ::-1]] * 2)


@mbarriers.kernel(r"""
KERNEL dropping_out(int *out) {
  __shared__ u64 barrier;
  __shared__ int counts[8];
  if (threadIdx.x < 8) counts[threadIdx.x] = 0;
  prepare(&barrier, 64);
  for (int round = 0;; round++) {
    u64 token;
    atomicAdd(counts + round, 1);
    if (round == threadIdx.x % 8) {
      PTX("mbarrier.arrive_drop.shared.b64 %0, [%1];" : "=l"(token) : AT(&barrier));
      return;
    }
    PTX("mbarrier.arrive.b64 %0, [%1];" : "=l"(token) : "l"(&barrier));
    wait_for(&barrier, token);
    if (threadIdx.x == 7) out[round] = counts[round];
  }
}""")
def dropping_out(launch, rng):
    out = np.zeros(7, np.int32)
    launch(1, 64, out)
    np.testing.assert_array_equal(out, 64 - 8 * np.arange(7))


@mbarriers.kernel(r"""
KERNEL counting_down(int *out) {
  __shared__ u64 barrier;
  u64 token;
  prepare(&barrier, 97);
  PTX("mbarrier.arrive.noComplete.shared.b64 %0, [%1], 3;" : "=l"(token) : AT(&barrier));
  PTX("mbarrier.pending_count.b64 %0, %1;" : "=r"(out[threadIdx.x]) : "l"(token));
  __syncthreads();
  if (threadIdx.x) return;
  out[32] = TEST("test_wait", &barrier, "l"(token));
  arrive(&barrier);
  out[33] = TEST("test_wait", &barrier, "l"(token));
  PTX("mbarrier.inval.shared.b64 [%0];" :: AT(&barrier));
}""")
def counting_down(launch, rng):
    out = np.zeros(34, np.int32)
    launch(1, 32, out)
    assert out.tolist() == [*range(97, 1, -3), 0, 1]


@mbarriers.kernel(r"""
KERNEL arriving_copies(int *out, const int *x) {
  __shared__ u64 barriers[2];
  __shared__ int staged[128];
  int i = threadIdx.x;
  prepare(barriers, 64);
  prepare(barriers + 1, 64);
  PTX("cp.async.ca.shared.global [%0], [%1], 4;" :: AT(staged + i), "l"(x + i));
  PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: AT(barriers));
  PTX("cp.async.ca.shared.global [%0], [%1], 4;" :: AT(staged + 64 + i), "l"(x + 64 + i));
  PTX("cp.async.mbarrier.arrive.shared.b64 [%0];" :: AT(barriers + 1));
  wait(barriers, 0);
  out[64 + i] = staged[63 - i];
  wait_for(barriers + 1, arrive(barriers + 1));
  out[i] = staged[127 - i];
}""")
def arriving_copies(launch, rng):
    out, x = np.zeros(128, np.int32), integers(rng, -99, 99, 128)
    launch(1, 64, out, x)
    np.testing.assert_array_equal(out, x[::-1])


@bulk.kernel(r"""
KERNEL transactions(int *out) {
  __shared__ u64 barrier;
  prepare(&barrier, 5);
#define THEN(instruction, phase) \
  PTX("mbarrier." instruction ";" :: AT(&barrier)); *out++ = TEST("test_wait.parity", &barrier, "r"(phase));
  THEN("complete_tx.shared.b64 [%0], 24", 0)
  THEN("arrive.shared.b64 _, [%0], 3", 0)
  THEN("arrive_drop.expect_tx.shared.b64 _, [%0], 40", 0)
  THEN("arrive.expect_tx.shared.b64 _, [%0], 8", 0)
  THEN("expect_tx.shared.b64 [%0], 6", 0)
  THEN("complete_tx.shared.b64 [%0], 30", 0)
  THEN("arrive_drop.shared.b64 _, [%0], 3", 1)
  THEN("arrive.shared.b64 _, [%0]", 1)
  THEN("arrive.shared.b64 _, [%0]", 0)
  PTX("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 1, 1000; selp.u32 %0, 1, 0, p; }"
      : "=r"(*out) : AT(&barrier));
}""")
def transactions(launch, rng):
    out = np.full(10, -1, np.int32)
    launch(1, 1, out)
    assert out.tolist() == [0, 0, 0, 0, 0, 1, 0, 1, 1, 0]


@bulk.kernel(r"""
KERNEL through_shared(int *out, const int *x, int bytes) {
  __shared__ alignas(16) int staged[3][1024];
  __shared__ u64 barrier;
  int i = threadIdx.x;
  prepare(&barrier, 3);
  publish();
  if (i < 3) {  // a uniform instruction, which the compiler repeats for each lane
    PTX("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(x), "r"(bytes));
    PTX("cp.async.bulk.shared::cta.global" COMPLETING " [%0], [%1], %2, [%3];"
        :: AT(staged[i]), "l"(x + 1024 * i), "r"(bytes), AT(&barrier));
    expect(&barrier, bytes);
  }
  wait(&barrier, 0);
  for (int j = 0; j < 3; j++) staged[j][i] += j;
  publish();
  if (i >= 3) return;
  PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      :: "l"(out + 1024 * i), AT(staged[2 - i]), "r"(bytes));
  finish_stores();
}""")
def through_shared(launch, rng):
    out, x = np.zeros((3, 1024), np.int32), integers(rng, -99, 99, 3, 1024)
    launch(1, 64, out, x, 4 * 1004)
    x[:, :64] += np.arange(3, dtype=np.int32)[:, None]
    x[:, 1004:] = 0
    np.testing.assert_array_equal(out, x[::-1])


OPERATIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "inc": lambda old, value: np.where(old >= value, 0, old + 1),
    "dec": lambda old, value: np.where((old == 0) | (old > value), value, old - 1),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
TYPES = {"u32": "u4", "s32": "i4", "u64": "u8", "s64": "i8", "b32": "u4", "b64": "u8"}
TYPES |= {"f16": "f2", "bf16": bfloat16, "f32": "f4", "f64": "f8"}
REDUCTIONS = [
    *(f"add.{name}" for name in ("u32", "s32", "u64", "noftz.f16", "noftz.bf16", "f32", "f64")),
    *(f"{which}.{name}" for which in ("min", "max") for name in ("u32", "s32", "u64", "s64", "f16", "bf16")),
    *("inc.u32", "dec.u32", "and.b32", "or.b64", "xor.b32"),
]


@bulk.kernel(
    r"""
#define REDUCE(how) \
  PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group." how " [%0], [%1], 128;" :: "l"(out), AT(staged))
KERNEL bulk_reductions(int *out, const int *x, int which) {
  __shared__ alignas(16) int staged[32];
  staged[threadIdx.x] = x[threadIdx.x];
  publish();
  if (threadIdx.x) return;
"""
    + "".join(f'  if (which == {number}) REDUCE("{how}");\n' for number, how in enumerate(REDUCTIONS))
    + "  finish_stores();\n}"
)
def bulk_reductions(launch, rng):
    for number, how in enumerate(REDUCTIONS):
        dtype = np.dtype(TYPES[how.split(".")[-1]])
        old, x = (rng.integers(-8, 8, (2, 128 // dtype.itemsize)) * (1 if dtype.kind in "iu" else 0.3)).astype(dtype)
        out = old.copy()
        launch(1, 32, out.view(np.int32), x.view(np.int32), number)
        np.testing.assert_array_equal(out, OPERATIONS[how.split(".")[0]](old, x), how)
