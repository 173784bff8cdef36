// CUDA's 8-bit floats, which are only stored and converted.
#pragma once

#include <cuda_bf16.h>

typedef unsigned char __nv_fp8_storage_t;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

#pragma clang force_cuda_host_device begin

inline __nv_fp8_storage_t __nv_cvt_float_to_fp8(float x, __nv_saturation_t saturation,
                                                __nv_fp8_interpretation_t format) {
  if (x != x) return 0x7f;
  bool e4m3 = format == __NV_E4M3;
  int fraction_bits = e4m3 ? 3 : 2, least_exponent = e4m3 ? -6 : -14, largest = e4m3 ? 0x7e : 0x7b;
  float magnitude = fminf(fabsf(x), 0x1p20f);
  int exponent = max(int(__float_as_uint(magnitude) >> 23) - 127, least_exponent);
  // The leading one, and a rounding up to the next power of two, carry into the exponent's bits.
  int code = ((exponent - least_exponent) << fraction_bits) + int(rintf(ldexpf(magnitude, fraction_bits - exponent)));
  return signbit(x) << 7 | min(code, largest + (saturation == __NV_NOSAT));
}

inline __nv_fp8_storage_t __nv_cvt_double_to_fp8(double x, __nv_saturation_t saturation,
                                                 __nv_fp8_interpretation_t format) {
  return __nv_cvt_float_to_fp8(__hcq::to_float_for_narrowing(x), saturation, format);
}

inline __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t code, __nv_fp8_interpretation_t format) {
  if (format == __NV_E5M2) return __ushort_as_half(code << 8);
  if ((code & 0x7f) == 0x7f) return CUDART_NAN_FP16;
  return __half(256 * float(__ushort_as_half((code & 0x80) << 8 | (code & 0x7f) << 7)));
}

#define HCQ_FP8(name, format)                                                                     \
  struct __nv_fp8_##name {                                                                        \
    __nv_fp8_storage_t __x;                                                                       \
    __nv_fp8_##name() = default;                                                                  \
    template <class T> requires(__hcq::number<T> || __hcq::one_of<T, __half, __nv_bfloat16>)      \
    explicit __nv_fp8_##name(T x)                                                                 \
        : __x(__nv_cvt_float_to_fp8(__hcq::to_float_for_narrowing(x), __NV_SATFINITE, format)) {} \
    template <class T> requires(__hcq::number<T> || __hcq::one_of<T, __half, __nv_bfloat16>)      \
    explicit operator T() const { return T(__half(__nv_cvt_fp8_to_halfraw(__x, format))); }       \
  };
HCQ_FP8(e4m3, __NV_E4M3)
HCQ_FP8(e5m2, __NV_E5M2)
#undef HCQ_FP8

#pragma clang force_cuda_host_device end
