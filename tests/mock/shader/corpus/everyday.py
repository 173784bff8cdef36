"""The kernels of every tutorial and every model."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.mock.shader.corpus.family import Family, integers, normal

family = Family("""
__device__ float warp_sum(float value) {
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}""")


@family.kernel("""
KERNEL saxpy(float *y, const float *x, float a, int n) {
  if (THREAD < n) y[THREAD] += a * x[THREAD];
}""")
def saxpy(launch, rng):
    y, x = normal(rng, 1024), normal(rng, 1024)
    expected = np.concatenate([(y + 2 * x)[:1000], y[1000:]])
    launch(4, 256, y, x, 2.0, 1000)
    assert_array_equal(y, expected)


@family.kernel("""
KERNEL grid_stride(double *out, const double *x, size_t n) {
  for (size_t i = THREAD; i < n; i += (size_t)gridDim.x * blockDim.x) out[i] = x[n - 1 - i] * 0.5;
}""")
def grid_stride(launch, rng):
    out, x = np.zeros(3001), rng.random(3001)
    launch(3, 50, out, x, 3001)
    assert_array_equal(out, x[::-1] / 2)


@family.kernel("""
KERNEL coordinates(int *out) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  int z = blockIdx.z * blockDim.z + threadIdx.z;
  out[(z * gridDim.y * blockDim.y + y) * gridDim.x * blockDim.x + x] = x + 100 * y + 10000 * z + 1000000 * gridDim.z;
}""")
def coordinates(launch, rng):
    out = np.zeros((12, 9, 10), np.int32)
    launch((2, 3, 4), (5, 3, 3), out)
    z, y, x = np.indices(out.shape)
    assert_array_equal(out, x + 100 * y + 10000 * z + 4000000)


@family.kernel("""
KERNEL tree_sum(int *out, const int *x, int n) {
  extern __shared__ int partial[];
  partial[threadIdx.x] = THREAD < n ? x[THREAD] : 0;
  for (unsigned step = blockDim.x / 2; step; step >>= 1) {
    __syncthreads();
    if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
  }
  if (threadIdx.x == 0) atomicAdd(out, partial[0]);
}""")
def tree_sum(launch, rng):
    out, x = np.zeros(1, np.int32), integers(rng, -999, 999, 2500)
    launch(3, 1024, out, x, 2500, shared=4096)
    assert out[0] == x.sum()


@family.kernel("""
KERNEL naive_matmul(float *c, const float *a, const float *b, int rows, int columns, int depth) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, column = THREAD;
  if (row >= rows || column >= columns) return;
  float sum = 0;
  for (int k = 0; k < depth; k++) sum += a[row * depth + k] * b[k * columns + column];
  c[row * columns + column] = sum;
}""")
def naive_matmul(launch, rng):
    c, a, b = normal(rng, 19, 37), normal(rng, 19, 47), normal(rng, 47, 37)
    launch((3, 3), (16, 8), c, a, b, 19, 37, 47)
    assert_allclose(c, a @ b, atol=1e-4)


@family.kernel("""
KERNEL tiled_matmul(float *c, const float *__restrict__ a, const float *__restrict__ b, int n) {
  __shared__ float left[16][16], right[16][16];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (int tile = 0; tile < n; tile += 16) {
    left[y][x] = a[row * n + tile + x];
    right[y][x] = b[(tile + y) * n + column];
    __syncthreads();
    for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}""")
def tiled_matmul(launch, rng):
    c, a, b = (normal(rng, 48, 48) for _ in range(3))
    launch((3, 3), (16, 16), c, a, b, 48)
    assert_allclose(c, a @ b, atol=1e-4)


@family.kernel("""
KERNEL transpose(int16_t *out, const int16_t *x, int rows, int columns) {
  __shared__ int16_t tile[32][33];
  int left = blockIdx.x * 32, top = blockIdx.y * 32, lane = threadIdx.x;
  for (int j = threadIdx.y; j < 32; j += 8)
    if (top + j < rows && left + lane < columns) tile[j][lane] = x[(top + j) * columns + left + lane];
  __syncthreads();
  for (int j = threadIdx.y; j < 32; j += 8)
    if (left + j < columns && top + lane < rows) out[(left + j) * rows + top + lane] = tile[lane][j];
}""")
def transpose(launch, rng):
    out, x = np.zeros((70, 45), np.int16), integers(rng, -999, 999, 45, 70, dtype=np.int16)
    launch((3, 2), (32, 8), out, x, 45, 70)
    assert_array_equal(out, x.T)


@family.kernel("""
KERNEL softmax(float *x, int n) {
  float *row = x + blockIdx.x * n, top = -1e30f, total = 0;
  for (int j = threadIdx.x; j < n; j += 32) top = fmaxf(top, row[j]);
  for (int step = 16; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
  for (int j = threadIdx.x; j < n; j += 32) total += row[j] = expf(row[j] - top);
  total = warp_sum(total);
  for (int j = threadIdx.x; j < n; j += 32) row[j] /= total;
}""")
def softmax(launch, rng):
    x = normal(rng, 5, 203)
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    launch(5, 32, x, 203)
    assert_allclose(x, expected, rtol=1e-5)


@family.kernel("""
KERNEL layer_norm(float *x, const float *gain, float epsilon) {
  __shared__ float2 moments[4];
  float value = x[THREAD], sum = warp_sum(value), squares = warp_sum(value * value);
  if (threadIdx.x % 32 == 0) moments[threadIdx.x / 32] = make_float2(sum, squares);
  __syncthreads();
  sum = squares = 0;
  for (int warp = 0; warp < 4; warp++) sum += moments[warp].x, squares += moments[warp].y;
  float mean = sum / blockDim.x;
  x[THREAD] = (value - mean) * rsqrtf(squares / blockDim.x - mean * mean + epsilon) * gain[threadIdx.x];
}""")
def layer_norm(launch, rng):
    x, gain = normal(rng, 3, 128), normal(rng, 128)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain
    launch(3, 128, x, gain, 1e-5)
    assert_allclose(x, expected, atol=1e-5)


@family.kernel("""
KERNEL blur(uint8_t *out, const uint8_t *image, int height, int width) {
  if (THREAD >= height * width) return;
  int y = THREAD / width, x = THREAD % width, sum = 0;
  for (int dy = -1; dy <= 1; dy++)
    for (int dx = -1; dx <= 1; dx++)
      sum += image[min(max(y + dy, 0), height - 1) * width + min(max(x + dx, 0), width - 1)];
  out[THREAD] = sum / 9;
}""")
def blur(launch, rng):
    out, image = np.zeros((13, 29), np.uint8), integers(rng, 0, 256, 13, 29, dtype=np.uint8)
    launch(3, 128, out, image, 13, 29)
    assert_array_equal(out, np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "edge"), (3, 3)).sum((2, 3)) // 9)


@family.kernel("""
KERNEL bitonic_sort(float *x) {
  __shared__ float keys[256];
  unsigned i = threadIdx.x;
  keys[i] = x[THREAD];
  for (unsigned size = 2; size <= blockDim.x; size *= 2)
    for (unsigned step = size / 2; step; step /= 2) {
      __syncthreads();
      unsigned other = i ^ step;
      if (other > i && (keys[i] > keys[other]) == !(i & size)) {
        float key = keys[i];
        keys[i] = keys[other];
        keys[other] = key;
      }
    }
  __syncthreads();
  x[THREAD] = keys[i];
}""")
def bitonic_sort(launch, rng):
    x = normal(rng, 2, 256)
    expected = np.sort(x)
    launch(2, 256, x)
    assert_array_equal(x, expected)


@family.kernel("""
KERNEL sparse_product(double *y, const int *starts, const int *columns, const double *values, const double *x) {
  double sum = 0;
  for (int j = starts[THREAD]; j < starts[THREAD + 1]; j++) sum += values[j] * x[columns[j]];
  y[THREAD] = sum;
}""")
def sparse_product(launch, rng):
    matrix, x, y = rng.random((64, 50)) * (rng.random((64, 50)) < rng.random((64, 1))), rng.random(50), np.zeros(64)
    rows, columns = matrix.nonzero()
    starts = np.searchsorted(rows, np.arange(65)).astype(np.int32)
    launch(1, 64, y, starts, columns.astype(np.int32), matrix[rows, columns], x)
    assert_allclose(y, matrix @ x, rtol=1e-13)
