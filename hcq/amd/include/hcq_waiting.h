// Waiting for other waves and blocks, where the hardware has no barrier.
#pragma once

#pragma clang force_cuda_host_device begin
namespace __hcq {

// Reads a word of the block after a pause. Volatile keeps it an atomic instruction, by which a race checker tells a
// wait from a race.
template <class Word> __forceinline__ Word poll(volatile Word *word) {
  __builtin_amdgcn_s_sleep(1);
  return __hip_atomic_fetch_or(word, 0, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

// What a cooperative launch provides, in the layout of AMD's OCKL, so that one driver serves hipcc's kernels too.
struct grid_state {
  char unused[32];
  unsigned counter;  // the barriers passed in its upper half, and the blocks at the next one in its lower
  alignas(8) unsigned blocks;
};

// Reading it lists `hidden_multigrid_sync_arg` in the kernel's metadata. It is null in an ordinary launch.
__forceinline__ grid_state *this_grid_state() { return hidden_argument<grid_state *>(88); }

// For one thread of each block. Returns a token for `wait_for_grid`.
inline unsigned arrive_at_grid(grid_state *grid) {
  if (!grid) __trap();
  unsigned before = atomicAdd(&grid->counter, 1);
  __threadfence();
  if (before % 0x10000 == grid->blocks - 1) atomicAdd(&grid->counter, 0x10000 - grid->blocks);
  return before;
}

inline void wait_for_grid(grid_state *grid, unsigned token) {
  while ((__hip_atomic_load(&grid->counter, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT) ^ token) < 0x10000)
    __builtin_amdgcn_s_sleep(1);
}

}  // namespace __hcq
#pragma clang force_cuda_host_device end
