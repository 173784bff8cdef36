extern "C" {

// The values that are live across the call show whether printf keeps its caller's registers.
__global__ void tell(unsigned *out) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, value = out[thread];
  printf("%u %s %.1f\n", thread, thread % 2 ? "odd" : "even", 0.5 * value);
  out[thread] = value + thread;
}

__global__ void refuse(unsigned block, unsigned thread) {
  assert(blockIdx.x != block || threadIdx.x != thread);
  __syncthreads();
}
}
