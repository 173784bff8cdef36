// CUDA's half and half2.
#pragma once

#pragma clang force_cuda_host_device begin
namespace __hcq {

template <class T> float to_float_for_narrowing(T x) {
  if constexpr (__is_enum(T)) return to_float_for_narrowing(static_cast<__underlying_type(T)>(x));
  else if constexpr (sizeof(T) <= 2 || same<T, float>) return x;
  else return convert<float, rounding::to_odd>(x);
}

inline _Float16 narrow_fma(_Float16 a, _Float16 b, _Float16 c) { return __builtin_fmaf16(a, b, c); }

}  // namespace __hcq
#pragma clang force_cuda_host_device end

#define HCQ_ONE __half
#define HCQ_TWO __half2
#define HCQ_RAW __half_raw
#define HCQ_RAW_TWO __half2_raw
#define HCQ_NATIVE _Float16
#define HCQ_NAME(before, after) before##half##after
#include <hcq_narrow.h>

typedef __half half, nv_half, __nv_half;
typedef __half2 half2, nv_half2, __nv_half2;

#pragma clang force_cuda_host_device begin
inline __half2 __half2half2(__half x) { return {x, x}; }
HCQ_CONVERSION(float2half, float, __half)
HCQ_INTEGER_CONVERSIONS(half, __half)
HCQ_BOTH_WAYS(half, __half, short, short)
HCQ_BOTH_WAYS(half, __half, ushort, unsigned short)
#pragma clang force_cuda_host_device end
