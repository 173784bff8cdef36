// The functions that libcuda links into a cubin. hcq/nv/stand_ins.py compiles these, and the loader links them.
#include <hcq_console.h>

namespace __hcq {

// As the compiler lays out the arguments of printf: each is aligned to its size.
struct PackedArguments {
  const char *next;

  __device__ __forceinline__ console::word take(unsigned size) {
    if (!next) return 0;
    const char *place = next + (-console::word(next) & (size - 1));
    next = place + size;
    return size == 4 ? *(const unsigned *)place : *(const console::word *)place;
  }
};

}  // namespace __hcq

extern "C" __device__ int __hcq_vprintf(const char *format, const char *arguments) {
  return __hcq::console::print(format, __hcq::PackedArguments{arguments});
}

extern "C" __device__ void __hcq_assertfail(const char *expression, const char *file, unsigned line,
                                            const char *function) {
  __hcq::console::report(__hcq::console::assertion, {expression}, {file}, line, {function});
  asm volatile("exit;");
}

// On sm_120 every bulk copy refers to such a routine, and only one into another block calls it.
extern "C" __device__ void __hcq_bulk_copy() {
  __hcq::console::report(__hcq::console::bulk_copy_in_cluster, {nullptr}, {nullptr}, 0, {nullptr});
  asm volatile("exit;");
}
