"""The kernels of these tests: one source, so one compile for each architecture. They wrap around, as numpy does."""

import numpy as np

import hcq

SOURCE = """
__device__ int at() { return blockIdx.x * blockDim.x + threadIdx.x; }
extern "C" __global__ void mix(unsigned *y, const unsigned *x, unsigned a, int n) {
  if (at() < n) y[at()] = y[at()] * 3 + x[at()] * a;
}
extern "C" __global__ void add(unsigned *out, const unsigned *x, unsigned a) { out[at()] = x[at()] + a; }
extern "C" __global__ void serial(unsigned *y, const unsigned *x, unsigned a, int n) {
  for (int i = 0; i < n; i++) ((volatile unsigned *)y)[i] = ((volatile const unsigned *)x)[i] * 5 + a;
}
extern "C" __global__ void scale(float *y, float a) { y[at()] *= a; }
extern "C" __global__ void narrow(int *out, signed char value) { *out = value; }
extern "C" __global__ void geometry(int *out) {
  if (at() == 0) out[0] = gridDim.x, out[1] = blockDim.x;
}
struct Indirect { unsigned *target; unsigned value; };
extern "C" __global__ void through_struct(Indirect indirect) { *indirect.target = indirect.value; }
extern "C" __global__ void through_integer(unsigned long long address, unsigned value) { *(unsigned *)address = value; }
"""
mix, add, serial, scale, narrow, geometry, through_struct, through_integer = (
    hcq.Kernel(SOURCE, name)
    for name in ("mix", "add", "serial", "scale", "narrow", "geometry", "through_struct", "through_integer")
)

STATEFUL = """
__device__ unsigned counter = 100;
__device__ unsigned *own = &counter, *remembered;
extern "C" __global__ void count(unsigned *out) { *out = ++*own; }
extern "C" __global__ void twice(unsigned *out) { *out = counter *= 2; }
extern "C" __global__ void remember(unsigned *buffer) { remembered = buffer; }
"""
count, twice, remember = (hcq.Kernel(STATEFUL, name) for name in ("count", "twice", "remember"))


def words(gpu, *values, host=False):
    return gpu.array(np.uint32(values), host=host)


def read(buffer):
    return buffer.numpy().tolist()


def plus(x, a):
    out = x.device.empty(x.shape, np.uint32)
    add[1, len(x)](out, x, a)
    return out
