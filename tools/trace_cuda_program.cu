// Runs the kernels of `hcq selftest` through CUDA, for trace_cuda.c to record. That file says how.

#include <cstdio>
#include <cstdlib>

#include "../hcq/cli/selftest/kernels.cu"

extern "C" void trace_cuda_mark(const char *label) __attribute__((weak));

static void check(cudaError_t status, const char *what) {
  if (status == cudaSuccess) return;
  fprintf(stderr, "%s: %s\n", what, cudaGetErrorString(status));
  exit(1);
}

static void finish(const char *label) {
  check(cudaGetLastError(), label);
  check(cudaDeviceSynchronize(), label);
  if (trace_cuda_mark) trace_cuda_mark(label);
  printf("%s: ok\n", label);
}

static void steps(unsigned *first, unsigned *second, cudaStream_t stream) {
  for (unsigned lap = 0; lap < 2; lap++) {
    step<<<32, 1, 0, stream>>>(second, first, lap);
    step<<<32, 1, 0, stream>>>(first, second, lap);
  }
}

int main() {
  constexpr int FIXED_SHARED_BYTES = 256, WORDS = 2400 * 256;
  unsigned *first, *second, *host;
  int most_shared;
  cudaStream_t stream;
  check(cudaMalloc(&first, 4 * WORDS), "start");
  check(cudaMalloc(&second, 4 * WORDS), "start");
  check(cudaMallocHost(&host, 4 * WORDS), "start");
  check(cudaStreamCreate(&stream), "start");
  check(cudaDeviceGetAttribute(&most_shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0), "start");
  check(cudaFuncSetAttribute(shared, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared - FIXED_SHARED_BYTES),
        "start");
  finish("start");

  check(cudaMemsetAsync(first, 1, 4 * WORDS, stream), "fill");
  check(cudaMemcpyAsync(host, first, 4 * WORDS, cudaMemcpyDeviceToHost, stream), "copy out");
  check(cudaMemcpyAsync(second, host, 4 * WORDS, cudaMemcpyHostToDevice, stream), "copy in");
  finish("copies and fills");

  for (int lap = 0; lap < 2; lap++) {  // the first also loads the code
    store<<<1, 1, 0, stream>>>(first, 0xC0FFEE);
    finish("one thread");
  }
  shape<<<dim3(2, 3, 4), dim3(5, 6, 7), 0, stream>>>(first, second);
  finish("grid");

  const int sizes[] = {FIXED_SHARED_BYTES, 48 << 10, 99 << 10, most_shared};
  for (int nbytes : sizes) {
    char label[64];
    snprintf(label, sizeof label, "%d bytes of shared memory", nbytes);
    shared<<<400, 64, nbytes - FIXED_SHARED_BYTES, stream>>>(first, (nbytes - FIXED_SHARED_BYTES) / 4);
    finish(label);
  }
  stack<<<2400, 256, 0, stream>>>(first, 5);
  finish("stacks");
  data<<<1, 1, 0, stream>>>(first, 1, Words{{50, 51, 52, 53, 54, 55, 56, 57}});
  finish("variables");
  steps(first, second, stream);
  finish("launch order");

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capture");
  steps(first, second, stream);
  check(cudaStreamEndCapture(stream, &graph), "capture");
  check(cudaGraphInstantiate(&executable, graph, 0), "capture");
  for (int lap = 0; lap < 2; lap++) {
    check(cudaGraphLaunch(executable, stream), "graph replay");
    finish("graph replay");
  }
}
