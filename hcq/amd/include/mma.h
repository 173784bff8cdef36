// nvcuda::wmma on RDNA's WMMA instructions, which multiply tiles of 16 x 16 x 16.
//
// The shapes 32 x 8 and 8 x 32 take two of them. The narrow operand is repeated in both halves of its tile, and the
// accumulator keeps one half of each product, so that it holds every element once.
#pragma once

#include <cuda_bf16.h>

#pragma clang force_cuda_host_device begin

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

namespace precision {
struct tf32;
}
namespace experimental::precision {
struct u4;
struct s4;
struct b1;
}  // namespace experimental::precision

}  // namespace nvcuda::wmma

namespace __hcq::wmma {

template <class T, int Count> using vector = T __attribute__((ext_vector_type(Count)));

// A lane holds `depth` elements of one row of A or one column of B, and eight of one column of the accumulator.
__forceinline__ int line() { return lane() % 16; }
#ifdef __GFX12__
#define HCQ_WMMA(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
constexpr int depth = 8;
__forceinline__ int row(int element) { return lane() / 16 * 8 + element; }
#else
#define HCQ_WMMA(types) __builtin_amdgcn_wmma_##types##_w32
constexpr int depth = 16;
__forceinline__ int row(int element) { return 2 * element + lane() / 16; }
#endif

template <class Vector, class T> __forceinline__ Vector packed(const T *elements) {
  Vector result;
  memcpy(&result, elements, sizeof result);
  return result;
}

template <class T, class Sum> __forceinline__ Sum multiply(const T *a, const T *b, Sum sum, bool saturating) {
  if constexpr (same<T, __half>) {
    using Operand = vector<_Float16, depth>;
    return HCQ_WMMA(f32_16x16x16_f16)(packed<Operand>(a), packed<Operand>(b), sum);
  } else if constexpr (same<T, __nv_bfloat16>) {
    using Operand = vector<short, depth>;
    return HCQ_WMMA(f32_16x16x16_bf16)(packed<Operand>(a), packed<Operand>(b), sum);
  } else {
    using Operand = vector<int, depth / 4>;
    constexpr bool sign = T(-1) < 0;
    return saturating ? HCQ_WMMA(i32_16x16x16_iu8)(sign, packed<Operand>(a), sign, packed<Operand>(b), sum, true)
                      : HCQ_WMMA(i32_16x16x16_iu8)(sign, packed<Operand>(a), sign, packed<Operand>(b), sum, false);
  }
}
#undef HCQ_WMMA

template <int M, int N> __forceinline__ size_t offset(int element, unsigned stride, nvcuda::wmma::layout_t layout) {
  int r = row(element), c = line();
  size_t down = M == 32 ? r + c / 8 * 16 : r % M, across = N == 32 ? c + r / 8 * 16 : c % N;
  return layout == nvcuda::wmma::mem_row_major ? down * stride + across : across * stride + down;
}

}  // namespace __hcq::wmma

namespace nvcuda::wmma {

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
  static_assert(__hcq::same<Use, accumulator> ? __hcq::one_of<T, float, __half, int>
                                              : __hcq::one_of<T, __half, __nv_bfloat16, signed char, unsigned char>,
                "on AMD, wmma multiplies half, bfloat16 and 8-bit integers: not tf32, double or fewer bits");
  static_assert(K == 16 && M * N == 256 && M >= 8 && N >= 8, "on AMD, wmma's shapes are 16x16x16, 32x8x16 and 8x32x16");
  static_assert(__hcq::same<Use, accumulator> || __hcq::one_of<Layout, row_major, col_major>, "A and B need a layout");

  using element_type = T;
  using storage_element_type = T;
  static constexpr int __lines = __hcq::same<Use, matrix_a> ? M : N;
  static constexpr int num_elements = __hcq::same<Use, accumulator> ? 8 : (__lines + 15) / 16 * __hcq::wmma::depth;
  static constexpr int num_storage_elements = num_elements;

  alignas(16) T x[num_elements];
};

template <class Use, int M, int N, int K, class T, class Layout>
__forceinline__ void fill_fragment(fragment<Use, M, N, K, T, Layout> &tile, const __hcq::like<T> &value) {
  for (T &element : tile.x) element = value;
}

template <class Use, int M, int N, int K, class T, class Layout> requires(!__hcq::same<Use, accumulator>)
__forceinline__ void load_matrix_sync(fragment<Use, M, N, K, T, Layout> &tile, const __hcq::like<T> *matrix,
                                      unsigned stride) {
  using namespace __hcq::wmma;
#pragma unroll
  for (int i = 0; i < tile.num_elements; i++) {
    size_t outer = (line() + i / depth * 16) % tile.__lines, inner = __hcq::lane() / 16 * (16 - depth) + i % depth;
    constexpr bool contiguous = __hcq::same<Use, matrix_a> == __hcq::same<Layout, row_major>;
    tile.x[i] = matrix[contiguous ? outer * stride + inner : inner * stride + outer];
  }
}

template <int M, int N, int K, class T>
__forceinline__ void load_matrix_sync(fragment<accumulator, M, N, K, T> &tile, const T *matrix, unsigned stride,
                                      layout_t layout) {
#pragma unroll
  for (int i = 0; i < 8; i++) tile.x[i] = matrix[__hcq::wmma::offset<M, N>(i, stride, layout)];
}

template <int M, int N, int K, class T>
__forceinline__ void store_matrix_sync(T *matrix, const fragment<accumulator, M, N, K, T> &tile, unsigned stride,
                                       layout_t layout) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; i++) matrix[__hcq::wmma::offset<M, N>(i, stride, layout)] = tile.x[i];
  __syncwarp();
}

// Sums of half are made in float, and rounded once.
template <int M, int N, int K, class T, class C, class D, class LayoutA, class LayoutB>
__forceinline__ void mma_sync(fragment<accumulator, M, N, K, D> &d, const fragment<matrix_a, M, N, K, T, LayoutA> &a,
                              const fragment<matrix_b, M, N, K, T, LayoutB> &b,
                              const fragment<accumulator, M, N, K, C> &c, bool saturating = false) {
  using namespace __hcq::wmma;
  static_assert(__hcq::is_integer<T> == __hcq::same<C, int> && __hcq::is_integer<T> == __hcq::same<D, int>);
  using Sum = decltype(C() + 0);  // int or float
  vector<Sum, 8> before;
#pragma unroll
  for (int i = 0; i < 8; i++) before[i] = c.x[i];
  auto first = multiply(a.x, b.x, before, saturating);
  auto second = M == 16 ? first : multiply(a.x + M / 32 * depth, b.x + N / 32 * depth, before, saturating);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    Sum sum = (M == 32 ? line() : row(i)) < 8 ? first[i] : second[i];
    if constexpr (!__hcq::is_integer<T>) {
      constexpr float most = sizeof(D) == 2 ? 65504 : FLT_MAX;
      if (saturating) sum = isnan(sum) ? 0 : fminf(fmaxf(sum, -most), most);
    }
    d.x[i] = sum;
  }
}

}  // namespace nvcuda::wmma

#pragma clang force_cuda_host_device end
