"""Whole small programs from hashing, imaging, physics and machine learning, which mix the families."""

import hashlib
import math
import zlib

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.mock.shader.corpus.family import Family, bfloat16, integers, normal

family = Family("""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
__device__ uint32_t rotate_left(uint32_t word, int count) { return word << count | word >> (32 - count); }
""")


@family.kernel("""
KERNEL sha1_blocks(uint32_t *digests, const uint32_t *blocks) {
  uint32_t w[16], h[5] = {0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0};
  uint32_t a = h[0], b = h[1], c = h[2], d = h[3], e = h[4];
  for (int i = 0; i < 16; i++) w[i] = __byte_perm(blocks[THREAD * 16 + i], 0, 0x0123);
#pragma unroll 1
  for (int i = 0; i < 80; i++) {
    if (i >= 16) w[i & 15] = rotate_left(w[i - 3 & 15] ^ w[i - 8 & 15] ^ w[i - 14 & 15] ^ w[i & 15], 1);
    uint32_t mixed = i < 20 ? (b & c | ~b & d) + 0x5A827999 : i < 40 ? (b ^ c ^ d) + 0x6ED9EBA1
                   : i < 60 ? (b & c | b & d | c & d) + 0x8F1BBCDC : (b ^ c ^ d) + 0xCA62C1D6;
    uint32_t next = rotate_left(a, 5) + mixed + e + w[i & 15];
    e = d, d = c, c = rotate_left(b, 30), b = a, a = next;
  }
  uint32_t state[5] = {a, b, c, d, e};
  for (int i = 0; i < 5; i++) digests[THREAD * 5 + i] = h[i] + state[i];
}""")
def sha1_blocks(launch, rng):
    messages = [rng.bytes(55) for _ in range(40)]
    blocks = np.frombuffer(b"".join(text + b"\x80" + (440).to_bytes(8) for text in messages), np.uint32).copy()
    digests = np.zeros((40, 5), np.uint32)
    launch(1, 40, digests, blocks)
    assert digests.astype(">u4").tobytes() == b"".join(hashlib.sha1(text).digest() for text in messages)


@family.kernel("""
KERNEL crc_of_prefixes(uint32_t *out, const unsigned char *text) {
  __shared__ uint32_t table[256];
  for (int entry = threadIdx.x; entry < 256; entry += blockDim.x) {
    uint32_t value = entry;
    for (int bit = 0; bit < 8; bit++) value = value & 1 ? 0xEDB88320 ^ value >> 1 : value >> 1;
    table[entry] = value;
  }
  __syncthreads();
  uint32_t crc = ~0u;
  for (int i = 0; i < THREAD; i++) crc = table[(crc ^ text[i]) & 255] ^ crc >> 8;
  out[THREAD] = ~crc;
}""")
def crc_of_prefixes(launch, rng):
    out, text = np.zeros(100, np.uint32), integers(rng, 0, 256, 100, dtype=np.uint8)
    launch(2, 50, out, text)
    assert out.tolist() == [zlib.crc32(text[:length]) for length in range(100)]


@family.kernel("""
KERNEL modular_power(unsigned long long *x, unsigned long long exponent, unsigned long long modulus) {
  unsigned long long result = 1, base = x[THREAD] % modulus;
  auto product = [&](unsigned long long a, unsigned long long b) {
    unsigned long long high = __umul64hi(a, b) % modulus, low = a * b;
    for (int bit = 63; bit >= 0; bit--) {
      high = high << 1 | low >> bit & 1;
      if (high >= modulus) high -= modulus;
    }
    return high;
  };
  for (; exponent; exponent >>= 1, base = product(base, base))
    if (exponent & 1) result = product(result, base);
  x[THREAD] = result;
}""")
def modular_power(launch, rng):
    x = integers(rng, 0, 2**64, 33, dtype=np.uint64)
    expected = [pow(base, 1000003, 2**61 - 1) for base in x.tolist()]
    launch(1, 33, x, 1000003, 2**61 - 1)
    assert x.tolist() == expected


