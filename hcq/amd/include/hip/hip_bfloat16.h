// HIP's older bfloat16, which is another type than __hip_bfloat16.
#pragma once

#include <hip/hip_bf16.h>

#pragma clang force_cuda_host_device begin

struct hip_bfloat16 {
  uint16_t data;

  enum truncate_t { truncate };
  hip_bfloat16() = default;
  explicit hip_bfloat16(float x) : data(__bfloat16_as_ushort(x)) {}
  explicit hip_bfloat16(float x, truncate_t) : data(__bfloat16_as_ushort(__float2bfloat16_rz(x))) {}
  static hip_bfloat16 round_to_bfloat16(float x) { return hip_bfloat16(x); }
  static hip_bfloat16 round_to_bfloat16(float x, truncate_t) { return hip_bfloat16(x, truncate); }

  operator float() const { return __uint_as_float(unsigned(data) << 16); }
  hip_bfloat16 &operator=(float x) { return *this = hip_bfloat16(x); }
  hip_bfloat16 operator-() const { return hip_bfloat16(-float(*this)); }
};

#define HCQ_OPERATOR(op)                                                                                         \
  inline hip_bfloat16 operator op(hip_bfloat16 a, hip_bfloat16 b) { return hip_bfloat16(float(a) op float(b)); } \
  inline hip_bfloat16 &operator op##=(hip_bfloat16 &a, hip_bfloat16 b) { return a = a op b; }
HCQ_OPERATOR(+) HCQ_OPERATOR(-) HCQ_OPERATOR(*) HCQ_OPERATOR(/)
#undef HCQ_OPERATOR

#pragma clang force_cuda_host_device end
