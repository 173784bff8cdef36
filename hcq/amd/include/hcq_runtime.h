// Memory functions, clocks and traps, and the calls that need a vendor's runtime.
#pragma once

__forceinline__ void *memcpy(void *dest, const void *src, size_t size) { return __builtin_memcpy(dest, src, size); }
__forceinline__ void *memset(void *dest, int byte, size_t size) { return __builtin_memset(dest, byte, size); }
__forceinline__ void *operator new(size_t, void *place) noexcept { return place; }

inline unsigned __isShared(const void *address) { return __builtin_amdgcn_is_shared(address); }
inline unsigned __isLocal(const void *address) { return __builtin_amdgcn_is_private(address); }
inline unsigned __isGlobal(const void *address) { return !__isShared(address) && !__isLocal(address); }

// The compiler wants it for `for (int i : {1, 2})`.
namespace std {

template <class T> class initializer_list {
  const T *first = nullptr;
  size_t count = 0;

 public:
  constexpr size_t size() const { return count; }
  constexpr const T *begin() const { return first; }
  constexpr const T *end() const { return first + count; }
};

}  // namespace std

typedef long clock_t;
inline long long clock64() { return __builtin_readcyclecounter(); }
inline clock_t clock() { return clock64(); }
inline void __nanosleep(unsigned) { __builtin_amdgcn_s_sleep(1); }

// A trap instruction is not reported on every chip, and a page fault is.
[[noreturn]] __forceinline__ void __trap() {
  *(volatile __attribute__((address_space(1))) int *)8 = 0;
  __builtin_amdgcn_endpgm();
}
#define __builtin_trap() __trap()

// These read the hidden argument that ROCm would serve them through. That lists it in the metadata of just the
// kernels that call them, which the loader then refuses by name.
namespace __hcq {

constexpr int heap = 96;

__forceinline__ void *use_service(int offset) {
  uint64_t service = hidden_argument<uint64_t>(offset);
  asm volatile("" : "+v"(service));
  return (void *)service;
}

}  // namespace __hcq

__forceinline__ void *malloc(size_t) { return __hcq::use_service(__hcq::heap); }
__forceinline__ void free(void *) { __hcq::use_service(__hcq::heap); }

// The compiler has declared these for the host, and only a pure device function may stand beside them.
#pragma clang force_cuda_host_device end
__device__ __forceinline__ void *operator new(size_t size) { return malloc(size); }
__device__ __forceinline__ void *operator new[](size_t size) { return malloc(size); }

// What the table of an abstract class holds in place of its missing functions.
extern "C" __device__ inline void __cxa_pure_virtual() { __trap(); }

// A virtual destructor refers to these. Nothing can reach them, since a kernel that allocates is refused.
__device__ inline void operator delete(void *) noexcept {}
__device__ inline void operator delete(void *, size_t) noexcept {}
__device__ inline void operator delete[](void *) noexcept {}
__device__ inline void operator delete[](void *, size_t) noexcept {}
#pragma clang force_cuda_host_device begin
