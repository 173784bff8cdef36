"""Divergence, switches and calls."""

import math

import numpy as np
from numpy.testing import assert_array_equal

from tests.mock.shader.corpus.family import Family, integers

family = Family()


@family.kernel("""
KERNEL collatz(int *steps) {
  int count = 0;
  for (unsigned long long value = THREAD + 1; value != 1; count++) value = value & 1 ? 3 * value + 1 : value / 2;
  steps[THREAD] = count;
}""")
def collatz(launch, rng):
    def count(value):
        return 0 if value == 1 else 1 + count(3 * value + 1 if value % 2 else value // 2)

    steps = np.zeros(100, np.int32)
    launch(2, 50, steps)
    assert steps.tolist() == [count(value + 1) for value in range(100)]


@family.kernel("""
KERNEL euclid(unsigned *x, const unsigned *y) {
  unsigned a = x[THREAD], b = y[THREAD];
  while (b) {
    unsigned rest = a % b;
    a = b;
    b = rest;
  }
  x[THREAD] = a;
}""")
def euclid(launch, rng):
    x, y = integers(rng, 0, 10**6, 2, 128, dtype=np.uint32) * 6
    expected = np.gcd(x, y)
    launch(1, 128, x, y)
    assert_array_equal(x, expected)


@family.kernel("""
KERNEL nested_exits(int *out, const int *table, int n) {
  int total = 0;
  for (int row = 0; row < n; row++) {
    if (table[row] == THREAD % 16) continue;
    for (int column = 0; column < table[row]; column++) {
      int value = table[(row + column + THREAD) % n];
      if (value == 3) break;
      if (value + total % 7 == 20) goto done;
      total += value;
    }
  }
  total = -total;
done:
  __syncthreads();
  out[THREAD] = total;
}""")
def nested_exits(launch, rng):
    out, table = np.zeros(96, np.int32), integers(rng, 0, 16, 23)

    def walk(thread, total=0):
        for row in np.flatnonzero(table != thread % 16):
            for value in np.roll(table, -row - thread)[: table[row]]:
                if value == 3:
                    break
                if value + total % 7 == 20:
                    return total
                total += value
        return -total

    launch(1, 96, out, table, 23)
    assert out.tolist() == [walk(thread) for thread in range(96)]


@family.kernel("""
KERNEL bytecode(unsigned *state, const uint8_t *program, int stride) {
  unsigned value = state[THREAD];
  for (int step = 0; step < 12; step++) switch (program[THREAD * stride + step]) {
    case 0: value += 17; break;
    case 1: value *= value; break;
    case 2: value ^= value >> 3;
    case 3: value -= step; break;
    case 4: value /= step + 1; break;
    case 5: value = __popc(value) + program[value % 12]; break;
    case 6: state[THREAD] = value; return;
    case 7: value = ~value; break;
    case 8: value <<= step; break;
    default: value |= 64;
  }
  state[THREAD] = value + 1;
}""")
def bytecode(launch, rng):
    program = integers(rng, 0, 12, 64 * 12, dtype=np.uint8)
    operations = {
        0: lambda value, step: value + 17,
        1: lambda value, step: value * value,
        2: lambda value, step: (value ^ value >> 3) - step,
        3: lambda value, step: value - step,
        4: lambda value, step: value // (step + 1),
        5: lambda value, step: value.bit_count() + int(program[value % 12]),
        7: lambda value, step: ~value,
        8: lambda value, step: value << step,
    }

    def interpret(value, codes):
        for step, code in enumerate(codes):
            if code == 6:
                return value
            value = operations.get(code, lambda value, step: value | 64)(value, step) % 2**32
        return (value + 1) % 2**32

    for stride in (12, 0):
        state = np.arange(64, dtype=np.uint32)
        launch(1, 64, state, program, stride)
        assert state.tolist() == [interpret(thread, program[thread * stride :][:12]) for thread in range(64)]


@family.kernel("""
struct Division { long long quotient; int rest; };
__device__ __noinline__ Division divide(long long a, int b) { return {a / b, (int)(a % b)}; }
__device__ __noinline__ void add_digits(int *sum, long long value, int base) {
  while (value) {
    Division step = divide(value, base);
    *sum += step.rest;
    value = step.quotient;
  }
}
KERNEL nested_calls(int *out, const long long *x) {
  int sum = 0;
  if (THREAD % 3) add_digits(&sum, x[THREAD], 10);
  else add_digits(&sum, x[THREAD], 2);
  out[THREAD] = sum;
}""")
def nested_calls(launch, rng):
    out, x = np.zeros(40, np.int32), integers(rng, 0, 2**50, 40, dtype=np.int64)
    launch(1, 40, out, x)
    assert out.tolist() == [sum(map(int, str(v))) if i % 3 else v.bit_count() for i, v in enumerate(x.tolist())]


@family.kernel("""
__device__ __noinline__ int choose(int n, int k) {
  return k == 0 || k == n ? 1 : choose(n - 1, k - 1) + choose(n - 1, k);
}
KERNEL recursion(int *out) { out[THREAD] = choose(blockIdx.x + 5, threadIdx.x); }""")
def recursion(launch, rng):
    out = np.zeros((3, 6), np.int32)
    launch(3, 6, out)
    assert out.tolist() == [[math.comb(n, k) for k in range(6)] for n in (5, 6, 7)]


@family.kernel("""
__device__ int twice(int x) { return 2 * x; }
__device__ int square(int x) { return x * x; }
__device__ int negate(int x) { return -x; }
__device__ int (*functions[])(int) = {twice, square, negate};
KERNEL function_pointers(int *x, int last) { x[THREAD] = functions[last](functions[THREAD % 3](x[THREAD])); }""")
def function_pointers(launch, rng):
    x = integers(rng, -99, 99, 64)
    expected = -np.choose(np.arange(64) % 3, [2 * x, x * x, -x])
    launch(1, 64, x, 2)
    assert_array_equal(x, expected)


@family.kernel("""
KERNEL binary_search(int *out, const float *sorted, const float *keys, int n) {
  int low = 0, high = n;
  while (low < high) {
    int middle = (low + high) / 2;
    if (sorted[middle] < keys[THREAD]) low = middle + 1;
    else high = middle;
  }
  out[THREAD] = low;
}""")
def binary_search(launch, rng):
    out, ordered, keys = np.zeros(96, np.int32), np.sort(rng.random(777, np.float32)), rng.random(96, np.float32)
    launch(3, 32, out, ordered, keys, 777)
    assert_array_equal(out, np.searchsorted(ordered, keys))


@family.kernel("""
KERNEL barrier_after_returns(int *out, int n) {
  __shared__ int values[128];
  if (threadIdx.x >= n) return;
  values[threadIdx.x] = threadIdx.x * 3;
  __syncthreads();
  out[threadIdx.x] = values[n - 1 - threadIdx.x];
}""")
def barrier_after_returns(launch, rng):
    out = np.zeros(70, np.int32)
    launch(1, 128, out, 70)
    assert_array_equal(out, np.arange(70)[::-1] * 3)
