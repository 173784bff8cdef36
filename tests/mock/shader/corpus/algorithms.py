"""Checksums, codecs, searches and numerical methods, as people write them."""

import base64
import itertools
import zlib

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.mock.shader.corpus.family import Family, integers, normal

family = Family()


@family.kernel("""
KERNEL adler32(uint32_t *out, const uint8_t *data, uint16_t length) {
  uint32_t low = 1, high = 0;
  for (const uint8_t *p = data + THREAD; p != data + length; ++p) low = (low + *p) % 65521, high = (high + low) % 65521;
  out[THREAD] = high << 16 | low;
}""")
def adler32(launch, rng):
    out, data = np.zeros(50, np.uint32), integers(rng, 0, 256, 700, dtype=np.uint8)
    launch(1, 50, out, data, 700)
    assert out.tolist() == [zlib.adler32(data[start:]) for start in range(50)]


@family.kernel("""
KERNEL encode_base64(char4 *out, const uchar3 *data) {
  auto letter = [](int v) -> char { return v < 26 ? 'A' + v : v < 52 ? 'a' + v - 26 : v < 62 ? v - 4 : "+/"[v - 62]; };
  uchar3 in = data[THREAD];
  out[THREAD] = make_char4(letter(in.x >> 2), letter((in.x & 3) << 4 | in.y >> 4),
                           letter((in.y & 15) << 2 | in.z >> 6), letter(in.z & 63));
}""")
def encode_base64(launch, rng):
    out, data = np.zeros(400, np.uint8), integers(rng, 0, 256, 300, dtype=np.uint8)
    launch(2, 50, out, data)
    assert bytes(out) == base64.b64encode(data)


@family.kernel("""
KERNEL parse_numbers(double *out, const char *text) {
  const char *p = text + THREAD * 16;
  bool negative = *p == '-', fraction = false;
  long long digits = 0, scale = 1;
  for (p += negative; *p; p++)
    if (*p == '.') fraction = true;
    else digits = digits * 10 + (*p - '0'), scale *= fraction ? 10 : 1;
  out[THREAD] = (double)(negative ? -digits : digits) / scale;
}""")
def parse_numbers(launch, rng):
    texts = [f"{value:.{index % 7}f}" for index, value in enumerate(normal(rng, 64) * 999)]
    out = np.zeros(64)
    launch(1, 64, out, np.array(texts, "S16").view(np.uint8))
    assert out.tolist() == list(map(float, texts))


@family.kernel("""
__device__ int place(int n, int row, unsigned columns, unsigned rising, unsigned falling) {
  int count = row == n;
  for (unsigned open = ~(columns | rising | falling) & ((1 << n) - 1); open; open &= open - 1) {
    unsigned bit = open & -open;
    count += place(n, row + 1, columns | bit, (rising | bit) << 1, (falling | bit) >> 1);
  }
  return count;
}
KERNEL queens(int *out) { out[THREAD] = place(THREAD + 1, 0, 0, 0, 0); }""")
def queens(launch, rng):
    out = np.zeros(7, np.int32)
    launch(1, 7, out)
    assert out.tolist() == [1, 0, 0, 2, 10, 4, 40]


@family.kernel("""
KERNEL shortest_paths(uint16_t *distances) {
  __shared__ uint16_t d[24][24];
  int i = threadIdx.y, j = threadIdx.x;
  d[i][j] = distances[i * 24 + j];
  for (int k = 0; k < 24; k++) {
    __syncthreads();
    if (d[i][k] + d[k][j] < d[i][j]) d[i][j] = d[i][k] + d[k][j];
  }
  distances[i * 24 + j] = d[i][j];
}""")
def shortest_paths(launch, rng):
    distances = integers(rng, 1, 30000, 24, 24, dtype=np.uint16)
    expected = distances.copy()
    for k in range(24):
        expected = np.minimum(expected, expected[:, k, None] + expected[k])
    launch(1, (24, 24), distances)
    assert_array_equal(distances, expected)


