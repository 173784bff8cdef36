"""What CUDA programs take for granted beyond the core language works on both vendors."""

import numpy as np
import pytest

import hcq

GROUPS = """
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_pipeline.h>
namespace cg = cooperative_groups;

__device__ int sum(cg::thread_group group, int *scratch, int value) {
  scratch[group.thread_rank()] = value;
  group.sync();
  int total = 0;
  for (int i = 0; i < group.size(); i++) total += scratch[i];
  group.sync();
  return total;
}

__global__ void groups(int (*out)[64], const int *x) {
  __shared__ int scratch[64];
  cg::thread_block block = cg::this_thread_block();
  int i = block.thread_rank();
  cg::memcpy_async(block, scratch, x, sizeof scratch);
  cg::wait(block);
  int value = scratch[i];
  cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);
  auto eight = cg::tiled_partition<8>(warp);
  out[0][i] = sum(block, scratch, value);
  out[1][i] = sum(cg::tiled_partition(block, 16), scratch + i / 16 * 16, value);
  out[2][i] = cg::reduce(warp, value, cg::greater<int>());
  out[3][i] = cg::exclusive_scan(eight, value);
  out[4][i] = eight.ballot(value & 1) + 256 * eight.meta_group_rank();
  out[5][i] = cg::reduce(cg::binary_partition(warp, value & 1), value, cg::plus<int>());
}

__global__ void keep_positive(int *out, int *count, const int *x) {
  int value = x[cg::this_grid().thread_rank()];
  if (value <= 0) return;
  auto active = cg::coalesced_threads();
  int first;
  if (active.thread_rank() == 0) first = atomicAdd(count, active.size());
  out[active.shfl(first, 0) + active.thread_rank()] = value;
}

__device__ int broadcast(int value) { return __shfl_sync(~0u, value, 0); }
__global__ void take_tickets(int *out, int *count) {
  int ticket;
  if (threadIdx.x % 32 == 0) ticket = atomicAdd(count, 1);
  out[threadIdx.x] = broadcast(ticket);
}

__global__ void staged(int *out, const int *x) {
  __shared__ __align__(16) int stage[128];
  __pipeline_memcpy_async(stage + 4 * threadIdx.x, x + 4 * threadIdx.x, 16, 4);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
  for (int i = threadIdx.x; i < 128; i += 32) out[i] = stage[127 - i];
}
"""

LIBRARY = """
#include <array>
#include <bit>
#include <cuComplex.h>
#include <cuda/atomic>
#include <cuda/std/limits>
#include <cuda_fp16.h>
#include <iostream>
#include <numbers>
#include <tuple>
#include <type_traits>
#include <utility>

static_assert(std::is_convertible<__half, float>::value && !std::is_convertible_v<int *, float>);
static_assert(std::is_same_v<std::make_unsigned_t<std::decay_t<const short &>>, uint_least16_t>);
static_assert(cuda::std::numeric_limits<float>::is_iec559);

template <int... Digits> __device__ int spell(std::integer_sequence<int, Digits...>) {
  int number = 0;
  ((number = number * 10 + Digits), ...);
  return number;
}
__device__ std::tuple<int, float> split(float x) { return std::make_tuple(int(x), x - int(x)); }

__global__ void standard(float *out, float x) {
  auto [whole, fraction] = split(x);
  std::array<float, 3> parts{};
  std::tie(parts.front(), parts.back()) = split(2 * x);
  for (float part : parts) *out++ = part;
  for (float value : {float(whole), std::min({x, fraction, 9.f}), std::numbers::pi_v<float>}) *out++ = value;
  *out++ = std::popcount(std::bit_cast<uint32_t>(x));
  *out++ = spell(std::make_integer_sequence<int, 4>());
  *out++ = CUDART_MAX_NORMAL_FP16;
  float sides[] = {2, 3, 6};
  *out++ = scalblnf(normf(3, sides), whole);
}

__global__ void atomics(int *counts, double *sum) {
  cuda::atomic_ref<int, cuda::thread_scope_device>(counts[0]).fetch_sub(threadIdx.x, cuda::memory_order_relaxed);
  cuda::atomic_ref<int, cuda::thread_scope_block>(counts[1]).fetch_min(3 - int(threadIdx.x));
  cuda::atomic_ref<int> even(counts[2]);
  for (int seen = even.load(); !even.compare_exchange_weak(seen, seen + 2);) {}
  cuda::atomic_ref<double>(*sum) += 0.5;
}

__global__ void quotient(cuDoubleComplex *z) { z[0] = cuCfma(z[0], z[1], cuConj(cuCdiv(z[0], z[1]))); }

struct Shape {
  __device__ virtual float area() const = 0;
  __device__ virtual ~Shape() {}
};
struct Square : Shape {
  float side;
  __device__ float area() const override { return side * side; }
};
struct Point : Shape {
  __device__ float area() const override { return 0; }
};
__device__ __noinline__ float measure(const Shape &shape) { return shape.area(); }
__global__ void areas(float *out) {
  Square square;
  square.side = threadIdx.x;
  out[threadIdx.x] = threadIdx.x % 2 ? measure(square) : measure(Point());
}
"""


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.slow
def test_groups_of_a_block_and_of_a_warp(gpu, rng):
    x = rng.integers(0, 99, 64, np.int32)
    out = gpu.zeros((6, 64), np.int32)
    hcq.Kernel(GROUPS, "groups")[1, (4, 16)](out, gpu.array(x))
    warps, eights = x.reshape(2, 32), x.reshape(8, 8)
    assert out.numpy().tolist() == [
        [x.sum()] * 64,
        x.reshape(4, 16).sum(1).repeat(16).tolist(),
        warps.max(1).repeat(32).tolist(),
        (eights.cumsum(1).ravel() - x).tolist(),
        (eights % 2 @ 2 ** np.arange(8) + np.arange(8) % 4 * 256).repeat(8).tolist(),
        [warp[warp % 2 == value % 2].sum() for warp in warps for value in warp],
    ]


