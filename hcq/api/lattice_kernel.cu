// Copies or fills runs of `width` bytes that lie along several axes: whatever a copy engine's packets cannot describe.
struct Axis { size_t length, dest_pitch, src_pitch; };
template <int N> struct Axes { Axis each[N]; };  // the innermost first

template <typename Unit>
__device__ void move(char *dest, const char *src, size_t offset, Unit pattern) {
  *reinterpret_cast<Unit *>(dest) = src ? *reinterpret_cast<const Unit *>(src + offset) : pattern;
}

// Without a source it repeats the eight bytes of `pattern`, from the start of each run.
template <int N>
__device__ __forceinline__ void move_runs(char *dest, const char *src, size_t pattern, size_t nbytes, size_t width, int rank,
                                          const Axes<N> &axes) {
  unsigned bits = uintptr_t(dest) | uintptr_t(src) | width | sizeof(uint4);
#pragma unroll 1
  for (int axis = 0; axis < rank; axis++) bits |= axes.each[axis].dest_pitch | axes.each[axis].src_pitch;
  unsigned unit = bits & -bits;  // the widest that all of them allow
  size_t thread = size_t(blockIdx.x) * blockDim.x + threadIdx.x, threads = size_t(gridDim.x) * blockDim.x;
#pragma unroll 1
  for (size_t byte = thread * unit; byte < nbytes; byte += threads * unit) {
    // `rest` counts along the axis whose pitches these are, and on through the later ones.
    size_t rest = byte, length = width, dest_pitch = 1, src_pitch = 1, to = 0, from = 0, column = byte;
#pragma unroll 1
    for (int axis = 0; axis < rank; axis++) {
      size_t outer = rest / length, index = rest - outer * length;
      if (!axis) column = index;
      to += index * dest_pitch, from += index * src_pitch;
      rest = outer, length = axes.each[axis].length;
      dest_pitch = axes.each[axis].dest_pitch, src_pitch = axes.each[axis].src_pitch;
    }
    to += rest * dest_pitch, from += rest * src_pitch;
    size_t value = pattern >> column % 8 * 8;
    unsigned low = value, high = value >> 32;
    if (unit == 16) move(dest + to, src, from, make_uint4(low, high, low, high));
    else if (unit == 8) move(dest + to, src, from, value);
    else if (unit == 4) move(dest + to, src, from, low);
    else if (unit == 2) move<unsigned short>(dest + to, src, from, low);
    else move<unsigned char>(dest + to, src, from, low);
  }
}

extern "C" __global__ void move_lattice(char *dest, const char *src, size_t pattern, size_t nbytes, size_t width, int rank,
                                        const Axes<3> axes) {
  move_runs(dest, src, pattern, nbytes, width, rank, axes);
}

extern "C" __global__ void move_deep_lattice(char *dest, const char *src, size_t pattern, size_t nbytes, size_t width, int rank,
                                             const Axes<32> axes) {
  move_runs(dest, src, pattern, nbytes, width, rank, axes);
}
