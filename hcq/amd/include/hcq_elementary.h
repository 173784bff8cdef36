// Exponentials, logarithms and trigonometry, each written once for float and double: reduce the argument exactly, then
// sum a Taylor series to the length that the type needs.
#pragma once

namespace __hcq {

template <class T> constexpr bool is_float = sizeof(T) == 4;
template <class T> constexpr int by_type(int for_float, int for_double) { return is_float<T> ? for_float : for_double; }

#define HCQ_BUILTIN(name, parameters, ...)                              \
  template <class T> __forceinline__ T name parameters {                \
    if constexpr (is_float<T>) return __builtin_##name##f(__VA_ARGS__); \
    else return __builtin_##name(__VA_ARGS__);                          \
  }
HCQ_BUILTIN(fabs, (T x), x)
HCQ_BUILTIN(sqrt, (T x), x)
HCQ_BUILTIN(rint, (T x), x)
HCQ_BUILTIN(round, (T x), x)
HCQ_BUILTIN(trunc, (T x), x)
HCQ_BUILTIN(floor, (T x), x)
HCQ_BUILTIN(ceil, (T x), x)
HCQ_BUILTIN(fmin, (T x, like<T> y), x, y)
HCQ_BUILTIN(fmax, (T x, like<T> y), x, y)
HCQ_BUILTIN(copysign, (like<T> x, T y), x, y)
HCQ_BUILTIN(fma, (T x, like<T> y, like<T> z), x, y, z)
HCQ_BUILTIN(ldexp, (T x, int exponent), x, exponent)
HCQ_BUILTIN(frexp, (T x, int *exponent), x, exponent)
#undef HCQ_BUILTIN

// A number of twice the precision, as an unevaluated sum.
template <class T> struct wide {
  T high, low;
  constexpr T value() const { return high + low; }
};

template <class T> constexpr wide<T> constant(double high, double low) { return {T(high), T(high - T(high) + low)}; }
template <class T> constexpr wide<T> ln2 = constant<T>(0.6931471805599453, 2.3190468138462996e-17);
template <class T> constexpr wide<T> ln10 = constant<T>(2.302585092994046, -2.1707562233822494e-16);
template <class T> constexpr wide<T> log2e = constant<T>(1.4426950408889634, 2.0355273740931033e-17);
template <class T> constexpr wide<T> log10e = constant<T>(0.4342944819032518, 1.098319650216765e-17);
template <class T> constexpr wide<T> two_thirds = constant<T>(0.6666666666666666, 3.700743415417188e-17);
template <class T> constexpr wide<T> half_pi = constant<T>(1.5707963267948966, 6.123233995736766e-17);

template <class T> wide<T> exact_sum(T a, like<T> b) {
  T sum = a + b, part = sum - a;
  return {sum, (a - (sum - part)) + (b - part)};
}

template <class T> wide<T> plus(wide<T> a, like<wide<T>> b) {
  wide<T> sum = exact_sum(a.high, b.high);
  return exact_sum(sum.high, sum.low + (a.low + b.low));
}

template <class T> wide<T> times(wide<T> a, like<wide<T>> b) {
  T product = a.high * b.high;
  return {product, fma(a.high, b.low, fma(a.low, b.high, fma(a.high, b.high, -product)))};
}

// Coefficient(First) + Coefficient(First + 1) x + ..., up to Last.
template <double (*Coefficient)(int), int First, int Last, class T> __forceinline__ T series(T x) {
  constexpr T coefficient = Coefficient(First);
  if constexpr (First == Last) return coefficient;
  else return fma(series<Coefficient, First + 1, Last>(x), x, coefficient);
}

constexpr double alternating(int n) { return n % 2 ? -1 : 1; }
constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }
constexpr double exp_term(int n) { return 1 / factorial(n); }
constexpr double log_term(int n) { return 2.0 / (2 * n + 1); }
constexpr double sin_term(int n) { return alternating(n) / factorial(2 * n + 1); }
constexpr double cos_term(int n) { return alternating(n) / factorial(2 * n); }
constexpr double atan_term(int n) { return alternating(n) / (2 * n + 1); }

// Splits e^x into 2^exponent (1 + result). The caller keeps x finite.
template <class T> wide<T> exp_fraction(wide<T> x, int *exponent) {
  T steps = rint(x.high * T(M_LOG2E));
  wide<T> r = exact_sum(fma(steps, -ln2<T>.high, x.high), fma(steps, -ln2<T>.low, x.low));
  *exponent = steps;
  T tail = series<exp_term, 2, by_type<T>(8, 14)>(r.high);
  return {r.high, fma(r.high * r.high, tail, fma(r.low, r.high, r.low))};
}

