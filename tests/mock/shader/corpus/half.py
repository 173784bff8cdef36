"""Half precision and bfloat16, alone and in pairs."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.mock.shader.corpus.family import Family, between, bfloat16, normal

family = Family("""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
__device__ __half2 pair(__half low, __half high) { return __halves2half2(low, high); }
__device__ __nv_bfloat162 pair(__nv_bfloat16 low, __nv_bfloat16 high) { return __halves2bfloat162(low, high); }
""")


def wide(values):
    return values.astype(np.float32)


EXACT = {
    "a + b": lambda a, b, c: a + b,
    "a - b": lambda a, b, c: a - b,
    "-a * b": lambda a, b, c: -a * b,
    "__habs(a)": lambda a, b, c: abs(a),
    "__hmax(a, b)": lambda a, b, c: np.fmax(wide(a), wide(b)),
    "__hmin(a, T(0.5f))": lambda a, b, c: np.fmin(wide(a), 0.5),
    "a < b ? a : c": lambda a, b, c: np.where(a < b, a, c),
    "T(a != b || b >= c ? 1.0f : 0.0f)": lambda a, b, c: wide((a != b) | (b >= c)),
    "T(float(a) * float(b))": lambda a, b, c: wide(a) * wide(b),
    "hfloor(a)": lambda a, b, c: np.floor(a),
    "__hadd2(pair(a, b), pair(c, a)).y": lambda a, b, c: b + a,
    "__hmul2(pair(a, b), pair(c, c)).x": lambda a, b, c: a * c,
    "__hmax2(pair(a, b), pair(b, c)).y": lambda a, b, c: np.fmax(wide(b), wide(c)),
}

ROUNDED = {
    "__hfma(a, b, c)": lambda a, b, c: wide(a) * wide(b) + wide(c),
    "__hfma2(pair(a, b), pair(b, c), pair(c, a)).y": lambda a, b, c: wide(b) * wide(c) + wide(a),
    "a / b": lambda a, b, c: wide(a) / wide(b),
    "hexp(a)": lambda a, b, c: np.exp(wide(a)),
    "hlog(__habs(a))": lambda a, b, c: np.log(abs(wide(a))),
    "hsqrt(__habs(a))": lambda a, b, c: np.sqrt(abs(wide(a))),
}

TO_INTEGERS = {
    "(int)a": lambda a, b, c: np.trunc(wide(a)),
    "(short)a": lambda a, b, c: np.trunc(wide(a)),
    "(signed char)a": lambda a, b, c: np.trunc(wide(a)),
    "(long long)a": lambda a, b, c: np.trunc(wide(a)),
    "(unsigned long)__habs(a)": lambda a, b, c: np.trunc(abs(wide(a))),
}

for name, real, tolerance in (("__half", np.float16, 2e-3), ("__nv_bfloat16", bfloat16, 2e-2)):
    short = np.dtype(real).name
    family.table(f"{short}_exact", real, real, EXACT)
    family.table(f"{short}_rounded", real, real, ROUNDED, draw=between(-4, 4), rtol=tolerance, atol=1e-4)
    family.table(f"{short}_to_integers", real, np.int64, TO_INTEGERS, draw=between(-120, 120))
    family.table(f"{short}_from_float", np.float32, real, {f"{name}(a)": lambda a, b, c: a})
    family.table(
        f"{short}_from_integers",
        np.int16,
        real,
        {
            f"{name}(a)": lambda a, b, c: wide(a),
            f"{name}(a * 3)": lambda a, b, c: wide(a) * 3,
            f"{name}((long long)a - b)": lambda a, b, c: wide(a) - wide(b),
            f"{name}((unsigned char)a)": lambda a, b, c: wide(a & 255),
        },
    )


@family.kernel("""
KERNEL half_pairs_dot(float *out, const __half2 *a, const __half2 *b, int pairs) {
  float sum = 0;
  for (int j = 0; j < pairs; j++) {
    float2 product = __half22float2(__hmul2(a[THREAD * pairs + j], b[j]));
    sum += product.x + product.y;
  }
  out[THREAD] = sum;
}""")
def half_pairs_dot(launch, rng):
    out, a, b = normal(rng, 64), normal(rng, 64, 38, dtype=np.float16), normal(rng, 38, dtype=np.float16)
    launch(2, 32, out, a, b, 19)
    assert_allclose(out, wide(a * b).sum(1), atol=1e-4)


@family.kernel("""
KERNEL pack_pairs(__half2 *halves, __nv_bfloat162 *brains, const float2 *x) {
  float2 value = x[THREAD];
  halves[THREAD] = __floats2half2_rn(value.x, value.y);
  brains[THREAD] = __floats2bfloat162_rn(value.y, value.x);
}""")
def pack_pairs(launch, rng):
    x = normal(rng, 64, 2)
    halves, brains = np.zeros((64, 2), np.float16), np.zeros((64, 2), bfloat16)
    launch(1, 64, halves, brains, x)
    assert_array_equal(halves, x.astype(np.float16))
    assert_array_equal(wide(brains), wide(x[:, ::-1].astype(bfloat16)))


@family.kernel("""
KERNEL half_atomics(__half *halves, __half2 *pairs, __nv_bfloat16 *brains) {
  atomicAdd(halves + THREAD % 3, __half(0.5f));
  atomicAdd(pairs + THREAD % 2, __floats2half2_rn(1, -2));
  atomicAdd(brains + THREAD % 3, __nv_bfloat16(2.0f));
}""")
def half_atomics(launch, rng):
    halves, pairs, brains = np.zeros(4, np.float16), np.zeros(4, np.float16), np.zeros(4, bfloat16)
    launch(2, 48, halves, pairs, brains)
    assert halves.tolist() == [16, 16, 16, 0]
    assert pairs.tolist() == [48, -96, 48, -96]
    assert wide(brains).tolist() == [64, 64, 64, 0]
