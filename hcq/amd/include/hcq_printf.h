// printf, and what a failed assert calls.
#pragma once

#include <hcq_console.h>

namespace __hcq {

// Each has a word, as in HIP. Those that a format asks for in vain are zero.
struct WordArguments {
  const console::word *next, *end;

  __forceinline__ console::word take(unsigned) { return next < end ? *next++ : 0; }
};

template <class T> __forceinline__ console::word printf_argument(T value) {
  console::word bits = 0;
  if constexpr (__is_floating_point(T)) bits = bit_cast<console::word>(double(value));
  else if constexpr (__is_integral(T) || __is_enum(T) || __is_same(T, decltype(nullptr))) bits = console::word(value);
  else __builtin_memcpy(&bits, &value, sizeof value < sizeof bits ? sizeof value : sizeof bits);
  return bits;
}

__device__ inline __attribute__((noinline)) int print(const char *format, WordArguments arguments) {
  return console::print(format, arguments);
}

// It ends the whole wave, since a lane cannot end alone.
[[noreturn]] __forceinline__ void fail(console::Text expression, console::Text file, unsigned line,
                                       console::Text function) {
  console::report(console::assertion, expression, file, line, function);
  __builtin_amdgcn_wave_barrier();  // the lanes that have nothing to report wait for the one that has
  __builtin_amdgcn_endpgm();
}

}  // namespace __hcq

template <class... Values> __forceinline__ int printf(const char *format, Values... values) {
  const __hcq::console::word words[] = {__hcq::printf_argument(values)..., 0};
  return __hcq::print(format, {words, words + sizeof...(values)});
}
// The attribute makes it win over a source's own declaration of C's printf, which clang would turn into a host call.
__forceinline__ int printf(const char *format) __attribute__((enable_if(true, ""))) { return printf<>(format); }

namespace std { using ::printf; }

extern "C" __device__ inline __attribute__((noreturn, noinline, cold)) void __assertfail(
    const char *expression, const char *file, unsigned line, const char *function, size_t) {
  __hcq::fail({expression}, {file}, line, {function});
}