template <class T> T exp_wide(wide<T> x) {
  constexpr T limit = by_type<T>(110, 800);
  int exponent;
  wide<T> fraction = exp_fraction(fabs(x.high) < limit ? x : wide<T>{copysign(limit, x.high), 0}, &exponent);
  wide<T> sum = exact_sum(T(1), fraction.high);
  return x.high != x.high ? x.high : ldexp(sum.high + (sum.low + fraction.low), exponent);
}

// The hardware has exponentials and logarithms for float only.
template <class T> T exp(T x) {
  if constexpr (is_float<T>) return __builtin_expf(x);
  else return exp_wide<T>({x, 0});
}

template <class T> T exp2(T x) {
  if constexpr (is_float<T>) return __builtin_exp2f(x);
  else return exp_wide(times(ln2<T>, {x, 0}));
}

template <class T> T exp10(T x) { return exp_wide(times(ln10<T>, {x, 0})); }

template <class T> T expm1(T x) {
  int exponent;
  T fraction = exp_fraction<T>({fmin(fmax(x, -40), by_type<T>(89, 710)), 0}, &exponent).value();
  T half_scale = ldexp(T(0.5), exponent);  // the whole may overflow where the result does not
  if (x == 0 || x != x) return x;
  return exponent == 0 ? fraction : 2 * fma(half_scale, fraction, half_scale - T(0.5));
}

// Of a positive finite x, by log m = 2 atanh((m - 1) / (m + 1)), with the extra bits that pow needs.
template <class T> wide<T> log_wide(T x) {
  int exponent;
  T m = frexp(x, &exponent);
  if (m < T(M_SQRT1_2)) m *= 2, exponent--;
  wide<T> below = exact_sum(m, 1);
  T reciprocal = 1 / below.high, ratio = (m - 1) * reciprocal;
  wide<T> s = {ratio, fma(-ratio, below.low, fma(-ratio, below.high, m - 1)) * reciprocal};
  wide<T> square = times(s, s);
  T tail = square.high * series<log_term, 2, by_type<T>(6, 12)>(square.value());
  wide<T> cubic = times(times(square, s), plus(two_thirds<T>, {tail, 0}));
  return plus(times(ln2<T>, {T(exponent), 0}), plus(cubic, {2 * s.high, 2 * s.low}));
}

template <class T> T log_or_limit(T x, T result) {
  return x > 0 ? (x < T(INFINITY) ? result : x) : x == 0 ? -T(INFINITY) : T(NAN);
}

template <class T> T log(T x) {
  if constexpr (is_float<T>) return __builtin_logf(x);
  else return log_or_limit(x, log_wide(x).high);
}

template <class T> T log2(T x) {
  if constexpr (is_float<T>) return __builtin_log2f(x);
  else return log_or_limit(x, times(log_wide(x), log2e<T>).value());
}

template <class T> T log10(T x) { return log_or_limit(x, times(log_wide(x), log10e<T>).value()); }

template <class T> T log1p(T x) {
  wide<T> sum = exact_sum(x, 1);
  if (sum.high == 1) return x;
  return log_or_limit(sum.high, log(sum.high) + sum.low / sum.high);
}

template <class T> T pow(T x, T y) {
  T base = fabs(x), result = exp_wide(times(log_wide(base), {y, 0}));
  if (base == 0 || base == T(INFINITY)) result = (base == 0) == (y < 0) ? T(INFINITY) : 0;
  if (base == 1) result = 1;
  bool whole = trunc(y) == y;
  if (whole && trunc(y / 2) != y / 2) result = copysign(result, x);
  if (x != x || y != y || (x < 0 && base < T(INFINITY) && !whole)) result = NAN;
  return x == 1 || y == 0 ? 1 : result;
}

// An angle as a number of right angles and what remains, at most pi/4 either way.
template <class T> struct angle {
  int quadrant;
  T rest;
};

// The binary digits of 2/pi, after a word for those before the point.
constexpr uint64_t two_over_pi[] = {
    0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
    0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41,
    0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
    0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
};

// Of all the digits of 2/pi, only 192 can touch the quadrant and the leading digits of the rest.
template <class T> angle<T> reduce_large(double x) {
  int exponent;
  uint64_t mantissa = ldexp(frexp(x, &exponent), 53);
  int first = exponent + 9;
  __uint128_t products[3];
  for (int i = 0; i < 3; i++) {
    const uint64_t *words = two_over_pi + first / 64 + i;
    products[i] = __uint128_t(words[0] << first % 64 | words[1] >> 1 >> (63 - first % 64)) * mantissa;
  }
  __uint128_t turns = (products[0] << 64) + products[1] + (products[2] >> 64), rest = turns << 2;
  double fraction = fma(double(uint64_t(rest)), 0x1p-128, int64_t(rest >> 64) * 0x1p-64);
  return {int(turns >> 126) + int(rest >> 127), T(times(half_pi<double>, {fraction, 0}).value())};
}

