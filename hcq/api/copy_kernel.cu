// Copies bytes that do not overlap. Each block takes a tile, in the widest units that both addresses allow.
constexpr unsigned THREADS = 256;
constexpr unsigned TILE_BYTES = THREADS * sizeof(uint4);

template <typename Unit>
__device__ void copy_tile(char *dest, const char *src, unsigned nbytes) {
  unsigned units = nbytes / sizeof(Unit), rest = units * sizeof(Unit) + threadIdx.x;
#pragma unroll
  for (unsigned turn = 0; turn < sizeof(uint4) / sizeof(Unit); turn++) {
    unsigned unit = turn * THREADS + threadIdx.x;
    if (unit < units) reinterpret_cast<Unit *>(dest)[unit] = reinterpret_cast<const Unit *>(src)[unit];
  }
  if (rest < nbytes) dest[rest] = src[rest];
}

extern "C" __global__ void copy_bytes(char *__restrict__ dest, const char *__restrict__ src, size_t nbytes) {
  size_t start = size_t(blockIdx.x) * TILE_BYTES;
  unsigned length = nbytes - start < TILE_BYTES ? nbytes - start : TILE_BYTES;
  uintptr_t both = uintptr_t(dest) | uintptr_t(src);
  if (both % sizeof(uint4) == 0) copy_tile<uint4>(dest + start, src + start, length);
  else if (both % sizeof(uint32_t) == 0) copy_tile<uint32_t>(dest + start, src + start, length);
  else copy_tile<char>(dest + start, src + start, length);
}
