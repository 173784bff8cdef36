// The device's end of printf and assert, for both vendors. hcq/runtime/console.py is the host's.
//
// Messages go through a ring in host memory, where they can be read after a fault and during a hang. Atomics reach
// that memory only on some PCIe links, so all that threads contend for is in VRAM.
#pragma once

namespace __hcq::console {

using word = unsigned long long;

constexpr unsigned no_limit = ~0u;
constexpr word complete = 1ull << 32;  // in the first word of a message, beside its length in words

enum Cause : unsigned { none, assertion, bulk_copy_in_cluster };

struct Failure {
  Cause cause;
  unsigned line, block[3], thread[3];
  char expression[1024], file[1024], function[1024];
};

struct Mailbox {
  word consumed;  // by the host, which has zeroed those words
  word dropped;
  Failure failure;
  word ring[1];
};

struct State {
  volatile Mailbox *mailbox;
  word capacity;  // of the ring: a power of two
  word claimed;   // `assigned`, and claims that may yet be withdrawn
  word assigned;
  word dropped, unreported;
  word failures;
};

}  // namespace __hcq::console

// The loader supplies its address. AMD's linker leaves it undefined only if it is weak.
#ifdef __AMDGCN__
extern __device__ __attribute__((weak, visibility("default"))) __hcq::console::State __hcq_console;
#else
extern __device__ __hcq::console::State __hcq_console;
#endif

namespace __hcq::console {

// Counts all that it is given, and stores what fits. Without `room` it measures.
struct Writer {
  unsigned start = 0, room = 0, count = 0;
  volatile word *ring = nullptr;
  unsigned mask = 0;

  __device__ __forceinline__ void put(word value) {
    if (count < room) ring[(start + count) & mask] = value;
    count++;
  }

  // With a final zero, and padded to whole words.
  __device__ __forceinline__ void put_text(const char *text, unsigned limit) {
    constexpr word null_text = 0x296c6c756e28;  // "(null)"
    if (word(text) < 4096) return put(null_text);
    word bytes = 0;
#pragma unroll 1
    for (unsigned index = 0;; index++) {
      unsigned char byte = index < limit ? text[index] : 0;
      bytes |= word(byte) << index % 8 * 8;
      if (!byte || index % 8 == 7) put(bytes), bytes = 0;
      if (!byte) return;
    }
  }
};

// One thread at a time tells the host, or else an older count could arrive last.
__device__ __forceinline__ void count_dropped() {
  State &state = __hcq_console;
  if (atomicAdd(&state.unreported, 1ull)) return;
#pragma unroll 1
  for (word count = 1; count; count = atomicAdd(&state.unreported, -count) - count) {
    state.mailbox->dropped = atomicAdd(&state.dropped, count) + count;
    __threadfence_system();
  }
}

// Continues the message that has `room` words from `start`.
__device__ __forceinline__ Writer resume(unsigned start, unsigned room, unsigned count) {
  return {start, room, count, __hcq_console.mailbox->ring, unsigned(__hcq_console.capacity) - 1};
}

// Starts a message with so many words after its first. In a full ring it gets no room: waiting could last for ever.
// Two additions take the place of a compare-and-swap, which thousands of threads would retry for seconds.
__device__ __forceinline__ Writer begin(unsigned length) {
  State &state = __hcq_console;
  word room = length + 1;
  if (atomicAdd(&state.claimed, room) + room > state.mailbox->consumed + state.capacity) {
    atomicAdd(&state.claimed, -room);
    count_dropped();
    return resume(0, 0, 0);
  }
  Writer out = resume(atomicAdd(&state.assigned, room), room, 0);
  out.put(room);  // so that the host can step over a message that a fault cuts short
  return out;
}

__device__ __forceinline__ void finish(Writer out) {
  __threadfence_system();
  out.count = 0;
  out.put(complete | out.room);
}

// The format, then a word for each number and the text of each string. Returns how many arguments that took.
// hcq/runtime/printf.py finds the same conversions.
template <class Arguments> __device__ __forceinline__ int put_message(Writer &out, const char *format, Arguments in) {
  out.put_text(format, no_limit);
  int taken = 0;
  bool inside = false, is_wide = false;
  unsigned precision = no_limit;
#pragma unroll 1
  for (char c; (c = *format); format++) {
    auto is_any = [c](auto... choices) { return ((c == choices) | ...); };
    if (!inside) {
      inside = c == '%', is_wide = false, precision = no_limit;
    } else if (c == '.') {
      precision = 0;
    } else if (c >= '0' && c <= '9') {
      if (precision < 100'000'000) precision = 10 * precision + (c - '0');
    } else if (is_any('l', 'j', 'z', 't')) {
      is_wide = true;
    } else if (!is_any('-', '+', ' ', '#', 'h', 'L')) {
      inside = c == '*';
      bool is_integer = is_any('d', 'i', 'o', 'u', 'x', 'X');
      if (!is_integer && !is_any('*', 'c', 's', 'p', 'n', 'a', 'A', 'e', 'E', 'f', 'F', 'g', 'G')) continue;
      word value = in.take(is_any('*', 'c') || (is_integer && !is_wide) ? 4 : 8);
      taken++;
      if (c == 's') out.put_text((const char *)value, precision);
      else out.put(value);
      if (inside && precision != no_limit) precision = int(value) < 0 ? no_limit : unsigned(value);
    }
  }
  return taken;
}

// Returns what CUDA's printf does.
template <class Arguments> __device__ __forceinline__ int print(const char *format, Arguments arguments) {
  if (!format) return -1;
  Writer out;
#pragma unroll 1
  while (true) {  // first to measure and then to write, in one copy of the code
    int taken = put_message(out, format, arguments);
    if (out.room) return finish(out), taken;
    if (out = begin(out.count); !out.room) return taken;
  }
}

// It ends at a zero, or after `limit` bytes.
struct Text {
  const char *start;
  unsigned limit = no_limit;

  template <unsigned size> __device__ __forceinline__ void copy_to(volatile char (&dest)[size]) const {
#pragma unroll 1
    for (unsigned at = 0; start && at < size && at < limit && start[at]; at++) dest[at] = start[at];
  }
};

// Only the first failure is told. The caller then ends the thread. A trap would stop the GPU before the first has been
// written down, and on AMD leave it useless to the process.
__device__ __forceinline__ void report(Cause cause, Text expression, Text file, unsigned line, Text function) {
  if (atomicAdd(&__hcq_console.failures, 1ull)) return;
  volatile Failure &failure = __hcq_console.mailbox->failure;
  failure.line = line;
  failure.block[0] = blockIdx.x, failure.block[1] = blockIdx.y, failure.block[2] = blockIdx.z;
  failure.thread[0] = threadIdx.x, failure.thread[1] = threadIdx.y, failure.thread[2] = threadIdx.z;
  expression.copy_to(failure.expression);
  file.copy_to(failure.file);
  function.copy_to(failure.function);
  __threadfence_system();
  failure.cause = cause;
  __threadfence_system();
}

}  // namespace __hcq::console
