// What nvcc has in scope before any #include, and NVRTC has not.
#pragma once

#include <hcq_libc.h>
#include <hcq_cmath.h>

// Integers and mixed arguments go to the double function, as in `sqrt(2)`. In a namespace, so that a kernel may be
// called `tanh`.
#define HCQ_PROMOTING(name)                                                                     \
  namespace __hcq_math {                                                                        \
  template <__hcq::number... X> __device__ double name(X... x) { return ::name(double(x)...); } \
  }                                                                                             \
  namespace std { using __hcq_math::name; }

HCQ_PROMOTING(fabs) HCQ_PROMOTING(floor) HCQ_PROMOTING(ceil) HCQ_PROMOTING(trunc) HCQ_PROMOTING(round)
HCQ_PROMOTING(rint) HCQ_PROMOTING(fmin) HCQ_PROMOTING(fmax) HCQ_PROMOTING(fmod) HCQ_PROMOTING(fma)
HCQ_PROMOTING(copysign) HCQ_PROMOTING(sqrt) HCQ_PROMOTING(cbrt) HCQ_PROMOTING(hypot) HCQ_PROMOTING(pow)
HCQ_PROMOTING(exp) HCQ_PROMOTING(exp2) HCQ_PROMOTING(expm1) HCQ_PROMOTING(log) HCQ_PROMOTING(log2)
HCQ_PROMOTING(log10) HCQ_PROMOTING(log1p) HCQ_PROMOTING(sin) HCQ_PROMOTING(cos) HCQ_PROMOTING(tan)
HCQ_PROMOTING(asin) HCQ_PROMOTING(acos) HCQ_PROMOTING(atan) HCQ_PROMOTING(atan2) HCQ_PROMOTING(sinh)
HCQ_PROMOTING(cosh) HCQ_PROMOTING(tanh) HCQ_PROMOTING(erf) HCQ_PROMOTING(lgamma) HCQ_PROMOTING(tgamma)
#undef HCQ_PROMOTING

using namespace __hcq_math;
namespace std { using ::printf; }

// A virtual destructor refers to these, and NVRTC's would bring in its heap. A kernel that allocates is refused.
inline __device__ void operator delete(void *) noexcept {}
inline __device__ void operator delete(void *, size_t) noexcept {}
