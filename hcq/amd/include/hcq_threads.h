// Where a thread stands, and how threads meet: barriers, fences, votes and shuffles.
#pragma once

namespace __hcq {

template <class To, class From> constexpr To bit_cast(From value) { return __builtin_bit_cast(To, value); }

// Offsets are those of code object version 5.
template <class T> __forceinline__ T hidden_argument(int offset) {
  using constant_byte = const __attribute__((address_space(4))) char;
  using constant_value = const __attribute__((address_space(4))) T;
  return *(constant_value *)((constant_byte *)__builtin_amdgcn_implicitarg_ptr() + offset);
}

#define HCQ_COORDINATES(name, first, second, third)            \
  struct name {                                                \
    __declspec(property(get = get_x)) unsigned x;              \
    __declspec(property(get = get_y)) unsigned y;              \
    __declspec(property(get = get_z)) unsigned z;              \
    static __forceinline__ unsigned get_x() { return first; }  \
    static __forceinline__ unsigned get_y() { return second; } \
    static __forceinline__ unsigned get_z() { return third; }  \
    operator uint3() const { return {x, y, z}; }               \
    operator dim3() const { return {x, y, z}; }                \
  };

HCQ_COORDINATES(thread_index, __builtin_amdgcn_workitem_id_x(), __builtin_amdgcn_workitem_id_y(),
                __builtin_amdgcn_workitem_id_z())
HCQ_COORDINATES(block_index, __builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(),
                __builtin_amdgcn_workgroup_id_z())
HCQ_COORDINATES(block_size, hidden_argument<uint16_t>(12), hidden_argument<uint16_t>(14), hidden_argument<uint16_t>(16))
HCQ_COORDINATES(grid_size, hidden_argument<uint32_t>(0), hidden_argument<uint32_t>(4), hidden_argument<uint32_t>(8))
#undef HCQ_COORDINATES

}  // namespace __hcq

static constexpr __device__ __hcq::thread_index threadIdx;
static constexpr __device__ __hcq::block_index blockIdx;
static constexpr __device__ __hcq::block_size blockDim;
static constexpr __device__ __hcq::grid_size gridDim;
constexpr int warpSize = 32;

__forceinline__ void __threadfence_block() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup"); }
__forceinline__ void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
__forceinline__ void __threadfence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }

__forceinline__ void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__forceinline__ void __syncwarp(unsigned = ~0u) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

__device__ inline int __syncthreads_count(int predicate) {
  __shared__ int count;
  count = 0;
  __syncthreads();
  if (predicate) __hip_atomic_fetch_add(&count, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
  __syncthreads();
  int result = count;
  __syncthreads();  // the next call clears the count
  return result;
}
inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
inline int __syncthreads_and(int predicate) { return __syncthreads_count(!predicate) == 0; }

__forceinline__ unsigned __activemask() { return __builtin_amdgcn_ballot_w32(true); }
__forceinline__ unsigned __ballot_sync(unsigned mask, int vote) { return __builtin_amdgcn_ballot_w32(vote) & mask; }
__forceinline__ int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
__forceinline__ int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
__forceinline__ int __uni_sync(unsigned mask, int vote) { return __all_sync(mask, vote) | !__any_sync(mask, vote); }

namespace __hcq {

__forceinline__ int lane() { return __builtin_amdgcn_mbcnt_lo(~0u, 0); }

template <class T> __forceinline__ T from_lane(T value, int source) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (int &word : words) word = __builtin_amdgcn_ds_bpermute(source << 2, word);
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}

// Visits every active lane and not just those of the mask, since groups with other masks may be here at the same time.
template <class T, class Result, class Step> Result fold_lanes(unsigned mask, T value, Result result, Step step) {
  for (unsigned left = __activemask(); left; left &= left - 1) {
    int source = __builtin_ctz(left);
    T theirs = from_lane(value, source);
    result = mask >> source & 1 ? step(result, theirs, source) : result;
  }
  return result;
}

}  // namespace __hcq

template <class T> __forceinline__ T __shfl_sync(unsigned, T value, int source, int width = warpSize) {
  return __hcq::from_lane(value, (__hcq::lane() & -width) | (source & (width - 1)));
}

template <class T> __forceinline__ T __shfl_up_sync(unsigned, T value, unsigned delta, int width = warpSize) {
  int self = __hcq::lane(), source = self - (delta & 31);
  return __hcq::from_lane(value, source < (self & -width) ? self : source);
}

template <class T> __forceinline__ T __shfl_down_sync(unsigned, T value, unsigned delta, int width = warpSize) {
  int self = __hcq::lane(), source = self + (delta & 31);
  return __hcq::from_lane(value, source > (self | (width - 1)) ? self : source);
}

template <class T> __forceinline__ T __shfl_xor_sync(unsigned, T value, int flip, int width = warpSize) {
  int self = __hcq::lane(), source = self ^ (flip & 31);
  return __hcq::from_lane(value, source > (self | (width - 1)) ? self : source);
}

template <class T> unsigned __match_any_sync(unsigned mask, T value) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  return __hcq::fold_lanes(mask, bits, 0u, [=](unsigned found, uint64_t theirs, int source) {
    return found | unsigned(theirs == bits) << source;
  });
}

template <class T> unsigned __match_all_sync(unsigned mask, T value, int *all_equal) {
  unsigned present = __activemask() & mask;
  *all_equal = __match_any_sync(mask, value) == present;
  return *all_equal ? mask : 0;
}

#define HCQ_REDUCE(name, T, identity, combined)                                                    \
  inline T __reduce_##name##_sync(unsigned mask, T value) {                                        \
    return __hcq::fold_lanes(mask, value, T(identity), [](T a, T b, int) { return T(combined); }); \
  }

HCQ_REDUCE(add, int, 0, unsigned(a) + b)
HCQ_REDUCE(min, int, INT_MAX, a < b ? a : b)
HCQ_REDUCE(max, int, INT_MIN, a < b ? b : a)
HCQ_REDUCE(add, unsigned, 0, a + b)
HCQ_REDUCE(min, unsigned, UINT_MAX, a < b ? a : b)
HCQ_REDUCE(max, unsigned, 0, a < b ? b : a)
HCQ_REDUCE(and, unsigned, UINT_MAX, a & b)
HCQ_REDUCE(or, unsigned, 0, a | b)
HCQ_REDUCE(xor, unsigned, 0, a ^ b)
#undef HCQ_REDUCE
