import numpy as np
import pytest

import hcq
from hcq.compiler import host_code, unit

HELPERS = r"""
#pragma once
#include <stdexcept>
#include <cublas_v2.h>
#define HD __host__ __device__
#define CHECK(call) do { if ((call) != cudaSuccess) throw std::runtime_error("}"); } while (0)

extern cublasHandle_t handle;
static cudaStream_t out;
using std::vector;
using namespace std::chrono;

class Timer {
 public:
  Timer() : started{steady_clock::now()} {}
  void print() const;
 private:
  steady_clock::time_point started;
};
inline void Timer::print() const { std::cout << R"(")" << '{'; }
inline bool operator<(const Timer &, const Timer &) { return false; }

namespace shapes {
enum { BLOCK = 4 };
struct __align__(8) Pair {
  int first, second;
  HD Pair(int first) : first{first}, second(2) {}
  explicit Pair(const std::string &text) : first(std::stoi(text)) {}
  HD int sum() const { return first + second; }
  void upload(Pair *to) const { CHECK(cudaMemcpy(to, this, sizeof(Pair), cudaMemcpyHostToDevice)); }
  friend std::ostream &operator<<(std::ostream &stream, Pair pair) { return stream << pair.first; }
};
template <class T> struct Factor { static constexpr int value = 1; };
template <> struct Factor<int> { static constexpr int value = 10; };
constexpr int twice(int x) { return 2 * x; }
}
"""
PROGRAM = r"""
#include <iostream>
#include <random>
#include <sys/time.h>
#include "helpers.h"
using namespace shapes;
using namespace std;
ostream &operator<<(ostream &stream, const Pair *pair) { return stream << pair->first; }
struct Negate { __device__ int operator()(int x) const { return -x; } };
struct Tag { static const int value = 1000; };
const int OFFSET = twice(BLOCK);

template <class T> void sum(T *out) { fill<<<1, BLOCK>>>(out); }
template void sum<int>(int *);

#define DEFINE_FILL(name) __global__ void name(int *out) { out[threadIdx.x] = __bfloat162float(__float2bfloat16(7)); }
DEFINE_FILL(fill)
static std::vector<int> reference(int n = 3) { return std::vector<int>(n); }

#ifdef NEVER
__global__ void scale(long *out) {
#else
__global__ void scale(int *out) {
#endif
  #include "body.inc"
}
#if 0
  don't {
#endif
template <class F, class T> __global__ void apply(int *out) {
  auto sum = [] __device__ (int x) { return F()(x) + T::value; };
  out[threadIdx.x] = sum(out[threadIdx.x]);
}

int main(int argc, char **argv) {
#ifdef _OPENMP
  #pragma omp parallel
#endif
  { scale<<<1, BLOCK, 0, out>>>(nullptr); }
  Timer().print();
}
"""
BODY = "int value = Pair(threadIdx.x).sum() * Factor<int>::value;\nint unused = out[threadIdx.x] += value + OFFSET;"

on_both = pytest.mark.parametrize("hcq_spec", ["mock:gfx1100", "mock:sm_90"])


@on_both
def test_a_whole_program_gives_its_kernels(gpu, tmp_path):
    for name, text in {"main.cu": PROGRAM, "helpers.h": HELPERS, "body.inc": BODY}.items():
        (tmp_path / name).write_text(text)
    out = gpu.zeros(4, np.int32)
    for name in ("fill", "scale", "apply<Negate, Tag>"):
        hcq.Kernel.from_file(tmp_path / "main.cu", name)[1, 4](out)
    assert out.numpy().tolist() == [1000 - (7 + (i + 2) * 10 + 8) for i in range(4)]


def test_a_fault_of_a_kernel_is_not_buried_under_those_of_host_code(arch):
    source = "int main() {\n  std::cout << 1;\n}\nint limit = 3;\n__global__ void k(int *p) { *p = limit; }"
    with pytest.raises(hcq.CompileError, match=r"(?s)kernel\.cu[:(]5[:)].*limit.*Mark.*__device__") as error:
        hcq.compile(source, arch)
    assert "cout" not in str(error.value)


@pytest.mark.parametrize(
    "device_code",
    [
        "#define BEGIN(name) __global__ void name(int *p) {\n#define END }\nBEGIN(k) int unused = ++*p; END",
        "template <class T> __global__ void k(T *);\ntemplate void k<int>(int *);",
        "template <class T> __device__ T f(T);\nfloat f(float);\n__global__ void k(float *p) { *p = f(*p); }",
        "struct S { virtual void f(); char *name; };\n__global__ void k(int *p) { *p = sizeof(S); }",
        "#define ALIGN(n)\nstruct S { float ALIGN(16) x; int (y); };\n__global__ void k(S) {}",
        "constexpr int cudaTile();\nconst int hipRows = 3;\n__global__ void k(int *p) { p[hipRows] = cudaTile(); }",
        "typedef int (*Step)(int);\nconst int a = 1, b = 2;\n__global__ void k(Step step) { step(b); }",
        'extern "C" {\n[[maybe_unused]] __constant__ int table[] = {1, 2};\n}',
    ],
)
def test_what_could_change_a_kernel_stays(device_code):
    kept = host_code.removed(unit.from_text(f"{device_code}\nint main() {{}}"), ()).text
    assert device_code in kept
    assert "main" not in kept
