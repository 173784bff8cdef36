"""Vector accesses, every address space, and atomics."""

import numpy as np
from numpy.testing import assert_array_equal

from tests.mock.shader.corpus.family import Family, integers, normal

family = Family("""
template <class T> __device__ void update(T *cells, T value) {
  atomicAdd(cells, value);
  atomicMin(cells + 1, value);
  atomicMax(cells + 2, value);
  atomicAnd(cells + 3, value | 0xf0);
  atomicOr(cells + 4, value & 0xf0f);
  atomicXor(cells + 5, value);
}""")


def updated(cells, values):
    operations = (np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
    operands = (values, values, values, values | 0xF0, values & 0xF0F, values)
    return [f.reduce(x, dtype=x.dtype, initial=cell) for f, x, cell in zip(operations, operands, cells, strict=True)]


@family.kernel("""
KERNEL vectors(float4 *quads, double2 *pairs, uchar4 *pixels, short2 *samples) {
  float4 q = quads[THREAD];
  double2 p = pairs[THREAD];
  uchar4 c = pixels[THREAD];
  short2 s = samples[THREAD];
  quads[THREAD] = make_float4(q.w, q.z, q.y, q.x);
  pairs[THREAD] = make_double2(p.y, p.x);
  pixels[THREAD] = make_uchar4(c.w, c.z, c.y, c.x);
  samples[THREAD] = make_short2(s.y, s.x);
}""")
def vectors(launch, rng):
    shapes = ((np.float32, 4), (np.float64, 2), (np.uint8, 4), (np.int16, 2))
    arrays = [integers(rng, -999, 999, 40, width).astype(dtype) for dtype, width in shapes]
    expected = [array[:, ::-1].tolist() for array in arrays]
    launch(1, 40, *arrays)
    assert [array.tolist() for array in arrays] == expected


@family.kernel("""
struct Record { int8_t tag; uint16_t count; float weight; long long key; };
KERNEL records(Record *all, int8_t tag, double scale) {
  Record record = all[THREAD];
  record.key += record.tag * record.count;
  record.weight *= scale;
  record.tag = tag;
  all[THREAD] = record;
}""")
def records(launch, rng):
    table = np.zeros(33, np.dtype([("tag", "i1"), ("count", "u2"), ("weight", "f4"), ("key", "i8")], align=True))
    for name in table.dtype.names:
        table[name] = integers(rng, -99, 99, 33)
    expected = [(-5, count, weight / 2, key + tag * count) for tag, count, weight, key in table.tolist()]
    launch(1, 33, table.view(np.uint8), -5, 0.5)
    assert table.tolist() == expected


@family.kernel("""
KERNEL private_sort(int16_t *x, int n) {
  int16_t sorted[80];
  for (int j = 0; j < n; j++) {
    int16_t value = x[THREAD * n + j];
    int place = j;
    for (; place && sorted[place - 1] > value; place--) sorted[place] = sorted[place - 1];
    sorted[place] = value;
  }
  for (int j = 0; j < n; j++) x[THREAD * n + j] = sorted[j];
}""")
def private_sort(launch, rng):
    x = integers(rng, -999, 999, 80, 21, dtype=np.int16)
    expected = np.sort(x)
    launch(2, 40, x, 21)
    assert_array_equal(x, expected)


@family.kernel("""
__constant__ int primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};
__constant__ int8_t signs[4] = {1, -1, -2, 2};
__device__ double weights[3] = {0.5, 1.5, 2.5};
KERNEL tables(double *out, int which) {
  out[THREAD] = primes[THREAD % 8] * signs[THREAD % 4] * weights[THREAD % 3] + primes[which] * signs[blockIdx.x];
}""")
def tables(launch, rng):
    out = np.zeros(48)
    launch(2, 24, out, 5)
    products = np.tile([2, -3, -10, 14, 11, -13, -34, 38], 6) * np.tile([0.5, 1.5, 2.5], 16)
    assert_array_equal(out, products + np.repeat([13, -13], 24))


@family.kernel("""
__device__ __noinline__ void accumulate(int *cells, int n) { for (int j = 1; j < n; j++) cells[j] += cells[j - 1]; }
KERNEL generic_pointers(int *x, int n) {
  __shared__ int common[48 * 6];
  int own[6], *mine = x + THREAD * n, *cells = THREAD % 3 == 0 ? own : THREAD % 3 == 1 ? common + THREAD * n : mine;
  for (int j = 0; j < n; j++) cells[j] = mine[j];
  accumulate(cells, n);
  for (int j = 0; j < n; j++) mine[j] = cells[j];
}""")
def generic_pointers(launch, rng):
    x = integers(rng, -99, 99, 48, 6)
    expected = x.cumsum(1)
    launch(1, 48, x, 6)
    assert_array_equal(x, expected)


@family.kernel("""
KERNEL histogram(unsigned *counts, const uint8_t *x, int n) {
  __shared__ unsigned bins[256];
  bins[threadIdx.x] = 0;
  __syncthreads();
  for (int i = THREAD; i < n; i += gridDim.x * blockDim.x) atomicAdd(bins + x[i], 1);
  __syncthreads();
  atomicAdd(counts + threadIdx.x, bins[threadIdx.x]);
}""")
def histogram(launch, rng):
    counts, x = np.zeros(256, np.uint32), integers(rng, 0, 256, 3000, dtype=np.uint8)
    launch(2, 256, counts, x, 3000)
    assert_array_equal(counts, np.bincount(x, minlength=256))


@family.kernel("""
KERNEL global_atomics(int *narrow, unsigned long long *wide, const long long *x) {
  update(narrow, (int)x[THREAD]);
  update(wide, (unsigned long long)x[THREAD]);
}""")
def global_atomics(launch, rng):
    narrow, wide = integers(rng, 0, 999, 6), integers(rng, 0, 2**63, 6, dtype=np.uint64)
    x = integers(rng, -(2**62), 2**62, 100, dtype=np.int64)
    expected = updated(narrow, x.astype(np.int32)), updated(wide, x.astype(np.uint64))
    launch(2, 50, narrow, wide, x)
    assert (narrow.tolist(), wide.tolist()) == expected


@family.kernel("""
KERNEL shared_atomics(unsigned *narrow, unsigned long long *wide, const long long *x) {
  __shared__ unsigned small[6];
  __shared__ unsigned long long large[6];
  if (THREAD < 6) small[THREAD] = narrow[THREAD], large[THREAD] = wide[THREAD];
  __syncthreads();
  update(small, (unsigned)x[THREAD]);
  update(large, (unsigned long long)x[THREAD]);
  __syncthreads();
  if (THREAD < 6) narrow[THREAD] = small[THREAD], wide[THREAD] = large[THREAD];
}""")
def shared_atomics(launch, rng):
    narrow, wide = integers(rng, 0, 2**31, 6, dtype=np.uint32), integers(rng, 0, 2**63, 6, dtype=np.uint64)
    x = integers(rng, -(2**62), 2**62, 100, dtype=np.int64)
    expected = updated(narrow, x.astype(np.uint32)), updated(wide, x.astype(np.uint64))
    launch(1, 100, narrow, wide, x)
    assert (narrow.tolist(), wide.tolist()) == expected


@family.kernel("""
KERNEL float_atomics(float *single, double *twice, const float *x) {
  __shared__ float partial;
  if (threadIdx.x == 0) partial = 0;
  __syncthreads();
  atomicAdd(THREAD % 2 ? &partial : single, x[THREAD]);
  atomicAdd(twice, (double)x[THREAD]);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(single + 1, partial);
}""")
def float_atomics(launch, rng):
    single, twice, x = np.zeros(2, np.float32), np.zeros(1), np.rint(normal(rng, 128) * 64) / 8
    launch(2, 64, single, twice, x)
    assert (single.tolist(), twice[0]) == ([x[::2].sum(), x[1::2].sum()], x.sum())


@family.kernel("""
KERNEL tickets(unsigned *counters, unsigned *drawn, unsigned *swapped) {
  drawn[THREAD] = atomicAdd(counters, 1);
  swapped[THREAD] = atomicExch(counters + 1, THREAD + 1);
  atomicInc(counters + 2, 6);
  atomicDec(counters + 3, 6);
  atomicSub(counters + 4, 2);
}""")
def tickets(launch, rng):
    counters, drawn, swapped = np.uint32([0, 0, 0, 0, 500]), np.zeros(90, np.uint32), np.zeros(90, np.uint32)
    launch(2, 45, counters, drawn, swapped)
    assert sorted(drawn) == list(range(90))
    assert sorted([*swapped, counters[1]]) == list(range(91))
    assert counters[2:].tolist() == [90 % 7, -90 % 7, 320]


@family.kernel("""
KERNEL hash_set(unsigned long long *slots, const unsigned long long *keys, unsigned size) {
  unsigned long long key = keys[THREAD];
  for (unsigned slot = key * 0x9e3779b97f4a7c15 >> 40;; slot++) {
    unsigned long long found = atomicCAS(slots + slot % size, 0ull, key);
    if (found == 0 || found == key) return;
  }
}""")
def hash_set(launch, rng):
    slots, keys = np.zeros(101, np.uint64), integers(rng, 1, 90, 128, dtype=np.uint64) << 30
    launch(2, 64, slots, keys, 101)
    assert_array_equal(np.sort(slots[slots != 0]), np.unique(keys))


@family.kernel("""
KERNEL last_block_sums(volatile int *partial, unsigned *finished) {
  if (threadIdx.x) return;
  partial[blockIdx.x + 1] = blockIdx.x * blockIdx.x;
  __threadfence();
  if (atomicAdd(finished, 1) != gridDim.x - 1) return;
  __threadfence();
  for (int block = 1; block <= gridDim.x; block++) partial[0] = partial[0] + partial[block];
}""")
def last_block_sums(launch, rng):
    partial = np.zeros(10, np.int32)
    launch(9, 32, partial, np.zeros(1, np.uint32))
    assert partial[0] == sum(block**2 for block in range(9))
