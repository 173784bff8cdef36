// The corner of <algorithm>, <array>, <functional>, <limits>, <type_traits> and <utility> that generic kernels use.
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
  static constexpr bool is_specialized = true, is_iec559 = false, has_quiet_NaN = false;
  static constexpr int digits = is_same_v<remove_cv_t<T>, bool> ? 1 : 8 * sizeof(T) - is_signed;
  static constexpr T max() { return T(((T(1) << (digits - 1)) - 1) * 2 + 1); }
  static constexpr T min() { return is_signed ? T(-max() - 1) : T(0); }
  static constexpr T lowest() { return min(); }
  static constexpr T epsilon() { return 0; }
  static constexpr T infinity() { return 0; }
};

template <class T> requires is_floating_point_v<T> struct numeric_limits<T> {
  static constexpr bool is_integer = false, is_signed = true, has_infinity = true;
  static constexpr bool is_specialized = true, is_iec559 = true, has_quiet_NaN = true;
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

template <class T> struct remove_reference { using type = T; };
template <class T> struct remove_reference<T &> { using type = T; };
template <class T> struct remove_reference<T &&> { using type = T; };

#ifndef __CUDACC_RTC__  // NVRTC has these built in
template <class T> constexpr typename remove_reference<T>::type &&move(T &&x) {
  return static_cast<typename remove_reference<T>::type &&>(x);
}
template <class T> constexpr T &&forward(typename remove_reference<T>::type &x) { return static_cast<T &&>(x); }
#endif

template <class T> constexpr T min(initializer_list<T> values) {
  T least = *values.begin();
  for (const T &value : values) least = min(least, value);
  return least;
}
template <class T> constexpr T max(initializer_list<T> values) {
  T most = *values.begin();
  for (const T &value : values) most = max(most, value);
  return most;
}

template <class...> using void_t = void;
template <class T> __device__ T &&declval();
template <class T> using remove_reference_t = typename remove_reference<T>::type;
template <class T> using remove_cvref_t = remove_cv_t<remove_reference_t<T>>;
template <class T> __device__ T __decayed(T);
template <class T> struct decay { using type = decltype(__decayed(declval<T>())); };
template <class T> using decay_t = typename decay<T>::type;
template <class A, class B> using common_type_t = decay_t<decltype(true ? declval<A>() : declval<B>())>;
template <class T> using underlying_type_t = __underlying_type(T);
template <class T> constexpr bool is_enum_v = __is_enum(T);
template <class T> constexpr bool is_trivially_copyable_v = __is_trivially_copyable(T);
template <class T> constexpr bool is_pointer_v = false;
template <class T> constexpr bool is_pointer_v<T *> = true;
template <class T> constexpr bool is_pointer_v<T *const> = true;
template <class T> constexpr bool is_const_v = false;
template <class T> constexpr bool is_const_v<const T> = true;
template <class T> constexpr bool is_void_v = is_same_v<remove_cv_t<T>, void>;
template <class T> constexpr bool is_class_v = __is_class(T);
template <class T> constexpr bool is_reference_v = !is_same_v<T, remove_reference_t<T>>;
template <class A, class B> constexpr bool is_base_of_v = __is_base_of(A, B);
template <class A, class B> constexpr bool is_convertible_v = requires(void (*take)(B)) { take(declval<A>()); };

#define HCQ_TRAIT(name) template <class T> struct name : bool_constant<name##_v<T>> {};
HCQ_TRAIT(is_enum) HCQ_TRAIT(is_trivially_copyable) HCQ_TRAIT(is_pointer) HCQ_TRAIT(is_const) HCQ_TRAIT(is_void)
HCQ_TRAIT(is_class) HCQ_TRAIT(is_reference)
#undef HCQ_TRAIT
template <class A, class B> struct is_base_of : bool_constant<is_base_of_v<A, B>> {};
template <class A, class B> struct is_convertible : bool_constant<is_convertible_v<A, B>> {};
template <class A, class B> struct common_type { using type = common_type_t<A, B>; };
template <class T> struct underlying_type { using type = underlying_type_t<T>; };
template <class T> struct remove_const { using type = T; };
template <class T> struct remove_const<const T> { using type = T; };
template <class T> using remove_const_t = typename remove_const<T>::type;
template <class T> struct remove_pointer { using type = T; };
template <class T> struct remove_pointer<T *> { using type = T; };
template <class T> struct remove_pointer<T *const> { using type = T; };
template <class T> using remove_pointer_t = typename remove_pointer<T>::type;

template <class T> concept integral = is_integral_v<T>;
template <class T> concept floating_point = is_floating_point_v<T>;
template <class A, class B> concept same_as = is_same_v<A, B>;

template <class T> struct make_signed;
template <class T> struct make_unsigned;
#define HCQ_SIGNS(T, Signed, Unsigned)                        \
  template <> struct make_signed<T> { using type = Signed; }; \
  template <> struct make_unsigned<T> { using type = Unsigned; };
#define HCQ_BOTH_SIGNS(T) HCQ_SIGNS(signed T, signed T, unsigned T) HCQ_SIGNS(unsigned T, signed T, unsigned T)
HCQ_SIGNS(char, signed char, unsigned char)
HCQ_BOTH_SIGNS(char) HCQ_BOTH_SIGNS(short) HCQ_BOTH_SIGNS(int) HCQ_BOTH_SIGNS(long) HCQ_BOTH_SIGNS(long long)
#undef HCQ_BOTH_SIGNS
#undef HCQ_SIGNS
template <class T> using make_signed_t = typename make_signed<T>::type;
template <class T> using make_unsigned_t = typename make_unsigned<T>::type;

template <class T, T... Values> struct integer_sequence {
  static constexpr size_t size() { return sizeof...(Values); }
};
template <class T, size_t Count, T... Values>
struct __count_up : __count_up<T, Count - 1, T(Count - 1), Values...> {};
template <class T, T... Values> struct __count_up<T, 0, Values...> { using type = integer_sequence<T, Values...>; };
template <class T, T Count> using make_integer_sequence = typename __count_up<T, Count>::type;
template <size_t... Values> using index_sequence = integer_sequence<size_t, Values...>;
template <size_t Count> using make_index_sequence = make_integer_sequence<size_t, Count>;

template <class A, class B> struct pair {
  A first;
  B second;
  constexpr pair() : first(), second() {}
  constexpr pair(const A &first, const B &second) : first(first), second(second) {}
  template <class C, class D> constexpr pair(const pair<C, D> &other) : first(other.first), second(other.second) {}
  constexpr bool operator==(const pair &other) const { return first == other.first && second == other.second; }
  constexpr bool operator<(const pair &other) const {
    return first < other.first || (!(other.first < first) && second < other.second);
  }
  constexpr bool operator>(const pair &other) const { return other < *this; }
};
template <class A, class B> constexpr pair<A, B> make_pair(A first, B second) { return {first, second}; }

template <class T, class U> constexpr T exchange(T &place, U value) {
  T old = place;
  place = value;
  return old;
}

template <class T, size_t Size> constexpr size_t size(const T (&)[Size]) { return Size; }

template <class T, size_t Size> struct array {
  using value_type = T;
  T __items[Size];

  static constexpr size_t size() { return Size; }
#define HCQ_ACCESSORS(qualifier)                                               \
  constexpr qualifier T &operator[](size_t i) qualifier { return __items[i]; } \
  constexpr qualifier T &front() qualifier { return __items[0]; }              \
  constexpr qualifier T &back() qualifier { return __items[Size - 1]; }        \
  constexpr qualifier T *data() qualifier { return __items; }                  \
  constexpr qualifier T *begin() qualifier { return __items; }                 \
  constexpr qualifier T *end() qualifier { return __items + Size; }
  HCQ_ACCESSORS()
  HCQ_ACCESSORS(const)
#undef HCQ_ACCESSORS
  constexpr void fill(const T &value) {
    for (T &item : __items) item = value;
  }
};

#define HCQ_FUNCTOR(name, Result, op)                                                                      \
  template <class T = void> struct name {                                                                  \
    constexpr Result operator()(const T &a, const T &b) const { return a op b; }                           \
  };                                                                                                       \
  template <> struct name<void> {                                                                          \
    template <class A, class B> constexpr auto operator()(const A &a, const B &b) const { return a op b; } \
  };
HCQ_FUNCTOR(plus, T, +) HCQ_FUNCTOR(minus, T, -) HCQ_FUNCTOR(multiplies, T, *) HCQ_FUNCTOR(divides, T, /)
HCQ_FUNCTOR(less, bool, <) HCQ_FUNCTOR(greater, bool, >) HCQ_FUNCTOR(equal_to, bool, ==)
#undef HCQ_FUNCTOR

}  // namespace std

#ifndef __HCQ_CCCL  // which has a cuda::std of its own
namespace cuda {
namespace std = ::std;
}
#endif
