// CUDA's nv_bfloat16 and nv_bfloat162.
#pragma once

#include <cuda_fp16.h>

#pragma clang force_cuda_host_device begin
namespace __hcq {

// The product is exact in float. What the sum loses goes into its last bit, so that only the caller rounds.
inline float narrow_fma(__bf16 a, __bf16 b, __bf16 c) {
  float sum = fma(float(a), float(b), float(c)), lost = exact_sum(__fmul_rn(a, b), float(c)).low;
  bool inexact = lost < 0 || lost > 0;
  return inexact && __float_as_uint(sum) % 2 == 0 ? nextafter(sum, copysign(INFINITY, lost)) : sum;
}

}  // namespace __hcq
#pragma clang force_cuda_host_device end

#define HCQ_ONE __nv_bfloat16
#define HCQ_TWO __nv_bfloat162
#define HCQ_RAW __nv_bfloat16_raw
#define HCQ_RAW_TWO __nv_bfloat162_raw
#define HCQ_NATIVE __bf16
#define HCQ_NAME(before, after) before##bfloat16##after
#include <hcq_narrow.h>

typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;

#pragma clang force_cuda_host_device begin
inline __nv_bfloat162 __bfloat162bfloat162(__nv_bfloat16 x) { return {x, x}; }
HCQ_CONVERSION(float2bfloat16, float, __nv_bfloat16)
HCQ_INTEGER_CONVERSIONS(bfloat16, __nv_bfloat16)
HCQ_BOTH_WAYS(bfloat16, __nv_bfloat16, short, short)
HCQ_BOTH_WAYS(bfloat16, __nv_bfloat16, ushort, unsigned short)
#pragma clang force_cuda_host_device end
