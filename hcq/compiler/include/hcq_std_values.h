// The corner of <bit>, <numbers> and <tuple> that kernels use.
#pragma once

#include <hcq_std.h>

namespace std {

template <class To, class From> constexpr To bit_cast(const From &value) { return __builtin_bit_cast(To, value); }
template <class T> __device__ int popcount(T x) { return __popcll(x); }
template <class T> __device__ int bit_width(T x) { return 64 - __clzll(x); }
template <class T> __device__ int countl_zero(T x) { return 8 * sizeof(T) - bit_width(x); }
template <class T> __device__ int countr_zero(T x) { return x ? __ffsll(x) - 1 : 8 * sizeof(T); }
template <class T> __device__ T bit_floor(T x) { return x ? T(1) << (bit_width(x) - 1) : 0; }
template <class T> __device__ T bit_ceil(T x) { return x > 1 ? T(1) << bit_width(T(x - 1)) : 1; }
template <class T> constexpr bool has_single_bit(T x) { return x && !(x & (x - 1)); }
template <class T> constexpr T rotl(T x, int by) {
  return x << (by & (8 * sizeof(T) - 1)) | x >> (-by & (8 * sizeof(T) - 1));
}
template <class T> constexpr T rotr(T x, int by) { return rotl(x, -by); }

namespace numbers {

#define HCQ_NUMBER(name, value)                       \
  template <class T> constexpr T name##_v = T(value); \
  constexpr double name = value;
HCQ_NUMBER(e, M_E) HCQ_NUMBER(log2e, M_LOG2E) HCQ_NUMBER(log10e, M_LOG10E) HCQ_NUMBER(ln2, M_LN2)
HCQ_NUMBER(ln10, M_LN10) HCQ_NUMBER(pi, M_PI) HCQ_NUMBER(inv_pi, M_1_PI) HCQ_NUMBER(inv_sqrtpi, M_2_SQRTPI / 2)
HCQ_NUMBER(sqrt2, M_SQRT2)
#undef HCQ_NUMBER

}  // namespace numbers

template <class... Types> struct tuple {
  template <class = void> constexpr void assign(const tuple &) {}
};

template <class First, class... Rest> struct tuple<First, Rest...> {
  First first;
  tuple<Rest...> rest;

  tuple() = default;
  constexpr tuple(First first, Rest... rest) : first(first), rest(rest...) {}
  template <class... Others> constexpr tuple(const tuple<Others...> &other) : first(other.first), rest(other.rest) {}
  template <class... Others> constexpr void assign(const tuple<Others...> &other) {
    first = other.first;
    rest.assign(other.rest);
  }
  template <class... Others> constexpr tuple &operator=(const tuple<Others...> &other) { return assign(other), *this; }
  template <class A, class B> constexpr tuple &operator=(const pair<A, B> &other) {
    return *this = tuple<A, B>(other.first, other.second);
  }
};

template <class... Types> tuple(Types...) -> tuple<Types...>;
template <class... Types> constexpr tuple<Types...> make_tuple(Types... values) { return {values...}; }
template <class... Types> constexpr tuple<Types &...> tie(Types &...places) { return {places...}; }

template <size_t Index, class Tuple> requires requires(Tuple values) { values.rest; }
constexpr decltype(auto) get(Tuple &&values) {
  if constexpr (Index == 0) return (forward<Tuple>(values).first);
  else return get<Index - 1>(forward<Tuple>(values).rest);
}

template <class T> struct tuple_size;
template <class... Types> struct tuple_size<tuple<Types...>> : integral_constant<size_t, sizeof...(Types)> {};
template <class... Types> struct tuple_size<const tuple<Types...>> : tuple_size<tuple<Types...>> {};
template <size_t Index, class T> struct tuple_element {
  using type = remove_reference_t<decltype(get<Index>(declval<T &>()))>;
};

}  // namespace std
