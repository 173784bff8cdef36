// Arithmetic in the directed roundings: the nearest result, moved by a step where the sign of its error asks for that.
#pragma once

#pragma clang fp contract(off)

namespace __hcq {

// `lost` has the sign of the exact result less `nearest`, and is NaN where an operand is not finite.
template <rounding Mode, class T, class Lost> T direct(T nearest, Lost lost) {
  bool up = Mode == rounding::ru || (Mode == rounding::rz && nearest < 0);
  bool down = Mode == rounding::rd || (Mode == rounding::rz && nearest > 0);
  return (up && lost > 0) || (down && lost < 0) ? nextafter(nearest, T(up ? INFINITY : -INFINITY)) : nearest;
}

template <rounding Mode, class T> T directed_add(T x, T y) {
  if constexpr (Mode == rounding::rd) return -directed_add<rounding::ru>(-x, -y);  // so that x - x is -0
  T sum = x + y;
  return direct<Mode>(sum, fabs(x) < fabs(y) ? x - (sum - y) : y - (sum - x));
}

// The residuals below are taken near 1, where they cannot underflow.
template <rounding Mode, class T> T directed_mul(T x, T y) {
  int first, second;
  T a = frexp(x, &first), b = frexp(y, &second), product = x * y;
  return direct<Mode>(product, fma(a, b, -ldexp(product, -first - second)));
}

template <rounding Mode, class T> T directed_div(T x, T y) {
  int first, second;
  T a = frexp(x, &first), b = frexp(y, &second), quotient = x / y;
  return direct<Mode>(quotient, fma(-ldexp(quotient, second - first), b, a) * b);
}

template <rounding Mode, class T> T directed_sqrt(T x) {
  int exponent;
  T root = sqrt(x), scaled = frexp(root, &exponent);
  return direct<Mode>(root, fma(-scaled, scaled, ldexp(x, -2 * exponent)));
}

template <rounding Mode> float directed_fma(float x, float y, float z) {
  if constexpr (Mode == rounding::rd) return -directed_fma<rounding::ru>(-x, y, -z);
  float nearest = fma(x, y, z);
  wide<double> exact = exact_sum(double(x) * y, z);
  return direct<Mode>(nearest, (exact.high - nearest) + exact.low);
}

}  // namespace __hcq

#define HCQ_DIRECTED(name, mode, T, parameters, result) \
  template <auto Mode = __hcq::rounding::mode> T __##name##_##mode parameters { return __hcq::directed_##result; }
#define HCQ_OPERATIONS(letter, mode, T)                            \
  HCQ_DIRECTED(letter##add, mode, T, (T x, T y), add<Mode>(x, y))  \
  HCQ_DIRECTED(letter##sub, mode, T, (T x, T y), add<Mode>(x, -y)) \
  HCQ_DIRECTED(letter##mul, mode, T, (T x, T y), mul<Mode>(x, y))  \
  HCQ_DIRECTED(letter##div, mode, T, (T x, T y), div<Mode>(x, y))  \
  HCQ_DIRECTED(letter##rcp, mode, T, (T x), div<Mode>(T(1), x))    \
  HCQ_DIRECTED(letter##sqrt, mode, T, (T x), sqrt<Mode>(x))
#define HCQ_MODE(mode)                                           \
  HCQ_OPERATIONS(f, mode, float) HCQ_OPERATIONS(d, mode, double) \
  HCQ_DIRECTED(fmaf, mode, float, (float x, float y, float z), fma<Mode>(x, y, z))
HCQ_MODE(rz) HCQ_MODE(ru) HCQ_MODE(rd)
#undef HCQ_MODE
#undef HCQ_OPERATIONS
#undef HCQ_DIRECTED

#pragma clang fp contract(fast)
