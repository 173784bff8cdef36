// The functions of ROCm's device library through which Triton prints and asserts, on hcq's console.
// A message is begun, given its format, and then given its numbers; each call returns a handle for the next.
#pragma once

namespace __hcq::triton {

using console::word;

constexpr word assertion = ~0ull;  // the handle of a message to stderr, which is all that Triton sends there
constexpr unsigned longest_format = 1 << 15;

__device__ __forceinline__ word suspend(console::Writer out, bool is_last) {
  if (is_last && out.room) console::finish(out);
  return word(out.start) << 32 | out.room << 16 | out.count;
}

// Where `part` last starts before `end`, or else `start`.
template <int size>
__device__ __forceinline__ const char *find_last(const char *start, const char *end, const char (&part)[size]) {
  for (const char *place = end - (size - 1); place > start; place--) {
    int same = 0;
    while (same < size - 1 && place[same] == part[same]) same++;
    if (same == size - 1) return place;
  }
  return start;
}

// The text is "device assertion failed: 'EXPRESSION', in FUNCTION at FILE:LINE\n", and the function is unknown.
[[noreturn]] __device__ __forceinline__ void fail_with(const char *text, const char *end) {
  constexpr char before_expression[] = "device assertion failed: '", before_file[] = "', in unknown at ";
  const char *expression = text + sizeof before_expression - 1, *colon = find_last(expression, end, ":");
  const char *quote = find_last(expression, colon, before_file), *file = quote + sizeof before_file - 1;
  unsigned line = 0;
  for (const char *digit = colon + 1; digit < end && *digit >= '0'; digit++) line = 10 * line + (*digit - '0');
  fail({expression, unsigned(quote - expression)}, {file, file < colon ? unsigned(colon - file) : 0}, line, {nullptr});
}

extern "C" {

__device__ word __ockl_printf_begin(word) { return 0; }
__device__ word __ockl_fprintf_stderr_begin() { return assertion; }

__device__ word __ockl_printf_append_string_n(word handle, const char *text, word length, unsigned is_last) {
  if (handle == assertion) fail_with(text, text + length);
  unsigned limit = length < longest_format ? length : longest_format, numbers = 0;
  for (unsigned index = 0; index < limit; index++) numbers += text[index] == '%';
  console::Writer out = console::begin(limit / 8 + 1 + numbers);
  out.put_text(text, limit);
  return suspend(out, is_last);
}

__device__ word __ockl_printf_append_args(word handle, unsigned count, word a, word b, word c, word d, word e, word f,
                                          word g, unsigned is_last) {
  console::Writer out = console::resume(handle >> 32, handle >> 16 & 0xffff, handle & 0xffff);
  for (word number : {a, b, c, d, e, f, g})
    if (count) out.put(number), count--;
  return suspend(out, is_last);
}
}

}  // namespace __hcq::triton
