// A 16-bit float and its pair. cuda_fp16.h and cuda_bf16.h each include this once, having defined:
//   HCQ_ONE, HCQ_TWO         the type and its pair
//   HCQ_RAW, HCQ_RAW_TWO     the structs of their bits
//   HCQ_NATIVE               the compiler's type of that format
//   HCQ_NAME(before, after)  an identifier with the format's name in the middle
// Arithmetic goes through float, which has enough bits for the second rounding to change nothing.

#pragma clang force_cuda_host_device begin

struct HCQ_RAW { unsigned short x; };
struct alignas(4) HCQ_RAW_TWO { unsigned short x, y; };

struct HCQ_ONE {
  union {
    HCQ_NATIVE __value;
    unsigned short __x;  // CCCL reaches for the bits by this name
  };

  HCQ_ONE() = default;
  HCQ_ONE(HCQ_RAW raw) : __value(__hcq::bit_cast<HCQ_NATIVE>(raw)) {}
  template <class T> requires(__is_arithmetic(T) || __is_enum(T))
  HCQ_ONE(T x) : __value(__hcq::to_float_for_narrowing(x)) {}
  template <class T> requires(!__is_same(T, HCQ_ONE) && requires(T x) { x.__value; })
  explicit HCQ_ONE(T x) : __value(float(x)) {}

  operator float() const { return __value; }
  operator float() const volatile { return __value; }
  operator HCQ_RAW() const { return {__hcq::bit_cast<unsigned short>(__value)}; }
  template <class T> requires(__hcq::is_integer<T> && !__is_same(T, bool)) explicit operator T() const {
    return __hcq::saturate<T>(float(__value));
  }

  // Templates, so that the type keeps its trivial copies.
  template <class T> requires(__is_same(T, HCQ_ONE)) HCQ_ONE(const volatile T &other) : __value(other.__value) {}
  template <class = void> void operator=(HCQ_ONE other) volatile { __value = other.__value; }
};

struct alignas(4) HCQ_TWO {
  HCQ_ONE x, y;

  HCQ_TWO() = default;
  HCQ_TWO(HCQ_ONE x, HCQ_ONE y) : x(x), y(y) {}
  HCQ_TWO(HCQ_RAW_TWO raw) : x(HCQ_RAW{raw.x}), y(HCQ_RAW{raw.y}) {}
  operator HCQ_RAW_TWO() const { return __hcq::bit_cast<HCQ_RAW_TWO>(*this); }
};

// An operator takes two of the type exactly. With any other operand the built-in one applies, on floats.
#define HCQ_ARITHMETIC(op, name)                                                                               \
  inline HCQ_ONE __h##name(HCQ_ONE a, HCQ_ONE b) { return float(a) op float(b); }                              \
  inline HCQ_TWO __h##name##2(HCQ_TWO a, HCQ_TWO b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }     \
  inline HCQ_ONE __h##name##_rn(HCQ_ONE a, HCQ_ONE b) { return __f##name##_rn(a, b); }                         \
  inline HCQ_TWO __h##name##2_rn(HCQ_TWO a, HCQ_TWO b) {                                                       \
    return {__f##name##_rn(a.x, b.x), __f##name##_rn(a.y, b.y)};                                               \
  }                                                                                                            \
  inline HCQ_ONE __h##name##_sat(HCQ_ONE a, HCQ_ONE b) { return __saturatef(float(a) op float(b)); }           \
  inline HCQ_TWO __h##name##2_sat(HCQ_TWO a, HCQ_TWO b) {                                                      \
    return {__h##name##_sat(a.x, b.x), __h##name##_sat(a.y, b.y)};                                             \
  }                                                                                                            \
  template <class T> requires(__is_same(T, HCQ_ONE)) HCQ_ONE operator op(T a, T b) { return __h##name(a, b); } \
  inline HCQ_TWO operator op(HCQ_TWO a, HCQ_TWO b) { return __h##name##2(a, b); }                              \
  inline HCQ_ONE &operator op##=(HCQ_ONE &a, HCQ_ONE b) { return a = a op b; }                                 \
  inline HCQ_TWO &operator op##=(HCQ_TWO &a, HCQ_TWO b) { return a = a op b; }
HCQ_ARITHMETIC(+, add)
HCQ_ARITHMETIC(-, sub)
HCQ_ARITHMETIC(*, mul)
HCQ_ARITHMETIC(/, div)
#undef HCQ_ARITHMETIC

#define HCQ_UNARY(one, two, result)                \
  inline HCQ_ONE one(HCQ_ONE a) { return result; } \
  inline HCQ_TWO two(HCQ_TWO a) { return {one(a.x), one(a.y)}; }
#define HCQ_BINARY(one, two, result)                          \
  inline HCQ_ONE one(HCQ_ONE a, HCQ_ONE b) { return result; } \
  inline HCQ_TWO two(HCQ_TWO a, HCQ_TWO b) { return {one(a.x, b.x), one(a.y, b.y)}; }
#define HCQ_TERNARY(one, two, result)                                    \
  inline HCQ_ONE one(HCQ_ONE a, HCQ_ONE b, HCQ_ONE c) { return result; } \
  inline HCQ_TWO two(HCQ_TWO a, HCQ_TWO b, HCQ_TWO c) { return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)}; }
