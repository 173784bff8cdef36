// The tests of hcq.cond and hcq.while_loop. One thread reads the user's flag and sets the gates, which the engines read.

struct Gate {
  unsigned long long is_open;
  unsigned long long rounds;  // that its loop has begun
  unsigned long long zero;    // NVIDIA's engine compares `is_open` with the word 16 bytes on
};

// A view can start at any byte.
__device__ bool is_set(const unsigned char *flag) { return flag[0] | flag[1] | flag[2] | flag[3]; }

extern "C" __global__ void cond_test(Gate *then, Gate *otherwise, const unsigned char *flag) {
  bool holds = is_set(flag);
  then->is_open = holds;
  otherwise->is_open = !holds;
}

// Without a flag it only counts. A loop that ends leaves its gate as it found it, ready for an outer loop's next round.
extern "C" __global__ void while_loop_test(Gate *gate, const unsigned char *flag, unsigned at_most) {
  bool goes_on = gate->rounds < at_most && (!flag || is_set(flag));
  gate->rounds = goes_on ? gate->rounds + 1 : 0;
  gate->is_open = goes_on;
}

// For a profile: appends the timestamps of a body's run to its log, which hcq/graph/profiling/logs.py describes.
extern "C" __global__ void keep_timestamps(unsigned *count, unsigned run_bytes, unsigned capacity) {
  constexpr unsigned COUNT_BYTES = 64;
  if (*count == capacity) return;
  auto present = reinterpret_cast<unsigned long long *>(count + COUNT_BYTES / sizeof *count);
  unsigned words = run_bytes / sizeof *present, start = ++*count * words;
  for (unsigned word = 0; word < words; word++) present[start + word] = present[word];
}
