// HIP's arithmetic on vectors, element by element. Templates, so that a source's own operators are no rivals.
#pragma once

#pragma clang force_cuda_host_device begin

namespace __hcq {
template <class V> concept hip_vector = V::__count > 0;
}

#define HCQ_OPERATOR(op)                                                                                \
  template <__hcq::hip_vector V> V &operator op##=(V &a, const V &b) {                                  \
    for (int i = 0; i < V::__count; i++) a[i] op##= b[i];                                               \
    return a;                                                                                           \
  }                                                                                                     \
  template <__hcq::hip_vector V, __hcq::number T> V &operator op##=(V &a, T b) { return a op##= V(b); } \
  template <__hcq::hip_vector V> V operator op(V a, const V &b) { return a op##= b; }                   \
  template <__hcq::hip_vector V, __hcq::number T> V operator op(V a, T b) { return a op##= V(b); }      \
  template <__hcq::hip_vector V, __hcq::number T> V operator op(T a, const V &b) { return V(a) op b; }
HCQ_OPERATOR(+) HCQ_OPERATOR(-) HCQ_OPERATOR(*) HCQ_OPERATOR(/) HCQ_OPERATOR(%)
HCQ_OPERATOR(&) HCQ_OPERATOR(|) HCQ_OPERATOR(^) HCQ_OPERATOR(<<) HCQ_OPERATOR(>>)
#undef HCQ_OPERATOR

template <__hcq::hip_vector V> V operator-(const V &a) { return a * -1; }
template <__hcq::hip_vector V> V operator~(const V &a) { return a ^ -1; }
template <__hcq::hip_vector V> bool operator==(const V &a, const V &b) {
  for (int i = 0; i < V::__count; i++)
    if (a[i] != b[i]) return false;
  return true;
}

#pragma clang force_cuda_host_device end