@family.kernel("""
KERNEL determinants(double *out, const double *matrices) {
  double m[5][5], product = 1;
  for (int i = 0; i < 25; i++) m[i / 5][i % 5] = matrices[THREAD * 25 + i];
  for (int k = 0; k < 5; k++) {
    int pivot = k;
    for (int i = k + 1; i < 5; i++) pivot = fabs(m[i][k]) > fabs(m[pivot][k]) ? i : pivot;
    for (int j = 0; j < 5 && pivot != k; j++) {
      double kept = m[k][j];
      m[k][j] = -m[pivot][j], m[pivot][j] = kept;
    }
    product *= m[k][k];
    for (int i = k + 1; i < 5; i++)
      for (int j = 4; j >= k; j--) m[i][j] -= m[i][k] / m[k][k] * m[k][j];
  }
  out[THREAD] = product;
}""")
def determinants(launch, rng):
    out, matrices = np.zeros(40), rng.standard_normal((40, 5, 5))
    launch(1, 40, out, matrices)
    assert_allclose(out, np.linalg.det(matrices), atol=1e-11)


@family.kernel("""
KERNEL kepler(double *anomaly, double eccentricity) {
  double mean = anomaly[THREAD], e = mean, step;
  do e -= step = (e - eccentricity * sin(e) - mean) / (1 - eccentricity * cos(e));
  while (fabs(step) > 1e-13);
  anomaly[THREAD] = e;
}""")
def kepler(launch, rng):
    mean = rng.uniform(-9, 9, 64)
    anomaly = mean.copy()
    launch(1, 64, anomaly, 0.6)
    assert_allclose(anomaly - 0.6 * np.sin(anomaly), mean, atol=1e-12)


@family.kernel("""
KERNEL calendar(short4 *out, const long long *seconds) {
  long long days = seconds[THREAD] / 86400 - (seconds[THREAD] % 86400 < 0);
  int year = 1970, month = 0;
  auto leap = [&] { return year % 4 == 0 && (year % 100 != 0 || year % 400 == 0); };
  while (days < 0) year--, days += 365 + leap();
  while (days >= 365 + leap()) days -= 365 + leap(), year++;
  const uint8_t lengths[] = {31, uint8_t(28 + leap()), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};
  while (days >= lengths[month]) days -= lengths[month++];
  out[THREAD] = make_short4(year, month + 1, days + 1, leap());
}""")
def calendar(launch, rng):
    out, seconds = np.zeros((64, 4), np.int16), integers(rng, -(2**32), 2**33, 64, dtype=np.int64)
    launch(1, 64, out, seconds)
    assert out[:, :3].tolist() == [list(date.timetuple()[:3]) for date in seconds.astype("M8[s]").tolist()]


@family.kernel("""
KERNEL max_pool(int8_t *out, uint8_t *where, const int8_t *x, int width, int window) {
  int row = blockIdx.x * window, column = threadIdx.x * window, best = -129, place = 0;
  for (int i = 0; i < window * window; i++) {
    int value = x[(row + i / window) * width + column + i % window];
    if (value > best) best = value, place = i;
  }
  out[THREAD] = best, where[THREAD] = place;
}""")
def max_pool(launch, rng):
    out, where = np.zeros((4, 11), np.int8), np.zeros((4, 11), np.uint8)
    x = integers(rng, -128, 128, 4, 3, 11, 3, dtype=np.int8)
    launch(4, 11, out, where, x, 33, 3)
    windows = x.swapaxes(1, 2).reshape(4, 11, 9)
    assert_array_equal([out, where], [windows.max(2), windows.argmax(2)])


@family.kernel("""
KERNEL run_lengths(uint8_t *lengths, const int *x) {
  int lane = threadIdx.x, value = x[THREAD], before = __shfl_up_sync(ALL_LANES, value, 1);
  unsigned starts = __ballot_sync(ALL_LANES, lane == 0 || value != before);
  unsigned long long later = (starts | 1ull << 32) >> lane >> 1;
  if (starts >> lane & 1) lengths[blockIdx.x * 32 + __popc(starts << (31 - lane)) - 1] = __ffsll(later);
}""")
def run_lengths(launch, rng):
    lengths, x = np.zeros((3, 32), np.uint8), integers(rng, 0, 2, 3, 32)
    launch(3, 32, lengths, x)
    assert [row[row > 0].tolist() for row in lengths] == [
        [len(list(run)) for _, run in itertools.groupby(r)] for r in x
    ]
