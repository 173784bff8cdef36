"""Shuffles, votes, and barriers that count."""

import numpy as np
from numpy.testing import assert_array_equal

from tests.mock.shader.corpus.family import Family, integers

family = Family()
LANES = np.arange(32)


@family.kernel("""
KERNEL shuffles(int *out, const int *x, int distance) {
  int value = x[THREAD];
  out += THREAD;
  out[0] = __shfl_sync(ALL_LANES, value, 5);
  out[32] = __shfl_sync(ALL_LANES, value, value);
  out[64] = __shfl_up_sync(ALL_LANES, value, distance);
  out[96] = __shfl_down_sync(ALL_LANES, value, distance, 8);
  out[128] = __shfl_xor_sync(ALL_LANES, value, 1);
  out[160] = __shfl_sync(ALL_LANES, value, 3, 4);
  out[192] = __shfl_up_sync(ALL_LANES, value, 2, 16);
}""")
def shuffles(launch, rng):
    out, x = np.zeros((7, 32), np.int32), integers(rng, 0, 999, 32)
    launch(1, 32, out, x, 3)
    up, down = LANES - 3 * (LANES >= 3), LANES + 3 * (LANES % 8 < 5)
    sources = [LANES * 0 + 5, x % 32, up, down, LANES ^ 1, LANES | 3, LANES - 2 * (LANES % 16 >= 2)]
    assert_array_equal(out, x[np.array(sources)])


@family.kernel("""
KERNEL warp_scan(double *x) {
  double sum = x[THREAD];
  for (int step = 1; step < warpSize; step *= 2) {
    double lower = __shfl_up_sync(ALL_LANES, sum, step);
    if (threadIdx.x % 32 >= step) sum += lower;
  }
  x[THREAD] = sum;
}""")
def warp_scan(launch, rng):
    x = integers(rng, -999, 999, 4, 32) / 4
    expected = x.cumsum(1)
    launch(2, 64, x)
    assert_array_equal(x, expected)


@family.kernel("""
KERNEL votes(uint4 *out, const int *x) {
  bool positive = x[THREAD] > 0;
  out[THREAD] = make_uint4(__ballot_sync(ALL_LANES, positive), __any_sync(ALL_LANES, positive) != 0,
                           __all_sync(ALL_LANES, positive) != 0, __activemask());
}""")
def votes(launch, rng):
    out, x = np.zeros((3, 32, 4), np.uint32), np.stack([integers(rng, low, low + 9, 32) for low in (-9, -4, 1)])
    launch(1, 96, out, x)
    for warp, positive in zip(out, x > 0, strict=True):
        assert (warp == [(positive << LANES).sum(), positive.any(), positive.all(), 2**32 - 1]).all()


@family.kernel("""
KERNEL compact(int *out, int *count, const int *x) {
  int lane = threadIdx.x % 32, value = x[THREAD], start = 0;
  unsigned keep = __ballot_sync(ALL_LANES, value % 3 == 0);
  if (value % 3) return;
  int leader = __ffs(keep) - 1;
  if (lane == leader) start = atomicAdd(count, __popc(keep));
  out[__shfl_sync(keep, start, leader) + __popc(keep & ((1u << lane) - 1))] = value;
}""")
def compact(launch, rng):
    out, count, x = np.zeros(192, np.int32), np.zeros(1, np.int32), integers(rng, 0, 999, 192)
    launch(2, 96, out, count, x)
    assert sorted(out[: count[0]]) == sorted(x[x % 3 == 0])


@family.kernel("""
KERNEL half_warps(int *x) {
  __shared__ int exchange[64];
  int value = x[THREAD];
  if (THREAD & 16) {
    for (int step = 8; step; step /= 2) value += __shfl_xor_sync(0xffff0000, value, step);
  } else {
    exchange[THREAD] = value;
    __syncwarp(0xffff);
    value = exchange[THREAD ^ 15];
  }
  x[THREAD] = value;
}""")
def half_warps(launch, rng):
    x = integers(rng, 0, 999, 2, 2, 16)
    expected = np.stack([x[:, 0, ::-1], x[:, 1].sum(1, keepdims=True).repeat(16, 1)], 1)
    launch(1, 64, x)
    assert_array_equal(x, expected)


@family.kernel("""
KERNEL counting_barriers(int *out, const int *x) {
  int count = __syncthreads_count(x[THREAD]), any = __syncthreads_or(x[THREAD]), all = __syncthreads_and(x[THREAD]);
  out[THREAD] = count * 4 + (any != 0) * 2 + (all != 0);
}""")
def counting_barriers(launch, rng):
    out, x = np.zeros((3, 80), np.int32), np.stack([integers(rng, *span, 80) for span in ((0, 1), (0, 2), (1, 9))])
    launch(3, 80, out, x)
    assert ((x != 0).sum(1) * 4 + x.any(1) * 2 + x.all(1) == out.T).all()