@pytest.mark.slow
def test_coalesced_threads_share_one_atomic(gpu, rng):
    x = rng.integers(-50, 50, 210, np.int32)
    out, count = gpu.zeros(210, np.int32), gpu.zeros(1, np.int32)
    hcq.Kernel(GROUPS, "keep_positive")[3, 70](out, count, gpu.array(x))
    assert sorted(out.numpy()[: count.numpy()[0]]) == sorted(x[x > 0])


@pytest.mark.slow
def test_lanes_that_only_receive_from_a_shuffle_need_not_set_their_value(gpu):
    out, count = gpu.zeros(64, np.int32), gpu.zeros(1, np.int32)
    hcq.Kernel(GROUPS, "take_tickets")[1, 64](out, count)
    assert (sorted(out.numpy()), count.numpy().tolist()) == ([0] * 32 + [1] * 32, [2])


@pytest.mark.slow
def test_an_asynchronous_copy_fills_its_tail_with_zeros(gpu):
    x = np.arange(128, dtype=np.int32)
    out = gpu.empty(128, np.int32)
    hcq.Kernel(GROUPS, "staged")[1, 32](out, gpu.array(x))
    assert out.numpy().tolist() == (x * (x % 4 < 3))[::-1].tolist()


@pytest.mark.slow
def test_the_standard_library(gpu):
    out = gpu.zeros(10, np.float32)
    hcq.Kernel(LIBRARY, "standard")[1, 1](out, 2.75)
    assert out.numpy().tolist() == pytest.approx([5, 0, 0.5, 2, 0.75, np.pi, 3, 123, 65504, 28])


@pytest.mark.slow
def test_atomic_references(gpu):
    counts, total = gpu.zeros(3, np.int32), gpu.zeros(1, np.float64)
    hcq.Kernel(LIBRARY, "atomics")[1, 50](counts, total)
    assert (counts.numpy().tolist(), total.numpy().tolist()) == ([-1225, -46, 100], [25])


@pytest.mark.slow
def test_complex_numbers(gpu):
    a, b = 1 + 2j, 3 - 5j
    z = gpu.array(np.array([a, b]).view(np.float64))
    hcq.Kernel(LIBRARY, "quotient")[1, 1](z)
    assert z.numpy().view(complex)[0] == pytest.approx(a * b + (a / b).conjugate())


@pytest.mark.slow
def test_a_virtual_destructor_needs_no_heap(gpu):
    out = gpu.zeros(6, np.float32)
    hcq.Kernel(LIBRARY, "areas")[1, 6](out)
    assert out.numpy().tolist() == [0, 1, 0, 9, 0, 25]


def test_a_source_may_define_its_own_fixed_width_integers(gpu):
    source = """
    typedef long long int int64_t;
    typedef unsigned long long uint64_t;  // as atomicAdd wants it
    typedef unsigned int uint32_t;
    __global__ void add(uint64_t *total, int64_t step) { atomicAdd(total, std::uint64_t(step)); }"""
    total = gpu.zeros(1, np.uint64)
    hcq.Kernel(source, "add")[1, 3](total, 1 << 40)
    assert total.numpy().tolist() == [3 << 40]


def test_an_abstract_class_whose_table_is_kept_links(gpu):
    source = """
    struct Base {
      __device__ Base() { asm volatile("" ::: "memory"); }
      __device__ virtual int value() = 0;
    };
    struct Seven : Base { __device__ int value() override { return 7; } };
    __device__ __noinline__ int ask(Base *base) { return base->value(); }
    __global__ void make(int *out) { *out = ask(new (out + 2) Seven); }"""
    out = gpu.zeros(4, np.int32)
    hcq.Kernel(source, "make")[1, 1](out)
    assert out.numpy()[0] == 7
