// The math library under its C and C++ names, and CUDA's fast and rounded intrinsics.
#pragma once

// The algorithms say where they fuse; a fusion of the compiler's would spoil their exact sums.
#pragma clang fp contract(off)

#include <hcq_elementary.h>
#include <hcq_special.h>

namespace __hcq {

// Saturates as CUDA's conversions do, where C++ leaves the result undefined. NaN gives 0.
template <class Integer, class T> Integer saturate(T x) {
  constexpr bool is_signed = Integer(-1) < 0;
  constexpr Integer most = ~uint64_t(0) >> (64 - 8 * sizeof(Integer) + is_signed), least = is_signed ? -most - 1 : 0;
  return x != x ? 0 : x >= T(most) ? most : x <= T(least) ? least : Integer(x);
}

}  // namespace __hcq

// Like `inline`, but costs no compile time until the function is used.
#define HCQ_LAZY template <class = void>

// In a namespace of their own, so that a kernel may be called `tanh`.
namespace __hcq_math {

#define HCQ_UNARY_TO(Float, Double, name, result)     \
  inline Float name##f(float x) { return result; }    \
  HCQ_LAZY Float name(float x) { return name##f(x); } \
  HCQ_LAZY Double name(double x) { return result; }   \
  template <__hcq::number X> Double name(X x) { return name(double(x)); }
#define HCQ_UNARY(name) HCQ_UNARY_TO(float, double, name, __hcq::name(x))
#define HCQ_BINARY(name)                                                 \
  inline float name##f(float x, float y) { return __hcq::name(x, y); }   \
  HCQ_LAZY float name(float x, float y) { return name##f(x, y); }        \
  HCQ_LAZY double name(double x, double y) { return __hcq::name(x, y); } \
  template <__hcq::number X, __hcq::number Y> double name(X x, Y y) { return name(double(x), double(y)); }

HCQ_UNARY(fabs) HCQ_UNARY(floor) HCQ_UNARY(ceil) HCQ_UNARY(trunc) HCQ_UNARY(round) HCQ_UNARY(rint) HCQ_UNARY(nearbyint)
HCQ_UNARY(sqrt) HCQ_UNARY(rsqrt) HCQ_UNARY(cbrt) HCQ_UNARY(rcbrt)
HCQ_UNARY(exp) HCQ_UNARY(exp2) HCQ_UNARY(exp10) HCQ_UNARY(expm1)
HCQ_UNARY(log) HCQ_UNARY(log2) HCQ_UNARY(log10) HCQ_UNARY(log1p) HCQ_UNARY(logb)
HCQ_UNARY(sin) HCQ_UNARY(cos) HCQ_UNARY(tan) HCQ_UNARY(sinpi) HCQ_UNARY(cospi)
HCQ_UNARY(asin) HCQ_UNARY(acos) HCQ_UNARY(atan)
HCQ_UNARY(sinh) HCQ_UNARY(cosh) HCQ_UNARY(tanh) HCQ_UNARY(asinh) HCQ_UNARY(acosh) HCQ_UNARY(atanh)
HCQ_UNARY(erf) HCQ_UNARY(erfc) HCQ_UNARY(erfcx) HCQ_UNARY(erfinv) HCQ_UNARY(erfcinv)
HCQ_UNARY(normcdf) HCQ_UNARY(normcdfinv) HCQ_UNARY(tgamma) HCQ_UNARY(lgamma)
HCQ_BINARY(fmin) HCQ_BINARY(fmax) HCQ_BINARY(fdim) HCQ_BINARY(copysign) HCQ_BINARY(nextafter)
HCQ_BINARY(fmod) HCQ_BINARY(remainder) HCQ_BINARY(pow) HCQ_BINARY(atan2) HCQ_BINARY(hypot) HCQ_BINARY(rhypot)
HCQ_UNARY_TO(int, int, ilogb, __hcq::ilogb(x))
HCQ_UNARY_TO(long, long, lrint, __hcq::saturate<long>(rint(x)))
HCQ_UNARY_TO(long, long, lround, __hcq::saturate<long>(round(x)))
HCQ_UNARY_TO(long long, long long, llrint, lrint(x))
HCQ_UNARY_TO(long long, long long, llround, lround(x))
#undef HCQ_BINARY
#undef HCQ_UNARY
#undef HCQ_UNARY_TO

#define HCQ_OTHERS(T, suffix)                                                                                   \
  HCQ_LAZY T fma##suffix(T x, T y, T z) { return __hcq::fma(x, y, z); }                                         \
  HCQ_LAZY T ldexp##suffix(T x, int exponent) { return __hcq::ldexp(x, exponent); }                             \
  HCQ_LAZY T scalbn##suffix(T x, int exponent) { return __hcq::ldexp(x, exponent); }                            \
  HCQ_LAZY T scalbln##suffix(T x, long exponent) { return __hcq::ldexp(x, min(max(exponent, -9999L), 9999L)); } \
  HCQ_LAZY T norm##suffix(int count, const T *parts) { return __hcq::norm(count, parts); }                      \
  HCQ_LAZY T rnorm##suffix(int count, const T *parts) { return 1 / __hcq::norm(count, parts); }                 \
  HCQ_LAZY T frexp##suffix(T x, int *exponent) { return __hcq::frexp(x, exponent); }                            \
  HCQ_LAZY T modf##suffix(T x, T *whole) { return __hcq::modf(x, whole); }                                      \
  HCQ_LAZY T remquo##suffix(T x, T y, int *quotient) { return __hcq::remquo(x, y, quotient); }                  \
  HCQ_LAZY T norm3d##suffix(T x, T y, T z) { return __hcq::hypot(x, y, z); }                                    \
  HCQ_LAZY T norm4d##suffix(T x, T y, T z, T w) { return __hcq::hypot(x, y, z, w); }                            \
  HCQ_LAZY T rnorm3d##suffix(T x, T y, T z) { return 1 / __hcq::hypot(x, y, z); }                               \
  HCQ_LAZY T rnorm4d##suffix(T x, T y, T z, T w) { return 1 / __hcq::hypot(x, y, z, w); }                       \
  HCQ_LAZY void sincos##suffix(T x, T *sine, T *cosine) { *sine = sin(x), *cosine = cos(x); }                   \
  HCQ_LAZY void sincospi##suffix(T x, T *sine, T *cosine) { *sine = sinpi(x), *cosine = cospi(x); }
HCQ_OTHERS(float, f)
HCQ_OTHERS(float, )
HCQ_OTHERS(double, )
#undef HCQ_OTHERS

template <__hcq::number X, __hcq::number Y, __hcq::number Z> double fma(X x, Y y, Z z) {
  return __builtin_fma(x, y, z);
}
template <__hcq::number X> bool isnan(X x) { return x != x; }
template <__hcq::number X> bool isinf(X x) { return __builtin_isinf(x + 0.0f); }
template <__hcq::number X> bool isfinite(X x) { return __builtin_isfinite(x + 0.0f); }
template <__hcq::number X> bool signbit(X x) { return __builtin_signbit(x * 1.0f); }
HCQ_LAZY float pow(float x, int y) { return y == int(float(y)) ? powf(x, y) : pow(double(x), double(y)); }
HCQ_LAZY float nanf(const char *) { return NAN; }
HCQ_LAZY double nan(const char *) { return NAN; }

}  // namespace __hcq_math

#undef HCQ_LAZY

using namespace __hcq_math;

inline float abs(float x) { return fabs(x); }
inline double abs(double x) { return fabs(x); }

// As in CUDA, these trade accuracy and subnormals for one or two instructions. The hardware's angles are in turns.
inline float __expf(float x) { return __builtin_amdgcn_exp2f(x * float(M_LOG2E)); }
inline float __exp10f(float x) { return __builtin_amdgcn_exp2f(x * float(M_LN10 / M_LN2)); }
inline float __log2f(float x) { return __builtin_amdgcn_logf(x); }
inline float __logf(float x) { return __log2f(x) * float(M_LN2); }
inline float __log10f(float x) { return __log2f(x) * float(M_LN2 / M_LN10); }
inline float __powf(float x, float y) { return __builtin_amdgcn_exp2f(y * __log2f(x)); }
inline float __sinf(float x) { return __builtin_amdgcn_sinf(x * float(M_1_PI / 2)); }
inline float __cosf(float x) { return __builtin_amdgcn_cosf(x * float(M_1_PI / 2)); }
inline void __sincosf(float x, float *sine, float *cosine) { *sine = __sinf(x), *cosine = __cosf(x); }
inline float __fdividef(float x, float y) { return x * __builtin_amdgcn_rcpf(y); }
inline float __tanf(float x) { return __fdividef(__sinf(x), __cosf(x)); }
inline float __tanhf(float x) { return tanhf(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline int __isnanf(float x) { return isnan(x); }
inline int __isinff(float x) { return isinf(x); }
inline int __finitef(float x) { return isfinite(x); }
inline float fdividef(float x, float y) { return x / y; }

// Rounded to nearest, and never fused with a neighbour.
#define HCQ_ROUNDED(T, letter)                            \
  inline T __##letter##add_rn(T x, T y) { return x + y; } \
  inline T __##letter##sub_rn(T x, T y) { return x - y; } \
  inline T __##letter##mul_rn(T x, T y) { return x * y; } \
  inline T __##letter##div_rn(T x, T y) { return x / y; } \
  inline T __##letter##rcp_rn(T x) { return 1 / x; }      \
  inline T __##letter##sqrt_rn(T x) { return sqrt(x); }
HCQ_ROUNDED(float, f)
HCQ_ROUNDED(double, d)
#undef HCQ_ROUNDED
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline float __frsqrt_rn(float x) { return rsqrt(double(x)); }

#pragma clang fp contract(fast)
