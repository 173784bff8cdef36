// Asynchronous copies from global to shared memory. AMD has none, so there the copy is made at once.
#pragma once

#ifdef __AMDGCN__

__device__ inline void __pipeline_memcpy_async(void *dest, const void *src, size_t nbytes, size_t zeros = 0) {
  memcpy(__builtin_assume_aligned(dest, 4), __builtin_assume_aligned(src, 4), nbytes - zeros);
  memset((char *)dest + nbytes - zeros, 0, zeros);
}
__device__ inline void __pipeline_commit() {}
__device__ inline void __pipeline_wait_prior(size_t) {}

#else

inline void __pipeline_memcpy_async(void *dest, const void *src, size_t nbytes, size_t zeros = 0) {
  unsigned to = __cvta_generic_to_shared(dest), length = nbytes - zeros;
  size_t from = __cvta_generic_to_global(src);
#define HCQ_COPY(form, size) \
  asm volatile("cp.async." form ".shared.global [%0], [%1], " size ", %2;" ::"r"(to), "l"(from), "r"(length) : "memory")
  if (nbytes == 16) HCQ_COPY("cg", "16");
  else if (nbytes == 8) HCQ_COPY("ca", "8");
  else if (nbytes == 4) HCQ_COPY("ca", "4");
  else __trap();
#undef HCQ_COPY
}

inline void __pipeline_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// The instruction takes a constant, and leaving fewer groups pending is always safe.
template <int Most = 8> __forceinline__ void __pipeline_wait_prior(size_t pending) {
  if constexpr (Most > 0) {
    if (pending < Most) return __pipeline_wait_prior<Most - 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(Most) : "memory");
}

#endif
