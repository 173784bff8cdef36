// The math functions under their names in <cmath>, once the vendor's prelude has declared them.
#pragma once

namespace std {

using ::abs, ::fabs, ::fmin, ::fmax, ::fdim, ::fma, ::fmod, ::remainder, ::remquo, ::copysign, ::nextafter;
using ::ceil, ::floor, ::trunc, ::round, ::rint, ::nearbyint, ::lround, ::llround, ::lrint, ::llrint;
using ::frexp, ::ldexp, ::scalbn, ::modf, ::ilogb, ::logb, ::isnan, ::isinf, ::isfinite, ::signbit;
using ::sqrt, ::cbrt, ::hypot, ::pow, ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh, ::tanh, ::asinh, ::acosh, ::atanh;
using ::erf, ::erfc, ::lgamma, ::tgamma;
using ::fabsf, ::fminf, ::fmaxf, ::fmaf, ::floorf, ::ceilf, ::sqrtf, ::powf, ::expf, ::logf, ::sinf, ::cosf, ::tanhf;
using ::fmodf, ::roundf, ::truncf, ::rintf, ::copysignf, ::cbrtf, ::hypotf, ::exp2f, ::expm1f, ::log2f, ::log10f;
using ::log1pf, ::tanf, ::asinf, ::acosf, ::atanf, ::atan2f, ::sinhf, ::coshf, ::erff, ::erfcf, ::labs, ::llabs;
using ::memcpy, ::memset;

}  // namespace std
