// CUDA's reinterpreting casts, and its conversions with a named rounding.
#pragma once

inline int __float_as_int(float x) { return __hcq::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return __hcq::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return __hcq::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return __hcq::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return __hcq::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return __hcq::bit_cast<double>(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) { return __longlong_as_double(uint64_t(high) << 32 | unsigned(low)); }

namespace __hcq {

// `to_odd` keeps a trace of what was lost in the last bit, so that rounding again to fewer bits is still right.
enum class rounding { rn, rz, ru, rd, to_odd };

template <rounding Mode, class T> T to_whole(T x) {
  return Mode == rounding::rn ? rint(x) : Mode == rounding::rz ? trunc(x) : Mode == rounding::ru ? ceil(x) : floor(x);
}

// Moves `nearest`, the closest To to x, to its neighbour if the rounding asks for that.
template <rounding Mode, class To, class From> To redirect(To nearest, From x) {
  if constexpr (Mode == rounding::rn) return nearest;
  using Word = typename word_of<sizeof(To)>::type;
  bool above, below;
  if constexpr (is_integer<From>) {
    double back = nearest;
    bool past_most = back >= (From(-1) < 0 ? 1 : 2) * double(uint64_t(1) << (8 * sizeof(From) - 1));
    From whole = saturate<From>(back);
    above = past_most || whole > x, below = back == -HUGE_VAL || whole < x;
  } else {
    above = From(nearest) > x, below = From(nearest) < x;
  }
  Word bits = bit_cast<Word>(nearest);
  bool negative = bits >> (8 * sizeof(To) - 1), too_large = negative ? below : above;
  bool move = Mode == rounding::rz   ? too_large
              : Mode == rounding::ru ? below
              : Mode == rounding::rd ? above
                                     : (above || below) && bits % 2 == 0;
  return bit_cast<To>(Word(move ? bits + (too_large ? -1 : 1) : bits));
}

template <class To, rounding Mode, class From> To convert(From x) {
  if constexpr (is_integer<To>) return saturate<To>(to_whole<Mode>(x * 1.0f));
  else return redirect<Mode>(To(x), x);
}

}  // namespace __hcq

// Templates, so that only those in use cost compile time.
#define HCQ_CONVERSION_IN(mode, name, From, To) \
  template <auto Mode = __hcq::rounding::mode> To __##name##_##mode(From x) { return __hcq::convert<To, Mode>(x); }
#define HCQ_CONVERSION(...)                                             \
  HCQ_CONVERSION_IN(rn, __VA_ARGS__) HCQ_CONVERSION_IN(rz, __VA_ARGS__) \
  HCQ_CONVERSION_IN(ru, __VA_ARGS__) HCQ_CONVERSION_IN(rd, __VA_ARGS__)
#define HCQ_BOTH_WAYS(name, T, other_name, Other) \
  HCQ_CONVERSION(name##2##other_name, T, Other) HCQ_CONVERSION(other_name##2##name, Other, T)
#define HCQ_INTEGER_CONVERSIONS(name, T)                                  \
  HCQ_BOTH_WAYS(name, T, int, int) HCQ_BOTH_WAYS(name, T, uint, unsigned) \
  HCQ_BOTH_WAYS(name, T, ll, long long) HCQ_BOTH_WAYS(name, T, ull, unsigned long long)

HCQ_INTEGER_CONVERSIONS(float, float)
HCQ_INTEGER_CONVERSIONS(double, double)
HCQ_CONVERSION(double2float, double, float)
