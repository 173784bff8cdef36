// Makes NVIDIA's CCCL take clang for NVRTC, which has no host library either, and the chip for an sm_70: the last that
// has nothing asynchronous. Its inline PTX is translated later.
#pragma once

#define __HCQ_CCCL 1
#define __CUDACC_RTC__ 1
#define __NV_BUILTIN_INITIALIZER_LIST 1
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define CUDART_VERSION 13000
#define CUDA_VERSION 13000
#ifndef __CUDA_ARCH__
#define __CUDA_ARCH__ 700
#endif
#define __CUDA_ARCH_LIST__ __CUDA_ARCH__
#define CCCL_DISABLE_NVFP8_SUPPORT
#undef __clang__
#undef __GNUC__

#pragma clang force_cuda_host_device begin

// CUDA 13's vectors of four 8-byte numbers.
#define HCQ_ALIGNED(name, T)                                                            \
  struct alignas(16) name##4_16a { T x, y, z, w; };                                     \
  struct alignas(32) name##4_32a { T x, y, z, w; };                                     \
  constexpr name##4_16a make_##name##4_16a(T x, T y, T z, T w) { return {x, y, z, w}; } \
  constexpr name##4_32a make_##name##4_32a(T x, T y, T z, T w) { return {x, y, z, w}; }

HCQ_ALIGNED(long, long)
HCQ_ALIGNED(ulong, unsigned long)
HCQ_ALIGNED(longlong, long long)
HCQ_ALIGNED(ulonglong, unsigned long long)
HCQ_ALIGNED(double, double)
#undef HCQ_ALIGNED

// Constants are in global memory here.
inline unsigned __isConstant(const void *) { return false; }
inline unsigned __isGridConstant(const void *) { return false; }

// Named by declarations that device code does not use.
enum cudaDeviceAttr {};
enum cudaSharedMemConfig { cudaSharedMemBankSizeFourByte = 1, cudaSharedMemBankSizeEightByte };
enum cudaError { cudaSuccess, cudaErrorInvalidValue };
typedef cudaError cudaError_t;
typedef struct CUstream_st *cudaStream_t;
constexpr cudaStream_t cudaStreamLegacy = nullptr;
namespace cub {
template <class Stream> cudaError_t SyncStream(Stream);
}

#pragma clang force_cuda_host_device end

// LLVM's builtins for sin, exp and the like are the hardware's approximations. Without them CCCL calls the prelude's.
#include <cuda/std/version>
#undef _CCCL_CHECK_BUILTIN
#define _CCCL_CHECK_BUILTIN(name) 0
#define __builtin_sincosf(...) ::sincosf(__VA_ARGS__)
#define __builtin_sincos(...) ::sincos(__VA_ARGS__)