@family.kernel("""
KERNEL edit_distance(short *out, const char *words, const char *target, int length) {
  short row[25];
  for (int j = 0; j <= length; j++) row[j] = j;
  for (int i = 0; i < 9; i++) {
    short diagonal = row[0]++;
    for (int j = 1; j <= length; j++) {
      short best = min(min(row[j], row[j - 1]) + 1, diagonal + (words[THREAD * 9 + i] != target[j - 1]));
      diagonal = row[j], row[j] = best;
    }
  }
  out[THREAD] = row[length];
}""")
def edit_distance(launch, rng):
    out, words = np.zeros(48, np.int16), integers(rng, 0, 4, 48, 9, dtype=np.int8)
    target = integers(rng, 0, 4, 12, dtype=np.int8)
    launch(1, 48, out, words, target, 12)
    row = np.tile(np.arange(13), (48, 1))
    for letters in words.T:
        above, row = row, row + 1
        for j in range(1, 13):
            row[:, j] = np.min([row[:, j], row[:, j - 1] + 1, above[:, j - 1] + (letters != target[j - 1])], 0)
    assert_array_equal(out, row[:, -1])


@family.kernel("""
KERNEL blend_pixels(uchar4 *under, const uchar3 *over, const unsigned char *alpha) {
  uchar4 old = under[THREAD];
  uchar3 paint = over[THREAD];
  int a = alpha[THREAD];
  auto mix = [a](unsigned char x, unsigned char y) { return (unsigned char)((x * (255 - a) + y * a + 127) / 255); };
  under[THREAD] = make_uchar4(mix(old.x, paint.z), mix(old.y, paint.y), mix(old.z, paint.x), min(old.w + a, 255));
}""")
def blend_pixels(launch, rng):
    under, over, alpha = (integers(rng, 0, 256, 64, width, dtype=np.uint8) for width in (4, 3, 1))
    a = alpha.astype(int)
    expected = np.hstack([(under[:, :3] * (255 - a) + over[:, ::-1] * a + 127) // 255, (under[:, 3:] + a).clip(0, 255)])
    launch(1, 64, under, over, alpha)
    assert_array_equal(under, expected)


@family.kernel("""
KERNEL median_filter(unsigned char *out, const unsigned char *image, int width) {
  unsigned char window[9];
  for (int i = 0; i < 9; i++) window[i] = image[(threadIdx.y + i / 3) * width + threadIdx.x + i % 3];
  for (int i = 0; i < 5; i++)
    for (int j = i + 1; j < 9; j++)
      if (window[j] < window[i]) {
        unsigned char larger = window[i];
        window[i] = window[j], window[j] = larger;
      }
  out[threadIdx.y * blockDim.x + threadIdx.x] = window[4];
}""")
def median_filter(launch, rng):
    out, image = np.zeros((7, 11), np.uint8), integers(rng, 0, 256, 9, 13, dtype=np.uint8)
    launch(1, (11, 7), out, image, 13)
    assert_array_equal(out, np.median(np.lib.stride_tricks.sliding_window_view(image, (3, 3)), (2, 3)))


@family.kernel("""
KERNEL resample(unsigned char *out, const unsigned char *line, float scale, int length) {
  float position = fminf(fmaxf((THREAD + 0.5f) * scale - 0.5f, 0.0f), length - 1.0f);
  float part = position - floorf(position);
  int left = __float2int_rd(position), right = __float2int_ru(position);
  out[THREAD] = __float2uint_rn(255 * __saturatef((line[left] * (1 - part) + line[right] * part) / 128));
}""")
def resample(launch, rng):
    out, line = np.zeros(80, np.uint8), integers(rng, 0, 200, 20, dtype=np.uint8)
    launch(1, 80, out, line, 0.25, 20)
    assert_array_equal(out, np.rint(255 * np.minimum(np.interp((np.arange(80) - 1.5) / 4, range(20), line) / 128, 1)))


@family.kernel("""
KERNEL fourier(float2 *signal) {
  __shared__ float2 data[128];
  for (int i = threadIdx.x; i < 128; i += 64) data[__brev(i) >> 25] = signal[i];
  for (int span = 1; span < 128; span *= 2) {
    __syncthreads();
    int offset = threadIdx.x % span, first = threadIdx.x / span * 2 * span + offset;
    float sine, cosine;
    __sincosf(-3.14159265f * offset / span, &sine, &cosine);
    float2 a = data[first], b = data[first + span];
    b = make_float2(b.x * cosine - b.y * sine, b.x * sine + b.y * cosine);
    data[first] = make_float2(a.x + b.x, a.y + b.y), data[first + span] = make_float2(a.x - b.x, a.y - b.y);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 128; i += 64) signal[i] = data[i];
}""")
def fourier(launch, rng):
    signal = normal(rng, 256)
    expected = np.fft.fft(signal.view(np.complex64))
    launch(1, 64, signal)
    assert_allclose(signal.view(np.complex64), expected, atol=2e-4)


@family.kernel("""
KERNEL gravity(double3 *pull, const double *__restrict__ bodies, int count) {
  const double *self = bodies + 4 * THREAD;
  double3 sum = {};
  for (const double *other = bodies; other < bodies + 4 * count; other += 4) {
    double x = other[0] - self[0], y = other[1] - self[1], z = other[2] - self[2];
    double inverse = rsqrt(x * x + y * y + z * z + 0.01), weight = other[3] * inverse * inverse * inverse;
    sum.x += x * weight, sum.y += y * weight, sum.z += z * weight;
  }
  pull[THREAD] = sum;
}""")
def gravity(launch, rng):
    pull, bodies = np.zeros((37, 3)), rng.random((37, 4))
    launch(1, 37, pull, bodies, 37)
    apart = bodies[None, :, :3] - bodies[:, None, :3]
    assert_allclose(pull, (apart * (bodies[:, 3] / ((apart**2).sum(2) + 0.01) ** 1.5)[..., None]).sum(1), atol=1e-11)


@family.kernel("""
KERNEL solve_with_pivots(double *solutions, const double *systems, int n) {
  double m[6][7];
  for (int i = 0; i < n * (n + 1); i++) m[i / (n + 1)][i % (n + 1)] = systems[THREAD * n * (n + 1) + i];
  for (int column = 0; column < n; column++) {
    int best = column;
    for (int row = column; row < n; row++) best = fabs(m[row][column]) > fabs(m[best][column]) ? row : best;
    for (int j = 0; j <= n; j++) {
      double held = m[best][j];
      m[best][j] = m[column][j], m[column][j] = held;
    }
    for (int row = 0; row < n; row++)
      for (int j = n; row != column && j >= column; j--) m[row][j] -= m[row][column] / m[column][column] * m[column][j];
  }
  for (int i = 0; i < n; i++) solutions[THREAD * n + i] = m[i][n] / m[i][i];
}""")
def solve_with_pivots(launch, rng):
    solutions, systems = np.zeros((35, 5, 1)), rng.standard_normal((35, 5, 6))
    launch(1, 35, solutions, systems, 5)
    assert_allclose(solutions, np.linalg.solve(systems[..., :5], systems[..., 5:]), 1e-9)


@family.kernel("""
KERNEL option_prices(double *price, const float *spot, float strike, float volatility, double years) {
  float spread = volatility * sqrtf(years), drift = powf(volatility, 2) / 2 * years;
  double upper = (log((double)spot[THREAD] / strike) + drift) / spread;
  price[THREAD] = spot[THREAD] * 0.5 * erfc(-upper / sqrt(2.0)) - strike * 0.5 * erfc((spread - upper) / sqrt(2.0));
}""")
def option_prices(launch, rng):
    price, spot = np.zeros(64), rng.uniform(5, 50, 64).astype(np.float32)
    launch(1, 64, price, spot, 20.0, 0.25, 4.0)
    below = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2)
    upper = (np.log(spot.astype(float) / 20) + 0.125) / 0.5
    assert_allclose(price, spot * below(upper) - 20 * below(upper - 0.5), 1e-5)


@family.kernel("""
KERNEL four_bit_product(float *out, const uint32_t *weights, const __half *scales, const __half2 *x, int words) {
  float sum = 0;
  for (int i = 0; i < words; i++) {
    uint32_t word = weights[THREAD * words + i];
    __half2 scale = __half2half2(scales[i]);
    for (int j = 0; j < 4; j++, word >>= 8) {
      __half2 pair = __halves2half2(__int2half_rn((int)(word & 15) - 8), __short2half_rn((word >> 4 & 15) - 8));
      __half2 product = __hmul2(__hmul2(pair, scale), x[4 * i + j]);
      sum += __low2float(product) + __high2float(product);
    }
  }
  out[THREAD] = sum;
}""")
def four_bit_product(launch, rng):
    out, weights = np.zeros(32, np.float32), integers(rng, 0, 2**32, 32, 3, dtype=np.uint32)
    scales, x = np.float16([0.5, -2, 0.25]), integers(rng, -9, 9, 3, 8).astype(np.float16)
    launch(1, 32, out, weights, scales, x, 3)
    assert_array_equal(out, (((weights[..., None] >> np.arange(0, 32, 4) & 15) - 8) * scales[:, None] * x).sum((1, 2)))


@family.kernel("""
KERNEL quantized_dot(signed char *out, const char4 *rows, const char4 *__restrict__ x, int quads) {
  int sum = 0;
  for (int i = 0; i < quads; i++) {
    char4 a = rows[THREAD * quads + i], b = x[i];
    sum += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
  }
  out[THREAD] = max(-128, min(127, (int)(((long long)sum * 1518500250 + (1ll << 37)) >> 38)));
}""")
def quantized_dot(launch, rng):
    rows, x = (integers(rng, -128, 128, count, 20, dtype=np.int8) for count in (64, 1))
    out = np.zeros(64, np.int8)
    launch(1, 64, out, rows, x, 5)
    assert_array_equal(out, ((rows.astype(int) @ x[0] * 1518500250 + 2**37) >> 38).clip(-128, 127))


@family.kernel("""
KERNEL adam_step(__nv_bfloat16 *weight, float2 *moments, const __nv_bfloat16 *gradient, float rate, int step) {
  float g = gradient[THREAD];
  float2 m = moments[THREAD];
  moments[THREAD] = m = make_float2(0.9f * m.x + 0.1f * g, 0.99f * m.y + 0.01f * g * g);
  float change = rate / (1 - powf(0.9f, step)) * m.x / (sqrtf(m.y / (1 - __powf(0.99f, step))) + 1e-8f);
  weight[THREAD] = (float)weight[THREAD] - change;
}""")
def adam_step(launch, rng):
    weight, gradient, moments = (
        normal(rng, 64, dtype=bfloat16),
        normal(rng, 64, dtype=bfloat16),
        normal(rng, 64, 2) ** 2,
    )
    g = gradient.astype(float)
    first, second = 0.9 * moments[:, 0] + 0.1 * g, 0.99 * moments[:, 1] + 0.01 * g * g
    expected = weight.astype(float) - 0.5 / (1 - 0.9**7) * first / np.sqrt(second / (1 - 0.99**7))
    launch(1, 64, weight, moments, gradient, 0.5, 7)
    assert_allclose(weight.astype(float), expected, 2**-8, 1e-4)


@family.kernel("""
KERNEL causal_attention(__half *out, const __half *__restrict__ keys, const __half *__restrict__ values) {
  float largest = -INFINITY, total = 0, mixed = 0, query = keys[blockIdx.x * 32 + threadIdx.x];
  for (int past = 0; past <= blockIdx.x; past++) {
    float score = query * __half2float(keys[past * 32 + threadIdx.x]) * 0.125f;
    for (int step = 1; step < 32; step *= 2) score += __shfl_xor_sync(ALL_LANES, score, step);
    float next = fmaxf(largest, score), shrink = exp2f(largest - next), weight = exp2f(score - next);
    total = total * shrink + weight, mixed = mixed * shrink + weight * (float)values[past * 32 + threadIdx.x];
    largest = next;
  }
  out[THREAD] = __fdividef(mixed, total);
}""")
def causal_attention(launch, rng):
    out, keys, values = (normal(rng, 6, 32, dtype=np.float16) for _ in range(3))
    launch(6, 32, out, keys, values)
    weights = np.tril(2 ** (keys.astype(float) @ keys.T / 8))
    assert_allclose(out, weights / weights.sum(1, keepdims=True) @ values, atol=2e-3)


@family.kernel("""
KERNEL running_top_four(float *best, unsigned short *where, const float *x, int count) {
  float kept[4] = {-1e30f, -1e30f, -1e30f, -1e30f};
  unsigned short places[4] = {};
  for (int i = 0; i < count; i++) {
    float value = x[THREAD * count + i];
    int slot = 4;
    for (; slot > 0 && value > kept[slot - 1]; slot--)
      if (slot < 4) kept[slot] = kept[slot - 1], places[slot] = places[slot - 1];
    if (slot < 4) kept[slot] = value, places[slot] = i;
  }
  for (int i = 0; i < 4; i++) best[THREAD * 4 + i] = kept[i], where[THREAD * 4 + i] = places[i];
}""")
def running_top_four(launch, rng):
    best, where, x = np.zeros((40, 4), np.float32), np.zeros((40, 4), np.uint16), normal(rng, 40, 23)
    launch(1, 40, best, where, x, 23)
    assert_array_equal(where, (-x).argsort(1)[:, :4])
    assert_array_equal(best, -np.sort(-x)[:, :4])


@family.kernel("""
KERNEL join_components(int *parent, const int2 *edges) {
  int a = edges[THREAD].x, b = edges[THREAD].y;
  while (a != b) {
    int larger = max(a, b);
    b = min(a, b);
    a = atomicCAS(parent + larger, larger, b);
    if (a == larger) break;
  }
}""")
def join_components(launch, rng):
    parent, edges = np.arange(150, dtype=np.int32), integers(rng, 0, 150, 96, 2)
    labels = parent.copy()
    for a, b in edges:
        labels[np.isin(labels, labels[[a, b]])] = labels[[a, b]].min()
    launch(2, 48, parent, edges)
    for _ in range(8):
        parent = parent[parent]
    assert_array_equal(parent, labels)


@family.kernel("""
struct __attribute__((packed)) Reading { unsigned char kind : 3, flags : 5; short level; long long time; float gain; };
KERNEL packed_readings(Reading *readings) {
  Reading reading = readings[THREAD];
  reading.time += reading.level * (long long)reading.kind, reading.gain *= -2, reading.flags++;
  readings[THREAD] = reading;
}""")
def packed_readings(launch, rng):
    readings = np.frombuffer(rng.bytes(15 * 64), "u1,i2,i8,f4").copy()
    readings["f3"] = normal(rng, 64)
    expected = readings.copy()
    expected["f2"] += readings["f1"].astype(int) * (readings["f0"] & 7)
    expected["f3"] *= -2
    expected["f0"] += 8
    launch(1, 64, readings.view(np.uint8))
    assert_array_equal(readings, expected)


@family.kernel("""
struct Shape { __device__ virtual float area() const = 0; };
struct Square : Shape { float side; __device__ float area() const override { return side * side; } };
struct Wedge : Shape { float base; int height; __device__ float area() const override { return base * height / 2; } };
__device__ __noinline__ float measure(const Shape &shape) { return shape.area(); }
KERNEL virtual_calls(float *x) {
  Square square;
  Wedge wedge;
  square.side = wedge.base = x[THREAD], wedge.height = THREAD;
  x[THREAD] = measure(THREAD % 3 ? (const Shape &)square : wedge);
}""")
def virtual_calls(launch, rng):
    x, thread = normal(rng, 70), np.arange(70, dtype=np.float32)
    expected = np.where(thread % 3, x * x, x * thread / 2)
    launch(1, 70, x)
    assert_array_equal(x, expected)


@family.kernel("""
KERNEL chained_scan(volatile long long *totals, int *out, const int *x) {
  __shared__ long long before;
  int sum = x[THREAD];
  for (int step = 1; step < 32; step *= 2) {
    int lower = __shfl_up_sync(ALL_LANES, sum, step);
    if (threadIdx.x >= step) sum += lower;
  }
  if (threadIdx.x == 31) {
    long long total = 0;
    if (blockIdx.x) while ((total = totals[blockIdx.x - 1]) < 0) {}
    totals[blockIdx.x] = (before = total) + sum;
  }
  __syncthreads();
  out[THREAD] = before + sum;
}""")
def chained_scan(launch, rng):
    out, x = np.zeros(320, np.int32), integers(rng, 0, 99, 320)
    launch(10, 32, np.full(10, -1), out, x)
    assert_array_equal(out, x.cumsum())
