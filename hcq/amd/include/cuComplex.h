// CUDA's complex numbers, which are pairs of floats or doubles.
#pragma once

typedef float2 cuFloatComplex, cuComplex;
typedef double2 cuDoubleComplex;

#pragma clang force_cuda_host_device begin

#define HCQ_COMPLEX(C, T, suffix)                                                                     \
  inline C make_##C(T real, T imaginary) { return {real, imaginary}; }                                \
  inline T cuCreal##suffix(C a) { return a.x; }                                                       \
  inline T cuCimag##suffix(C a) { return a.y; }                                                       \
  inline T cuCabs##suffix(C a) { return hypot(a.x, a.y); }                                            \
  inline C cuConj##suffix(C a) { return {a.x, -a.y}; }                                                \
  inline C cuCadd##suffix(C a, C b) { return {a.x + b.x, a.y + b.y}; }                                \
  inline C cuCsub##suffix(C a, C b) { return {a.x - b.x, a.y - b.y}; }                                \
  inline C cuCmul##suffix(C a, C b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }        \
  inline C cuCfma##suffix(C a, C b, C c) { return cuCadd##suffix(cuCmul##suffix(a, b), c); }          \
  inline C cuCdiv##suffix(C a, C b) {                                                                 \
    T scale = fabs(b.x) + fabs(b.y); /* keeps the squares in range */                                 \
    C unit = {b.x / scale, -b.y / scale}, product = cuCmul##suffix({a.x / scale, a.y / scale}, unit); \
    T norm = unit.x * unit.x + unit.y * unit.y;                                                       \
    return {product.x / norm, product.y / norm};                                                      \
  }
HCQ_COMPLEX(cuFloatComplex, float, f)
HCQ_COMPLEX(cuDoubleComplex, double, )
#undef HCQ_COMPLEX

inline cuComplex make_cuComplex(float real, float imaginary) { return {real, imaginary}; }
inline cuDoubleComplex cuComplexFloatToDouble(cuFloatComplex a) { return {a.x, a.y}; }
inline cuFloatComplex cuComplexDoubleToFloat(cuDoubleComplex a) { return {float(a.x), float(a.y)}; }

#pragma clang force_cuda_host_device end
