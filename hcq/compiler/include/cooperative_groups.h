// The cooperative groups that need no special launch: blocks, and parts of a warp. NVIDIA's own need all of CCCL.
#pragma once

#include <hcq_std.h>

#ifdef __AMDGCN__
#pragma clang force_cuda_host_device begin
#endif

namespace __hcq {

inline unsigned rank_in_block() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
inline unsigned threads_in_block() { return blockDim.x * blockDim.y * blockDim.z; }
inline unsigned lane_in_warp() { return rank_in_block() % 32; }
inline unsigned tile_mask(unsigned size) { return ~0u >> (32 - size) << (lane_in_warp() & -size); }

}  // namespace __hcq

namespace cooperative_groups {

class thread_group {
 public:
  explicit thread_group(unsigned lanes) : lanes(lanes) {}
  unsigned size() const { return lanes ? __popc(lanes) : __hcq::threads_in_block(); }
  unsigned num_threads() const { return size(); }
  unsigned thread_rank() const {
    return lanes ? __popc(lanes & ((1u << __hcq::lane_in_warp()) - 1)) : __hcq::rank_in_block();
  }
  void sync() const { lanes ? __syncwarp(lanes) : __syncthreads(); }

  unsigned lanes;  // of this warp, or 0 for the whole block
};

struct thread_block : thread_group {
  thread_block() : thread_group(0) {}
  static unsigned size() { return __hcq::threads_in_block(); }
  static unsigned num_threads() { return size(); }
  static unsigned thread_rank() { return __hcq::rank_in_block(); }
  static void sync() { __syncthreads(); }
  static dim3 group_index() { return {blockIdx.x, blockIdx.y, blockIdx.z}; }
  static dim3 thread_index() { return {threadIdx.x, threadIdx.y, threadIdx.z}; }
  static dim3 dim_threads() { return {blockDim.x, blockDim.y, blockDim.z}; }
  static dim3 group_dim() { return dim_threads(); }
};

struct grid_group {
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long block_rank() {
    return (1ull * blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }
  static unsigned long long size() { return num_blocks() * thread_block::size(); }
  static unsigned long long num_threads() { return size(); }
  static unsigned long long thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
  static dim3 block_index() { return thread_block::group_index(); }
  static dim3 dim_blocks() { return {gridDim.x, gridDim.y, gridDim.z}; }
  static dim3 group_dim() { return dim_blocks(); }
  template <bool Cooperative = false> static void sync() {
    static_assert(Cooperative, "hcq has no cooperative launch, so a grid cannot synchronize; split the kernel in two");
  }
};

// What tiles and coalesced groups share. A Group translates between its ranks and the warp's lanes.
template <class Group> struct __warp_group : thread_group {
  __warp_group(unsigned lanes, unsigned index, unsigned count) : thread_group(lanes), index(index), count(count) {}
  unsigned meta_group_rank() const { return index; }
  unsigned meta_group_size() const { return count; }
  void sync() const { __syncwarp(lanes); }

  int any(int vote) const { return __any_sync(lanes, vote); }
  int all(int vote) const { return __all_sync(lanes, vote); }
  unsigned ballot(int vote) const { return self().to_ranks(__ballot_sync(lanes, vote)); }
  template <class T> unsigned match_any(T value) const { return self().to_ranks(__match_any_sync(lanes, value)); }
  template <class T> unsigned match_all(T value, int &equal) const {
    return self().to_ranks(__match_all_sync(lanes, value, &equal));
  }

  template <class T> T shfl(T value, unsigned rank) const {
    unsigned words[(sizeof(T) + 3) / 4] = {}, lane = self().to_lane(rank % self().size());
    memcpy(words, &value, sizeof(T));
    for (unsigned &word : words) word = __shfl_sync(lanes, word, lane);
    memcpy(&value, words, sizeof(T));
    return value;
  }
  template <class T> T shfl_up(T value, unsigned delta) const { return shfl_if(value, self().thread_rank() - delta); }
  template <class T> T shfl_down(T value, unsigned delta) const { return shfl_if(value, self().thread_rank() + delta); }
  template <class T> T shfl_xor(T value, unsigned flip) const { return shfl_if(value, self().thread_rank() ^ flip); }

 private:
  const Group &self() const { return static_cast<const Group &>(*this); }
  template <class T> T shfl_if(T value, unsigned rank) const {
    return shfl(value, rank < self().size() ? rank : self().thread_rank());
  }

  unsigned index, count;
};

template <unsigned Size, class Parent = void> struct thread_block_tile;

template <unsigned Size> struct thread_block_tile<Size, void> : __warp_group<thread_block_tile<Size>> {
  static_assert(Size && Size <= 32 && !(Size & (Size - 1)), "in hcq a tile has 1, 2, 4, 8, 16 or 32 threads");
  thread_block_tile(unsigned index, unsigned count)
      : __warp_group<thread_block_tile>(__hcq::tile_mask(Size), index, count) {}
  static constexpr unsigned size() { return Size; }
  static constexpr unsigned num_threads() { return Size; }
  static unsigned thread_rank() { return __hcq::rank_in_block() % Size; }
  static unsigned to_lane(unsigned rank) { return (__hcq::lane_in_warp() & -Size) + rank; }
  static unsigned to_ranks(unsigned mask) { return (mask & __hcq::tile_mask(Size)) >> to_lane(0); }
};

template <unsigned Size, class Parent> struct thread_block_tile : thread_block_tile<Size> {
  thread_block_tile(const thread_block_tile<Size> &tile) : thread_block_tile<Size>(tile) {}
};

struct coalesced_group : __warp_group<coalesced_group> {
  explicit coalesced_group(unsigned lanes, unsigned index = 0, unsigned count = 1)
      : __warp_group(lanes, index, count) {}
  unsigned to_lane(unsigned rank) const { return __fns(lanes, 0, rank + 1); }
  unsigned to_ranks(unsigned mask) const {
    unsigned ranks = 0;
    for (unsigned left = mask & lanes; left; left &= left - 1) ranks |= 1u << __popc(lanes & ((left & -left) - 1));
    return ranks;
  }
};

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }
inline thread_block_tile<1> this_thread() { return {__hcq::rank_in_block(), __hcq::threads_in_block()}; }
inline coalesced_group coalesced_threads() { return coalesced_group(__activemask()); }
template <class Group> void sync(const Group &group) { group.sync(); }
template <class Group> void synchronize(const Group &group) { group.sync(); }

template <unsigned Size, class Parent> thread_block_tile<Size, Parent> tiled_partition(const Parent &parent) {
  static_assert(!std::is_same_v<Parent, coalesced_group>, "a coalesced group is split by tiled_partition(group, size)");
  return thread_block_tile<Size>(parent.thread_rank() / Size, (parent.size() + Size - 1) / Size);
}

inline coalesced_group tiled_partition(const thread_group &parent, unsigned size) {
  assert(size && size <= 32 && !(size & (size - 1)));
  unsigned index = parent.thread_rank() / size;
  unsigned lanes = parent.lanes ? __match_any_sync(parent.lanes, index) : __hcq::tile_mask(size);
  return coalesced_group(lanes, index, (parent.size() + size - 1) / size);
}

template <class Group, class Label> coalesced_group labeled_partition(const __warp_group<Group> &parent, Label label) {
  return coalesced_group(__match_any_sync(parent.lanes, (unsigned long long)label));
}

template <class Group> coalesced_group binary_partition(const __warp_group<Group> &parent, bool side) {
  return coalesced_group(__match_any_sync(parent.lanes, int(side)), side, 2);
}

template <class T> struct plus { T operator()(T a, T b) const { return a + b; } };
template <class T> struct less { T operator()(T a, T b) const { return b < a ? b : a; } };
template <class T> struct greater { T operator()(T a, T b) const { return a < b ? b : a; } };
template <class T> struct bit_and { T operator()(T a, T b) const { return a & b; } };
template <class T> struct bit_or { T operator()(T a, T b) const { return a | b; } };
template <class T> struct bit_xor { T operator()(T a, T b) const { return a ^ b; } };

template <class Group, class T, class Combine = plus<T>>
T inclusive_scan(const Group &group, T value, Combine combine = {}) {
  for (unsigned delta = 1; delta < group.size(); delta *= 2) {
    T before = group.shfl_up(value, delta);
    if (group.thread_rank() >= delta) value = combine(before, value);
  }
  return value;
}

template <class Group, class T, class Combine = plus<T>>
T exclusive_scan(const Group &group, T value, Combine combine = {}) {
  T before = group.shfl_up(inclusive_scan(group, value, combine), 1);
  return group.thread_rank() ? before : T{};
}

template <class Group, class T, class Combine> T reduce(const Group &group, T value, Combine combine) {
  if constexpr (std::is_same_v<Group, coalesced_group>) {
    return group.shfl(inclusive_scan(group, value, combine), group.size() - 1);
  } else {
    for (unsigned flip = group.size() / 2; flip; flip /= 2) value = combine(value, group.shfl_xor(value, flip));
    return value;
  }
}

// The copy is made at once, so waiting for it is meeting the other threads.
template <class Group, class T> void memcpy_async(const Group &group, T *dest, const T *src, size_t nbytes) {
  size_t whole = nbytes / sizeof(T);
  for (size_t i = group.thread_rank(); i < whole; i += group.size()) dest[i] = src[i];
  if (group.thread_rank() == 0) memcpy(dest + whole, src + whole, nbytes % sizeof(T));
}
template <class Group> void wait(const Group &group) { group.sync(); }
template <unsigned Stages, class Group> void wait_prior(const Group &group) { group.sync(); }

}  // namespace cooperative_groups

#ifdef __AMDGCN__
#pragma clang force_cuda_host_device end
#endif
