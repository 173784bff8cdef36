// Has the compiler spell a kernel's parameter types into a symbol, each as size << 4 | const << 3 | kind.
#pragma once

struct __half;
struct __nv_bfloat16;
#ifdef __HCQ_HIP
struct hip_bfloat16;
#endif

namespace __hcq {

// In the order of `Kind` in signature.py.
enum class kind : unsigned long { pointer, signed_integer, unsigned_integer, floating, bfloat, boolean, bytes };

template <class T> constexpr unsigned long code(kind of, bool is_const = false) {
  return sizeof(T) << 4 | is_const << 3 | static_cast<unsigned long>(of);
}

template <class T> constexpr bool is_const = false;
template <class T> constexpr bool is_const<const T> = true;

template <class T> constexpr unsigned long value_code() {
  if constexpr (__is_enum(T)) return value_code<__underlying_type(T)>();
  else if constexpr (same<T, bool>) return code<T>(kind::boolean);
  else if constexpr (same<T, float> || same<T, double> || same<T, __half>) return code<T>(kind::floating);
  else if constexpr (same<T, __nv_bfloat16>) return code<T>(kind::bfloat);
#ifdef __AMDGCN__
  else if constexpr (same<T, _Float16>) return code<T>(kind::floating);
  else if constexpr (same<T, __bf16>) return code<T>(kind::bfloat);
#endif
#ifdef __HCQ_HIP
  else if constexpr (same<T, hip_bfloat16>) return code<T>(kind::bfloat);
#endif
  else if constexpr (is_integer<T>) return code<T>(T(-1) < T(0) ? kind::signed_integer : kind::unsigned_integer);
  else return code<T>(kind::bytes);
}

template <class T> constexpr unsigned long code_of = value_code<T>();
template <class T> constexpr unsigned long code_of<T *> = code<T *>(kind::pointer, is_const<T>);
template <class T> constexpr unsigned long code_of<T &> = code_of<T *>;

template <unsigned long... Codes> struct codes {};
template <class... Parameters> __host__ __device__ codes<code_of<Parameters>...> parameters(void (*)(Parameters...));
template <class Codes> __global__ void probe() {}
template <class... Variables> using constness = codes<is_const<Variables>...>;

}  // namespace __hcq