#define HCQ_MATH(name) HCQ_UNARY(h##name, h2##name, name##f(a))

HCQ_UNARY(__hneg, __hneg2, -float(a))
HCQ_UNARY(__habs, __habs2, fabsf(a))
HCQ_UNARY(hrcp, h2rcp, 1 / float(a))
HCQ_MATH(ceil) HCQ_MATH(floor) HCQ_MATH(trunc) HCQ_MATH(rint) HCQ_MATH(sqrt) HCQ_MATH(rsqrt)
HCQ_MATH(exp) HCQ_MATH(exp2) HCQ_MATH(exp10) HCQ_MATH(log) HCQ_MATH(log2) HCQ_MATH(log10)
HCQ_MATH(sin) HCQ_MATH(cos) HCQ_MATH(tanh)
HCQ_BINARY(__hmin, __hmin2, fminf(a, b))
HCQ_BINARY(__hmax, __hmax2, fmaxf(a, b))
HCQ_BINARY(__hmin_nan, __hmin2_nan, __builtin_isunordered(float(a), float(b)) ? NAN : fminf(a, b))
HCQ_BINARY(__hmax_nan, __hmax2_nan, __builtin_isunordered(float(a), float(b)) ? NAN : fmaxf(a, b))
HCQ_TERNARY(__hfma, __hfma2, __hcq::narrow_fma(a.__value, b.__value, c.__value))
HCQ_TERNARY(__hfma_sat, __hfma2_sat, __saturatef(__hfma(a, b, c)))
HCQ_TERNARY(__hfma_relu, __hfma2_relu, __hmax_nan(__hfma(a, b, c), 0))
#undef HCQ_MATH
#undef HCQ_TERNARY
#undef HCQ_BINARY
#undef HCQ_UNARY

inline HCQ_TWO __h2div(HCQ_TWO a, HCQ_TWO b) { return a / b; }
inline HCQ_ONE operator+(HCQ_ONE a) { return a; }
inline HCQ_TWO operator+(HCQ_TWO a) { return a; }
inline HCQ_ONE operator-(HCQ_ONE a) { return __hneg(a); }
inline HCQ_TWO operator-(HCQ_TWO a) { return __hneg2(a); }
inline HCQ_ONE &operator++(HCQ_ONE &a) { return a += 1; }
inline HCQ_ONE &operator--(HCQ_ONE &a) { return a -= 1; }
inline HCQ_ONE operator++(HCQ_ONE &a, int) { HCQ_ONE before = a; return ++a, before; }
inline HCQ_ONE operator--(HCQ_ONE &a, int) { HCQ_ONE before = a; return --a, before; }

// The names that end in u hold also where an operand is NaN.
#define HCQ_COMPARISON(name, holds)                                                                        \
  inline bool __h##name(HCQ_ONE left, HCQ_ONE right) { float a = left, b = right; return holds; }          \
  inline HCQ_TWO __h##name##2(HCQ_TWO a, HCQ_TWO b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; } \
  inline bool __hb##name##2(HCQ_TWO a, HCQ_TWO b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); }   \
  inline unsigned __h##name##2_mask(HCQ_TWO a, HCQ_TWO b) {                                                \
    return (__h##name(a.x, b.x) ? 0xffff : 0) | (__h##name(a.y, b.y) ? 0xffff0000 : 0);                    \
  }
HCQ_COMPARISON(eq, a == b) HCQ_COMPARISON(equ, !(a < b || a > b))
HCQ_COMPARISON(ne, a < b || a > b) HCQ_COMPARISON(neu, a != b)
HCQ_COMPARISON(lt, a < b) HCQ_COMPARISON(ltu, !(a >= b))
HCQ_COMPARISON(le, a <= b) HCQ_COMPARISON(leu, !(a > b))
HCQ_COMPARISON(gt, a > b) HCQ_COMPARISON(gtu, !(a <= b))
HCQ_COMPARISON(ge, a >= b) HCQ_COMPARISON(geu, !(a < b))
#undef HCQ_COMPARISON