// Of a magnitude.
template <class T> angle<T> reduce(T x) {
  if (!(x < T(INFINITY))) return {0, T(NAN)};
  if (x > by_type<T>(1 << 15, 1 << 30)) return reduce_large<T>(x);
  constexpr T third_part = is_float<T> ? -1.7151244994428829e-15 : -1.4973849048591698e-33;
  T steps = rint(x * T(M_2_PI));
  return {int(steps), fma(steps, -third_part, fma(steps, -half_pi<T>.low, fma(steps, -half_pi<T>.high, x)))};
}

// Of pi times a magnitude.
template <class T> angle<T> reduce_half_turns(T x) {
  if (!(x < T(INFINITY))) return {0, T(NAN)};
  T within = x - 2 * trunc(x / 2), steps = rint(2 * within);
  return {int(steps), times(half_pi<T>, {2 * within - steps, 0}).value()};
}

template <class T> T sin_of(angle<T> a, int more_quadrants = 0) {
  int quadrant = a.quadrant + more_quadrants;
  T square = a.rest * a.rest;
  T result = quadrant & 1 ? series<cos_term, 0, by_type<T>(5, 8)>(square)
                          : fma(a.rest * square, series<sin_term, 1, by_type<T>(4, 8)>(square), a.rest);
  return quadrant & 2 ? 0 - result : result;
}

template <class T> T odd(T x, T at_magnitude) { return __builtin_signbit(x) ? -at_magnitude : at_magnitude; }
template <class T> T sin(T x) { return odd(x, sin_of(reduce(fabs(x)))); }
template <class T> T cos(T x) { return sin_of(reduce(fabs(x)), 1); }
template <class T> T sinpi(T x) { return odd(x, sin_of(reduce_half_turns(fabs(x)))); }
template <class T> T cospi(T x) { return sin_of(reduce_half_turns(fabs(x)), 1); }

template <class T> T tan(T x) {
  angle<T> a = reduce(fabs(x));
  return odd(x, sin_of(a) / sin_of(a, 1));
}

template <class T> T atan2(T y, T x) {
  T small = fmin(fabs(x), fabs(y)), large = fmax(fabs(x), fabs(y));
  T ratio = large == 0 ? 0 : small == large ? 1 : small / large;
  bool past_eighth = ratio > T(M_SQRT2 - 1);
  T t = past_eighth ? (ratio - 1) / (ratio + 1) : ratio, square = t * t;
  T rest = fma(t * square, series<atan_term, 1, by_type<T>(9, 20)>(square), t), quadrants = past_eighth ? 0.5 : 0;
  if (fabs(y) > fabs(x)) quadrants = 1 - quadrants, rest = -rest;
  if (__builtin_signbit(x)) quadrants = 2 - quadrants, rest = -rest;
  T result = fma(quadrants, half_pi<T>.high, fma(quadrants, half_pi<T>.low, rest));
  return x != x || y != y ? T(NAN) : copysign(result, y);
}

template <class T> T atan(T x) { return atan2(x, T(1)); }
template <class T> T asin(T x) { return atan2(x, sqrt(fma(-x, x, 1))); }
template <class T> T acos(T x) { return atan2(sqrt(fma(-x, x, 1)), x); }

// e^x / 2, which is finite a little further than e^x.
template <class T> T half_exp(T x) {
  wide<T> less = exact_sum(x, -ln2<T>.high);
  return exp_wide<T>({less.high, less.low - ln2<T>.low});
}

template <class T> T sinh(T x) {
  if (fabs(x) > 20) return copysign(half_exp(fabs(x)), x);
  T grown = expm1(fabs(x));
  return copysign((grown + grown / (grown + 1)) / 2, x);
}

template <class T> T cosh(T x) {
  T half = half_exp(fabs(x));
  return half + T(0.25) / half;
}

template <class T> T tanh(T x) {
  T shrunk = expm1(-2 * fabs(x));
  return copysign(shrunk / (shrunk + 2), x);
}

template <class T> T asinh(T x) {
  T a = fabs(x);
  return copysign(a > 0x1p28f ? log(a) + T(M_LN2) : log1p(fma(a, a / (1 + sqrt(fma(a, a, 1))), a)), x);
}

template <class T> T acosh(T x) {
  if (x < 1) return NAN;
  return x > 0x1p28f ? log(x) + T(M_LN2) : log1p((x - 1) + sqrt(fma(x, x, -1)));
}

template <class T> T atanh(T x) { return copysign(log1p(2 * fabs(x) / (1 - fabs(x))) / 2, x); }

}  // namespace __hcq
