// The usual functions of AMD's OCML and OCKL. A source may declare any other.
#pragma once

#pragma clang attribute push(__device__, apply_to = function)
extern "C" {

#define HCQ_EACH_TYPE(declare, name)                                                                             \
  declare(__ocml_##name##_f16, _Float16) declare(__ocml_##name##_f32, float) declare(__ocml_##name##_f64, double)
#define HCQ_DECLARE_UNARY(name, T) T name(T);
#define HCQ_DECLARE_BINARY(name, T) T name(T, T);
#define HCQ_DECLARE_TERNARY(name, T) T name(T, T, T);
#define HCQ_DECLARE_TEST(name, T) int name(T);
#define HCQ_1(name) HCQ_EACH_TYPE(HCQ_DECLARE_UNARY, name)
#define HCQ_2(name) HCQ_EACH_TYPE(HCQ_DECLARE_BINARY, name)
HCQ_1(fabs) HCQ_1(floor) HCQ_1(ceil) HCQ_1(trunc) HCQ_1(round) HCQ_1(rint) HCQ_1(nearbyint)
HCQ_1(sqrt) HCQ_1(rsqrt) HCQ_1(cbrt) HCQ_1(rcbrt)
HCQ_1(exp) HCQ_1(exp2) HCQ_1(exp10) HCQ_1(expm1) HCQ_1(log) HCQ_1(log2) HCQ_1(log10) HCQ_1(log1p) HCQ_1(logb)
HCQ_1(sin) HCQ_1(cos) HCQ_1(tan) HCQ_1(sinpi) HCQ_1(cospi) HCQ_1(tanpi) HCQ_1(asin) HCQ_1(acos) HCQ_1(atan)
HCQ_1(sinh) HCQ_1(cosh) HCQ_1(tanh) HCQ_1(asinh) HCQ_1(acosh) HCQ_1(atanh)
HCQ_1(erf) HCQ_1(erfc) HCQ_1(erfcx) HCQ_1(erfinv) HCQ_1(erfcinv) HCQ_1(ncdf) HCQ_1(ncdfinv) HCQ_1(tgamma) HCQ_1(lgamma)
HCQ_1(i0) HCQ_1(i1) HCQ_1(j0) HCQ_1(j1) HCQ_1(y0) HCQ_1(y1)
HCQ_1(native_sqrt) HCQ_1(native_exp) HCQ_1(native_exp2) HCQ_1(native_log) HCQ_1(native_log2) HCQ_1(native_sin)
HCQ_1(native_cos)
HCQ_2(fmin) HCQ_2(fmax) HCQ_2(fdim) HCQ_2(copysign) HCQ_2(nextafter) HCQ_2(fmod) HCQ_2(remainder) HCQ_2(pow)
HCQ_2(atan2) HCQ_2(hypot) HCQ_2(rhypot)
HCQ_EACH_TYPE(HCQ_DECLARE_TERNARY, fma)
HCQ_EACH_TYPE(HCQ_DECLARE_TEST, isnan) HCQ_EACH_TYPE(HCQ_DECLARE_TEST, isinf) HCQ_EACH_TYPE(HCQ_DECLARE_TEST, isfinite)
#undef HCQ_2
#undef HCQ_1
#undef HCQ_DECLARE_TEST
#undef HCQ_DECLARE_TERNARY
#undef HCQ_DECLARE_BINARY
#undef HCQ_DECLARE_UNARY
#undef HCQ_EACH_TYPE

size_t __ockl_get_local_id(unsigned), __ockl_get_group_id(unsigned), __ockl_get_global_id(unsigned);
size_t __ockl_get_local_size(unsigned), __ockl_get_num_groups(unsigned), __ockl_get_global_size(unsigned);
unsigned __ockl_lane_u32(), __ockl_activelane_u32();
bool __ockl_wfany_i32(int), __ockl_wfall_i32(int);

#define HCQ_WAVE(suffix, T)                                                                                       \
  T __ockl_wfred_add_##suffix(T), __ockl_wfred_min_##suffix(T), __ockl_wfred_max_##suffix(T);                     \
  T __ockl_wfscan_add_##suffix(T, bool), __ockl_wfscan_min_##suffix(T, bool), __ockl_wfscan_max_##suffix(T, bool);
HCQ_WAVE(i32, int) HCQ_WAVE(u32, unsigned) HCQ_WAVE(f32, float) HCQ_WAVE(f64, double)
#undef HCQ_WAVE

}  // extern "C"
#pragma clang attribute pop
