// cuda::atomic_ref and cuda::atomic for numbers of 4 and 8 bytes: CUDA's relaxed atomics between the fences they need.
#pragma once

#include <hcq_std.h>

#ifdef __AMDGCN__
#pragma clang force_cuda_host_device begin
#endif

namespace std {

enum memory_order {
  memory_order_relaxed, memory_order_consume, memory_order_acquire,
  memory_order_release, memory_order_acq_rel, memory_order_seq_cst,
};

}  // namespace std

namespace cuda {

using std::memory_order, std::memory_order_relaxed, std::memory_order_consume, std::memory_order_acquire;
using std::memory_order_release, std::memory_order_acq_rel, std::memory_order_seq_cst;
enum thread_scope { thread_scope_system, thread_scope_device, thread_scope_block, thread_scope_thread };

inline void atomic_thread_fence(memory_order order, thread_scope scope = thread_scope_system) {
  if (order == memory_order_relaxed) return;
  if (scope == thread_scope_system) __threadfence_system();
  else if (scope == thread_scope_device) __threadfence();
  else __threadfence_block();
}

// Holder is the number itself, or a reference to it.
template <class Holder, thread_scope Scope> class __atomic {
  using T = std::remove_reference_t<Holder>;
  static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8), "in hcq, a number of 4 or 8 bytes");
  using Word = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
  using Ordered = std::conditional_t<std::is_signed_v<T>, std::make_signed_t<Word>, Word>;
  using Summed = std::conditional_t<std::is_integral_v<T>, Word, T>;

  struct fenced {
    memory_order order;
    fenced(memory_order order) : order(order) { atomic_thread_fence(order, Scope); }
    ~fenced() { atomic_thread_fence(order, Scope); }
  };
  template <class As> As *place() const { return (As *)&held; }

  Holder held;

 public:
  __atomic() = default;
  constexpr __atomic(Holder held) : held(held) {}

#define HCQ_SCOPED(function, ...)                                  \
  (Scope == thread_scope_system   ? function##_system(__VA_ARGS__) \
   : Scope == thread_scope_device ? function(__VA_ARGS__)          \
                                  : function##_block(__VA_ARGS__))
#define HCQ_FETCH(name, function, As, numbers)                                                   \
  T fetch_##name(T value, memory_order order = memory_order_seq_cst) const requires numbers<T> { \
    fenced guard(order);                                                                         \
    return HCQ_SCOPED(function, place<As>(), As(value));                                         \
  }
  HCQ_FETCH(add, atomicAdd, Summed, std::is_arithmetic_v)
  HCQ_FETCH(min, atomicMin, Ordered, std::is_integral_v)
  HCQ_FETCH(max, atomicMax, Ordered, std::is_integral_v)
  HCQ_FETCH(and, atomicAnd, Word, std::is_integral_v)
  HCQ_FETCH(or, atomicOr, Word, std::is_integral_v)
  HCQ_FETCH(xor, atomicXor, Word, std::is_integral_v)
  T fetch_sub(T value, memory_order order = memory_order_seq_cst) const { return fetch_add(-Summed(value), order); }

  T exchange(T value, memory_order order = memory_order_seq_cst) const {
    fenced guard(order);
    return __builtin_bit_cast(T, HCQ_SCOPED(atomicExch, place<Word>(), __builtin_bit_cast(Word, value)));
  }

  bool compare_exchange_strong(T &expected, T value, memory_order order = memory_order_seq_cst,
                               memory_order on_failure = memory_order_relaxed) const {
    fenced guard(order == memory_order_relaxed ? on_failure : order);
    Word wanted = __builtin_bit_cast(Word, expected);
    Word seen = HCQ_SCOPED(atomicCAS, place<Word>(), wanted, __builtin_bit_cast(Word, value));
    if (seen != wanted) expected = __builtin_bit_cast(T, seen);
    return seen == wanted;
  }
#undef HCQ_FETCH
#undef HCQ_SCOPED

  template <class... Orders> bool compare_exchange_weak(T &expected, T value, Orders... orders) const {
    return compare_exchange_strong(expected, value, orders...);
  }

  T load(memory_order order = memory_order_seq_cst) const {
    fenced guard(order);
    return *place<volatile T>();
  }

  void store(T value, memory_order order = memory_order_seq_cst) const {
    fenced guard(order);
    *place<volatile T>() = value;
  }

  operator T() const { return load(); }
  T operator=(T value) const { return store(value), value; }
  T operator+=(T value) const { return fetch_add(value) + value; }
  T operator-=(T value) const { return fetch_sub(value) - value; }
  T operator++() const { return *this += 1; }
  T operator--() const { return *this -= 1; }
  T operator++(int) const { return fetch_add(1); }
  T operator--(int) const { return fetch_sub(1); }
};

template <class T, thread_scope Scope = thread_scope_system> struct atomic_ref : __atomic<T &, Scope> {
  explicit atomic_ref(T &place) : __atomic<T &, Scope>(place) {}
  using __atomic<T &, Scope>::operator=;
};

template <class T, thread_scope Scope = thread_scope_system> using atomic = __atomic<T, Scope>;

}  // namespace cuda

namespace std {

template <class T> using atomic = cuda::atomic<T>;
template <class T> using atomic_ref = cuda::atomic_ref<T>;

}  // namespace std

#ifdef __AMDGCN__
#pragma clang force_cuda_host_device end
#endif
