// Makes NVIDIA's CCCL take clang for NVRTC, which has no host library either, and the chip for an sm_70: the last that
// has nothing asynchronous. Its inline PTX is translated later.
#pragma once

#define __HCQ_CCCL 1
#define __CUDACC_RTC__ 1
#define __NV_BUILTIN_INITIALIZER_LIST 1
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 9
#define CUDART_VERSION 12090
#define CUDA_VERSION 12090
#ifndef __CUDA_ARCH__
#define __CUDA_ARCH__ 700
#endif
#define __CUDA_ARCH_LIST__ __CUDA_ARCH__
#define CCCL_DISABLE_NVFP8_SUPPORT
#undef __clang__
#undef __GNUC__

#pragma clang force_cuda_host_device begin

// NVRTC has these built in.
namespace std {
template <class T> using __bare = __hcq::like<__remove_reference_t(T)>;
template <class T> constexpr __bare<T> &&move(T &&x) { return static_cast<__bare<T> &&>(x); }
template <class T> constexpr T &&forward(__bare<T> &x) { return static_cast<T &&>(x); }
template <class> struct tuple_size;
template <size_t, class> struct tuple_element;
}  // namespace std

// Constants are in global memory here.
inline unsigned __isConstant(const void *) { return false; }
inline unsigned __isGridConstant(const void *) { return false; }
inline void __brkpt() { __trap(); }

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

// As under NVRTC, a function without a qualifier is device code.
#pragma clang force_cuda_host_device begin
