// The corner of <algorithm>, <limits>, <type_traits> and <utility> that generic kernels use.
#pragma once

namespace std {

template <class T, T Value> struct integral_constant {
  static constexpr T value = Value;
  constexpr operator T() const { return Value; }
};
template <bool Value> using bool_constant = integral_constant<bool, Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool Condition, class T = void> using enable_if_t = typename enable_if<Condition, T>::type;

template <bool, class T, class> struct conditional { using type = T; };
template <class T, class F> struct conditional<false, T, F> { using type = F; };
template <bool Condition, class T, class F> using conditional_t = typename conditional<Condition, T, F>::type;

template <class T> struct remove_cv { using type = T; };
template <class T> struct remove_cv<const T> { using type = T; };
template <class T> struct remove_cv<volatile T> { using type = T; };
template <class T> struct remove_cv<const volatile T> { using type = T; };
template <class T> using remove_cv_t = typename remove_cv<T>::type;

template <class A, class B> constexpr bool is_same_v = __hcq::same<A, B>;
template <class T> constexpr bool is_integral_v = __hcq::is_integer<remove_cv_t<T>>;
template <class T> constexpr bool is_floating_point_v = __hcq::one_of<remove_cv_t<T>, float, double>;
template <class T> constexpr bool is_arithmetic_v = is_integral_v<T> || is_floating_point_v<T>;
template <class T> constexpr bool is_signed_v = false;
template <class T> requires is_arithmetic_v<T> constexpr bool is_signed_v<T> = T(-1) < T(0);
template <class T> constexpr bool is_unsigned_v = is_arithmetic_v<T> && !is_signed_v<T>;

template <class A, class B> struct is_same : bool_constant<is_same_v<A, B>> {};
template <class T> struct is_integral : bool_constant<is_integral_v<T>> {};
template <class T> struct is_floating_point : bool_constant<is_floating_point_v<T>> {};
template <class T> struct is_arithmetic : bool_constant<is_arithmetic_v<T>> {};
template <class T> struct is_signed : bool_constant<is_signed_v<T>> {};
template <class T> struct is_unsigned : bool_constant<is_unsigned_v<T>> {};

template <class T> struct numeric_limits;

template <class T> requires is_integral_v<T> struct numeric_limits<T> {
  static constexpr bool is_integer = true, is_signed = is_signed_v<T>, has_infinity = false;
  static constexpr int digits = is_same_v<remove_cv_t<T>, bool> ? 1 : 8 * sizeof(T) - is_signed;
  static constexpr T max() { return T(((T(1) << (digits - 1)) - 1) * 2 + 1); }
  static constexpr T min() { return is_signed ? T(-max() - 1) : T(0); }
  static constexpr T lowest() { return min(); }
  static constexpr T epsilon() { return 0; }
  static constexpr T infinity() { return 0; }
};

template <class T> requires is_floating_point_v<T> struct numeric_limits<T> {
  static constexpr bool is_integer = false, is_signed = true, has_infinity = true;
  static constexpr int digits = sizeof(T) == 4 ? FLT_MANT_DIG : DBL_MANT_DIG;
  static constexpr T max() { return T(sizeof(T) == 4 ? FLT_MAX : DBL_MAX); }
  static constexpr T min() { return T(sizeof(T) == 4 ? FLT_MIN : DBL_MIN); }
  static constexpr T lowest() { return -max(); }
  static constexpr T denorm_min() { return T(sizeof(T) == 4 ? FLT_TRUE_MIN : DBL_TRUE_MIN); }
  static constexpr T epsilon() { return T(sizeof(T) == 4 ? FLT_EPSILON : DBL_EPSILON); }
  static constexpr T infinity() { return INFINITY; }
  static constexpr T quiet_NaN() { return NAN; }
};

template <class T> constexpr const T &min(const T &a, const T &b) { return b < a ? b : a; }
template <class T> constexpr const T &max(const T &a, const T &b) { return a < b ? b : a; }
template <class T> constexpr const T &clamp(const T &x, const T &low, const T &high) {
  return min(max(x, low), high);
}

template <class T> constexpr void swap(T &a, T &b) {
  T first = static_cast<T &&>(a);
  a = static_cast<T &&>(b);
  b = static_cast<T &&>(first);
}

#ifndef __CUDACC_RTC__  // NVRTC has these built in
template <class T> struct remove_reference { using type = T; };
template <class T> struct remove_reference<T &> { using type = T; };
template <class T> struct remove_reference<T &&> { using type = T; };
template <class T> constexpr typename remove_reference<T>::type &&move(T &&x) {
  return static_cast<typename remove_reference<T>::type &&>(x);
}
template <class T> constexpr T &&forward(typename remove_reference<T>::type &x) { return static_cast<T &&>(x); }
#endif

}  // namespace std
