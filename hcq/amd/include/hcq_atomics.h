// Relaxed atomics at CUDA's three scopes, and loads and stores with cache hints.
#pragma once

namespace __hcq {

// Keeps an argument out of deduction, so that `atomicAdd(unsigned_pointer, 1)` converts the 1.
template <class T> struct exactly { using type = T; };
template <class T> using like = typename exactly<T>::type;

template <int Scope, class T> __forceinline__ T compare_and_swap(T *address, T expected, T value) {
  __hip_atomic_compare_exchange_strong(address, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED, Scope);
  return expected;
}

template <int Bytes> struct word_of;
template <> struct word_of<1> { using type = uint8_t; };
template <> struct word_of<2> { using type = uint16_t; };
template <> struct word_of<4> { using type = uint32_t; };
template <> struct word_of<8> { using type = uint64_t; };

// Replaces `*address` by `change(*address)` and returns what it held. Compares bits, so a NaN ends the loop too.
template <int Scope, class T, class Change> T update(T *address, Change change) {
  using Word = typename word_of<sizeof(T)>::type;
  Word expected, seen = __hip_atomic_load((Word *)address, __ATOMIC_RELAXED, Scope);
  do {
    expected = seen;
    seen = compare_and_swap<Scope>((Word *)address, expected, bit_cast<Word>(T(change(bit_cast<T>(expected)))));
  } while (seen != expected);
  return bit_cast<T>(seen);
}

}  // namespace __hcq

// PCIe carries only integer add, swap and compare-and-swap. The system scope builds all others from the last.
#define HCQ_ATOMIC(name, builtin, scope, over_pcie, changed)                                                 \
  template <class T> requires(__is_arithmetic(T)) __forceinline__ T name(T *address, __hcq::like<T> value) { \
    if constexpr (scope != __HIP_MEMORY_SCOPE_SYSTEM || over_pcie)                                           \
      return __hip_atomic_##builtin(address, value, __ATOMIC_RELAXED, scope);                                \
    else                                                                                                     \
      return __hcq::update<scope>(address, [=](T old) { return changed; });                                  \
  }

#define HCQ_ATOMICS(suffix, scope)                                                                                    \
  HCQ_ATOMIC(atomicAdd##suffix, fetch_add, scope, __is_integral(T), old + value)                                      \
  HCQ_ATOMIC(atomicExch##suffix, exchange, scope, true, value)                                                        \
  HCQ_ATOMIC(atomicMin##suffix, fetch_min, scope, false, value < old ? value : old)                                   \
  HCQ_ATOMIC(atomicMax##suffix, fetch_max, scope, false, value > old ? value : old)                                   \
  HCQ_ATOMIC(atomicAnd##suffix, fetch_and, scope, false, old & value)                                                 \
  HCQ_ATOMIC(atomicOr##suffix, fetch_or, scope, false, old | value)                                                   \
  HCQ_ATOMIC(atomicXor##suffix, fetch_xor, scope, false, old ^ value)                                                 \
  template <class T> __forceinline__ T atomicSub##suffix(T *address, __hcq::like<T> value) {                          \
    return atomicAdd##suffix(address, T(0u - value));                                                                 \
  }                                                                                                                   \
  template <class T> __forceinline__ T atomicCAS##suffix(T *address, __hcq::like<T> expected, __hcq::like<T> value) { \
    return __hcq::compare_and_swap<scope>(address, expected, value);                                                  \
  }                                                                                                                   \
  template <class = void> unsigned atomicInc##suffix(unsigned *address, unsigned limit) {                             \
    return __hcq::update<scope>(address, [=](unsigned old) { return old >= limit ? 0 : old + 1; });                   \
  }                                                                                                                   \
  template <class = void> unsigned atomicDec##suffix(unsigned *address, unsigned limit) {                             \
    return __hcq::update<scope>(address, [=](unsigned old) { return old == 0 || old > limit ? limit : old - 1; });    \
  }

HCQ_ATOMICS(_block, __HIP_MEMORY_SCOPE_WORKGROUP)
HCQ_ATOMICS(, __HIP_MEMORY_SCOPE_AGENT)
HCQ_ATOMICS(_system, __HIP_MEMORY_SCOPE_SYSTEM)
#undef HCQ_ATOMICS
#undef HCQ_ATOMIC

namespace __hcq {

// Reads past the caches that other compute units do not keep coherent.
template <class T> __forceinline__ T load_coherent(const T *address) {
  using Word = typename word_of<alignof(T) < 8 ? alignof(T) : 8>::type;
  struct { Word words[sizeof(T) / sizeof(Word)]; } copy;
  for (size_t i = 0; i < sizeof(T) / sizeof(Word); i++) copy.words[i] = ((const volatile Word *)address)[i];
  return bit_cast<T>(copy);
}

}  // namespace __hcq

template <class T> __forceinline__ T __ldg(const T *address) { return *address; }
template <class T> __forceinline__ T __ldca(const T *address) { return *address; }
template <class T> __forceinline__ T __ldcs(const T *address) { return *address; }
template <class T> __forceinline__ T __ldlu(const T *address) { return *address; }
template <class T> __forceinline__ T __ldcg(const T *address) { return __hcq::load_coherent(address); }
template <class T> __forceinline__ T __ldcv(const T *address) { return __hcq::load_coherent(address); }
template <class T> __forceinline__ void __stwb(T *address, __hcq::like<T> value) { *address = value; }
template <class T> __forceinline__ void __stcg(T *address, __hcq::like<T> value) { *address = value; }
template <class T> __forceinline__ void __stcs(T *address, __hcq::like<T> value) { *address = value; }
template <class T> __forceinline__ void __stwt(T *address, __hcq::like<T> value) { *address = value; }

// Addresses within a space, as inline PTX takes them.
#define HCQ_SPACE(name, number)                                                                  \
  __forceinline__ size_t __cvta_generic_to_##name(const void *address) {                         \
    return size_t((const __attribute__((address_space(number))) char *)address);                 \
  }                                                                                              \
  __forceinline__ void *__cvta_##name##_to_generic(size_t address) {                             \
    return (void *)(__attribute__((address_space(number))) char *)address;                       \
  }
HCQ_SPACE(global, 1)
HCQ_SPACE(shared, 3)
#undef HCQ_SPACE
