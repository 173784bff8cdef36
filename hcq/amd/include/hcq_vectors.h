// Vector types, with CUDA's sizes and alignments so that structs have one layout on both vendors.
#pragma once

// HIP's have constructors: `float4(1)` fills all four.
#ifdef __HCQ_HIP
#define HCQ_MEMBERS(name, T, count, ...)                                                                  \
  T __VA_ARGS__;                                                                                          \
  using value_type = T;                                                                                   \
  static constexpr int __count = count;                                                                   \
  name() = default;                                                                                       \
  template <class... Values> requires(sizeof...(Values) == count && (__is_convertible(Values, T) && ...)) \
  constexpr name(Values... values) { __hcq::assign({value_type(values)...}, __VA_ARGS__); }               \
  template <__hcq::number Value> requires(count > 1) explicit name(Value value) {                         \
    for (int i = 0; i < count; i++) (*this)[i] = value;                                                   \
  }                                                                                                       \
  T &operator[](int i) { return (&x)[i]; }                                                                \
  const T &operator[](int i) const { return (&x)[i]; }
namespace __hcq {
template <class T, int Count, class... Places> constexpr void assign(const T (&values)[Count], Places &...places) {
  const T *value = values;
  ((places = *value++), ...);
}
}  // namespace __hcq
#else
#define HCQ_MEMBERS(name, T, count, ...) T __VA_ARGS__;
#endif

#define HCQ_VECTORS(name, T)                                                                             \
  struct name##1 { HCQ_MEMBERS(name##1, T, 1, x) };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { HCQ_MEMBERS(name##2, T, 2, x, y) };                            \
  struct name##3 { HCQ_MEMBERS(name##3, T, 3, x, y, z) };                                                \
  struct alignas(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { HCQ_MEMBERS(name##4, T, 4, x, y, z, w) }; \
  constexpr name##1 make_##name##1(T x) { return {x}; }                                                  \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                                          \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                                  \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

HCQ_VECTORS(char, signed char)
HCQ_VECTORS(uchar, unsigned char)
HCQ_VECTORS(short, short)
HCQ_VECTORS(ushort, unsigned short)
HCQ_VECTORS(int, int)
HCQ_VECTORS(uint, unsigned)
HCQ_VECTORS(long, long)
HCQ_VECTORS(ulong, unsigned long)
HCQ_VECTORS(longlong, long long)
HCQ_VECTORS(ulonglong, unsigned long long)
HCQ_VECTORS(float, float)
HCQ_VECTORS(double, double)
#undef HCQ_VECTORS
#undef HCQ_MEMBERS

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};
