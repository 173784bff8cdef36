// Roots, remainders, and the error and gamma functions.
#pragma once

namespace __hcq {

template <class T> int exponent_of(T x) {
  int exponent;
  frexp(x, &exponent);
  return exponent;
}

template <class T> bool is_ordinary(T x) { return x != 0 && __builtin_isfinite(x); }

template <class T> T rsqrt(T x) {
  if constexpr (is_float<T>) {
    bool subnormal = fabs(x) < FLT_MIN;  // which the instruction would take for zero
    return __builtin_amdgcn_rsqf(subnormal ? x * 0x1p24f : x) * (subnormal ? 0x1p12f : 1);
  } else {
    return 1 / sqrt(x);
  }
}

template <class T> T cbrt(T x) {
  if (!is_ordinary(x)) return x;
  int third = exponent_of(x) / 3;
  T m = ldexp(fabs(x), -3 * third), root = exp2(log2(float(m)) / 3);
  for (int step = 0; step < by_type<T>(1, 2); step++) {
    wide<T> square = times<T>({root, 0}, {root, 0});
    root -= fma(square.low, root, fma(square.high, root, -m)) / (3 * square.high);
  }
  return copysign(ldexp(root, third), x);
}

template <class T> T rcbrt(T x) { return 1 / cbrt(x); }

template <class T> T hypot(T x, T y, T z = 0, T w = 0) {
  T largest = fmax(fmax(fabs(x), fabs(y)), fmax(fabs(z), fabs(w)));
  if (largest == T(INFINITY)) return largest;
  int scale = largest == largest ? exponent_of(largest) : 0;
  x = ldexp(x, -scale), y = ldexp(y, -scale), z = ldexp(z, -scale), w = ldexp(w, -scale);
  return ldexp(sqrt(fma(x, x, fma(y, y, fma(z, z, w * w)))), scale);
}

template <class T> T norm(int count, const T *parts) {
  double length = 0;
  for (int i = 0; i < count; i++) length = hypot(length, double(parts[i]));
  return length;
}

template <class T> T rhypot(T x, T y) { return 1 / hypot(x, y); }

// Long division in base two, in which every subtraction is exact.
template <class T> T fmod(T x, T y) {
  T rest = fabs(x), divisor = fabs(y);
  if (!(rest < T(INFINITY) && divisor > 0)) return NAN;
  while (rest >= divisor) {
    T multiple = ldexp(divisor, exponent_of(rest) - exponent_of(divisor));
    rest -= multiple > rest ? multiple / 2 : multiple;
  }
  return copysign(rest, x);
}

template <class T> T remquo(T x, T y, int *quotient) {
  T divisor = fabs(y), rest = fmod(fabs(x), 8 * divisor);
  int low_bits = 0;
  for (int bit = 4; bit; bit /= 2)
    if (rest >= bit * divisor) rest -= bit * divisor, low_bits += bit;
  if (rest > divisor - rest || (rest == divisor - rest && low_bits % 2)) rest -= divisor, low_bits++;
  *quotient = __builtin_signbit(x) == __builtin_signbit(y) ? low_bits : -low_bits;
  return odd(x, rest);
}

template <class T> T remainder(T x, T y) {
  int quotient;
  return remquo(x, y, &quotient);
}

template <class T> T modf(T x, T *whole) {
  *whole = trunc(x);
  return copysign(__builtin_isinf(x) ? 0 : x - *whole, x);
}

template <class T> T nextafter(T from, T to) {
  if (from != from || to != to) return NAN;
  if (from == to) return to;
  using Word = typename word_of<sizeof(T)>::type;
  if (from == 0) return copysign(bit_cast<T>(Word(1)), to);
  return bit_cast<T>(Word(bit_cast<Word>(from) + ((from < to) == (from > 0) ? 1 : -1)));
}

template <class T> T fdim(T x, T y) { return x <= y ? 0 : x - y; }
template <class T> T nearbyint(T x) { return rint(x); }
template <class T> T logb(T x) { return is_ordinary(x) ? exponent_of(x) - 1 : x == 0 ? -T(INFINITY) : fabs(x); }
template <class T> int ilogb(T x) {
  return is_ordinary(x) ? exponent_of(x) - 1 : __builtin_isinf(x) ? INT_MAX : INT_MIN;
}

// The polynomials in t = (x - 4) / (x + 4) that equal (1 + 2x) exp(x^2) erfc(x) at the Chebyshev nodes of [-1, 1].
constexpr double erfcx_float_term(int n) {
  constexpr double terms[] = {
      1.23299506, -0.139621111, 0.0153838429, 0.0680966615, -0.101088255, 0.0937375279, -0.0661178638, 0.037146499,
      -0.0166173463, 0.00507629079, -0.000365908313, -0.000246280404,
  };
  return terms[n];
}

constexpr double erfcx_double_term(int n) {
  constexpr double terms[] = {
      1.2329951186255526, -0.13962111684056228, 0.015379652102619974, 0.06809705425466839, -0.10103906603631811,
      0.09373283499911264, -0.06633036581186058, 0.037167515526338006, -0.01619773406293477, 0.005031970069102256,
      -0.0007577732435942576, -0.0001992571524726518, 0.00015062142608651945, -2.4397731143023292e-05,
      -1.1221135665965907e-05, 5.70657829924074e-06, 2.9173425573089733e-07, -8.210647933297337e-07,
      7.771943241086912e-08, 1.0631817593818149e-07, -2.0725802488181963e-08, -1.2338731403798444e-08,
      3.2323973445082033e-09, 9.297625263709659e-10, -2.764120233734578e-10,
  };
  return terms[n];
}

constexpr double erf_term(int n) { return M_2_SQRTPI * alternating(n) / (factorial(n) * (2 * n + 1)); }

// exp(x^2) erfc(x) of a magnitude.
template <class T> T scaled_tail(T x) {
  if (x > 0x1p30f) return T(M_2_SQRTPI / 2) / x;
  T t = (x - 4) / (x + 4);
  if constexpr (is_float<T>) return series<erfcx_float_term, 0, 11>(t) / fma(x, 2, 1);
  else return series<erfcx_double_term, 0, 24>(t) / fma(x, 2, 1);
}

template <class T> T exp_product(T a, T b) { return exp_wide(times<T>({a, 0}, {b, 0})); }

template <class T> T erfc(T x) {
  T tail = exp_product(x, -x) * scaled_tail(fabs(x));
  return x < 0 ? 2 - tail : tail;
}

template <class T> T erfcx(T x) { return x < 0 ? 2 * exp_product(x, x) - scaled_tail(-x) : scaled_tail(x); }

template <class T> T erf(T x) {
  return fabs(x) < 1 ? x * series<erf_term, 0, by_type<T>(10, 18)>(x * x) : copysign(1 - erfc(fabs(x)), x);
}

template <class T> T normcdf(T x) {
  T tail = exp_product(x, -x / 2) * (scaled_tail(fabs(x) * T(M_SQRT1_2)) / 2);
  return x < 0 ? tail : 1 - tail;
}

// Newton's method on erf, for |y| <= 0.6.
template <class T> T invert_centre(T y) {
  T x = y * T(1 / M_2_SQRTPI);
  for (int step = 0; step < by_type<T>(3, 4); step++) x -= (erf(x) - y) * exp(x * x) * T(1 / M_2_SQRTPI);
  return copysign(x, y);
}

// Newton's method on log erfc, for tail <= 0.5.
template <class T> T invert_tail(T tail) {
  if (tail == 0) return INFINITY;
  T target = log(tail), x = sqrt(-target);
  for (int step = 0; step < by_type<T>(4, 5); step++) {
    T scaled = scaled_tail(x);
    x += (log(scaled) - fma(x, x, target)) * scaled * T(1 / M_2_SQRTPI);
  }
  return x;
}

template <class T> T erfinv(T y) {
  return fabs(y) <= T(0.6) ? invert_centre(y) : copysign(invert_tail(1 - fabs(y)), y);
}

template <class T> T erfcinv(T y) {
  return fabs(1 - y) <= T(0.5) ? invert_centre(1 - y) : copysign(invert_tail(y < 1 ? y : 2 - y), 1 - y);
}

template <class T> T normcdfinv(T p) { return 0 - T(M_SQRT2) * erfcinv(2 * p); }

// Of log Gamma(2 + z): 1 - Euler's constant, then (-1)^n (zeta(n) - 1) / n.
constexpr double log_gamma_term(int n) {
  constexpr double terms[] = {
      0.42278433509846713, 0.3224670334241132, -0.0673523010531981, 0.020580808427784546, -0.007385551028673986,
      0.0028905103307415234, -0.001192753911703261, 0.0005096695247430425, -0.00022315475845357939,
      9.945751278180853e-05, -4.492623673813314e-05, 2.050721277567069e-05, -9.439488275268397e-06,
      4.374866789907488e-06, -2.039215753801366e-06, 9.55141213040742e-07, -4.492469198764566e-07,
      2.1207184805554665e-07, -1.0043224823968099e-07, 4.7698101693639804e-08, -2.2711094608943164e-08,
      1.0838659214896955e-08, -5.183475041970047e-09, 2.4836745438024785e-09, -1.1921401405860912e-09,
      5.731367241678862e-10, -2.7595228851242334e-10,
  };
  return terms[n - 1];
}

// Of Stirling's series: Bernoulli(2n) / (2n (2n - 1)).
constexpr double stirling_term(int n) {
  constexpr double terms[] = {1.0 / 12, -1.0 / 360, 1.0 / 1260, -1.0 / 1680, 1.0 / 1188, -691.0 / 360360, 1.0 / 156};
  return terms[n - 1];
}

// Gamma(x) = exp(logarithm) * above / below, for a magnitude.
template <class T> struct gamma_parts {
  wide<T> logarithm;
  T above = 1, below = 1;
};

template <class T> gamma_parts<T> split_gamma(T x) {
  if (x > 0x1p60) return {{x * (log(x) - 1), 0}};
  if (x >= 12) {
    T rest = series<stirling_term, 1, 7>(1 / (x * x)) / x;
    wide<T> constant_part = plus(constant<T>(0.9189385332046728, -3.8782941580672414e-17), {rest, 0});  // log(2 pi) / 2
    return {plus(plus(times(log_wide(x), exact_sum(x, -0.5)), {-x, 0}), constant_part)};
  }
  T above = 1, below = x < 0.5 ? fma(x, x, x) : x < 1.5 ? x : 1;
  while (x > 2.5) above *= --x;
  T z = x - (x < 0.5 ? 0 : x < 1.5 ? 1 : 2);
  return {{z * series<log_gamma_term, 1, 27>(z), 0}, above, below};
}

// Both work in double whatever the type, and reach negative x by Gamma(x) Gamma(-x) = -pi / (x sin(pi x)).
template <class T, class Double = like<decltype(T() + 0.0)>> T tgamma(T argument) {
  Double x = argument;
  if (fabs(x) < 0x1p-60) return 1 / x;
  gamma_parts<Double> parts = split_gamma(fabs(x));
  if (!(x < 0)) return exp_wide(parts.logarithm) * parts.above / parts.below;
  if (trunc(x) == x) return NAN;
  Double factor = -M_PI * parts.below / (x * sinpi(x) * parts.above);
  return factor * exp_wide<Double>({-parts.logarithm.high, -parts.logarithm.low});
}

template <class T, class Double = like<decltype(T() + 0.0)>> T lgamma(T argument) {
  Double x = argument;
  if (__builtin_isinf(x)) return INFINITY;
  if (fabs(x) < 0x1p-60) return -log(fabs(x));
  gamma_parts<Double> parts = split_gamma(fabs(x));
  Double result = parts.logarithm.high + (log(parts.above) - log(parts.below));
  return x < 0 ? log(M_PI / fabs(x * sinpi(x))) - result : result;
}

}  // namespace __hcq