inline bool operator==(HCQ_TWO a, HCQ_TWO b) { return __hbeq2(a, b); }
inline bool operator!=(HCQ_TWO a, HCQ_TWO b) { return __hbneu2(a, b); }
inline bool operator<(HCQ_TWO a, HCQ_TWO b) { return __hblt2(a, b); }
inline bool operator<=(HCQ_TWO a, HCQ_TWO b) { return __hble2(a, b); }
inline bool operator>(HCQ_TWO a, HCQ_TWO b) { return __hbgt2(a, b); }
inline bool operator>=(HCQ_TWO a, HCQ_TWO b) { return __hbge2(a, b); }
inline bool __hisnan(HCQ_ONE a) { return isnan(float(a)); }
inline HCQ_TWO __hisnan2(HCQ_TWO a) { return {__hisnan(a.x), __hisnan(a.y)}; }
inline int __hisinf(HCQ_ONE a) { return (float(a) == INFINITY) - (float(a) == -INFINITY); }

inline HCQ_ONE HCQ_NAME(__float2, )(float x) { return x; }
inline HCQ_ONE HCQ_NAME(__double2, )(double x) { return x; }
inline float HCQ_NAME(__, 2float)(HCQ_ONE x) { return x; }
inline short HCQ_NAME(__, _as_short)(HCQ_ONE x) { return __hcq::bit_cast<short>(x); }
inline unsigned short HCQ_NAME(__, _as_ushort)(HCQ_ONE x) { return __hcq::bit_cast<unsigned short>(x); }
inline HCQ_ONE HCQ_NAME(__short_as_, )(short x) { return __hcq::bit_cast<HCQ_ONE>(x); }
inline HCQ_ONE HCQ_NAME(__ushort_as_, )(unsigned short x) { return __hcq::bit_cast<HCQ_ONE>(x); }
inline signed char HCQ_NAME(__, 2char_rz)(HCQ_ONE x) { return static_cast<signed char>(x); }
inline unsigned char HCQ_NAME(__, 2uchar_rz)(HCQ_ONE x) { return static_cast<unsigned char>(x); }

inline HCQ_TWO HCQ_NAME(make_, 2)(HCQ_ONE x, HCQ_ONE y) { return {x, y}; }
inline HCQ_TWO HCQ_NAME(__halves2, 2)(HCQ_ONE x, HCQ_ONE y) { return {x, y}; }
inline HCQ_TWO HCQ_NAME(__floats2, 2_rn)(float x, float y) { return {x, y}; }
inline HCQ_TWO HCQ_NAME(__float2, 2_rn)(float x) { return {x, x}; }
inline HCQ_TWO HCQ_NAME(__float22, 2_rn)(float2 a) { return {a.x, a.y}; }
inline float2 HCQ_NAME(__, 22float2)(HCQ_TWO a) { return {a.x, a.y}; }
inline HCQ_ONE HCQ_NAME(__low2, )(HCQ_TWO a) { return a.x; }
inline HCQ_ONE HCQ_NAME(__high2, )(HCQ_TWO a) { return a.y; }
inline HCQ_TWO HCQ_NAME(__low2, 2)(HCQ_TWO a) { return {a.x, a.x}; }
inline HCQ_TWO HCQ_NAME(__high2, 2)(HCQ_TWO a) { return {a.y, a.y}; }
inline HCQ_TWO HCQ_NAME(__lows2, 2)(HCQ_TWO a, HCQ_TWO b) { return {a.x, b.x}; }
inline HCQ_TWO HCQ_NAME(__highs2, 2)(HCQ_TWO a, HCQ_TWO b) { return {a.y, b.y}; }
inline HCQ_TWO __lowhigh2highlow(HCQ_TWO a) { return {a.y, a.x}; }
inline float __low2float(HCQ_TWO a) { return a.x; }
inline float __high2float(HCQ_TWO a) { return a.y; }

inline HCQ_ONE atomicAdd(HCQ_ONE *address, HCQ_ONE value) {
  return __hcq::update<__HIP_MEMORY_SCOPE_AGENT>(address, [=](HCQ_ONE old) { return old + value; });
}
inline HCQ_TWO atomicAdd(HCQ_TWO *address, HCQ_TWO value) {
  return __hcq::update<__HIP_MEMORY_SCOPE_AGENT>(address, [=](HCQ_TWO old) { return old + value; });
}

#pragma clang force_cuda_host_device end

#undef HCQ_NAME
#undef HCQ_NATIVE
#undef HCQ_RAW_TWO
#undef HCQ_RAW
#undef HCQ_TWO
#undef HCQ_ONE
