// CUDA's integer intrinsics on the two halves or the four bytes of a word.
#pragma once

namespace __hcq {

// Applies `function` to each pair of parts, and packs the results, or else adds them up.
template <class Part, bool Sum = false, class Function> unsigned each_part(unsigned a, unsigned b, Function function) {
  constexpr unsigned bits = 8 * sizeof(Part);
  unsigned result = 0;
  for (unsigned shift = 0; shift < 32; shift += bits) {
    unsigned part = function(int(Part(a >> shift)), int(Part(b >> shift)));
    result += Sum ? part : part % (1u << bits) << shift;
  }
  return result;
}

template <class Part> int clamp_to(int x) {
  constexpr int count = 1 << 8 * sizeof(Part), least = Part(-1) < 0 ? -count / 2 : 0;
  return min(max(x, least), least + count - 1);
}

// Halves round away from zero.
inline int average(int a, int b) { return (a + b + (a + b >= 0)) >> 1; }

}  // namespace __hcq

// Templates, so that only those in use cost compile time.
#define HCQ_PARTS(name, Type, sum, result)                                         \
  template <class Part = Type> unsigned __v##name(unsigned x, unsigned y = 0) {    \
    return __hcq::each_part<Part, sum>(x, y, [](int a, int b) { return result; }); \
  }
#define HCQ_SIGNED(name, result) HCQ_PARTS(name##2, int16_t, false, result) HCQ_PARTS(name##4, int8_t, false, result)
#define HCQ_UNSIGNED(name, result) \
  HCQ_PARTS(name##2, uint16_t, false, result) HCQ_PARTS(name##4, uint8_t, false, result)
#define HCQ_BOTH(name, result) HCQ_SIGNED(name##s, result) HCQ_UNSIGNED(name##u, result)
#define HCQ_ORDER(name, op) HCQ_BOTH(cmp##name, -(a op b)) HCQ_BOTH(set##name, a op b)

HCQ_SIGNED(add, a + b) HCQ_SIGNED(addss, __hcq::clamp_to<Part>(a + b)) HCQ_UNSIGNED(addus, __hcq::clamp_to<Part>(a + b))
HCQ_SIGNED(sub, a - b) HCQ_SIGNED(subss, __hcq::clamp_to<Part>(a - b)) HCQ_UNSIGNED(subus, __hcq::clamp_to<Part>(a - b))
HCQ_SIGNED(abs, abs(a)) HCQ_SIGNED(absss, __hcq::clamp_to<Part>(abs(a)))
HCQ_SIGNED(neg, -a) HCQ_SIGNED(negss, __hcq::clamp_to<Part>(-a))
HCQ_BOTH(min, min(a, b)) HCQ_BOTH(max, max(a, b)) HCQ_BOTH(absdiff, abs(a - b))
HCQ_BOTH(avg, __hcq::average(a, b)) HCQ_UNSIGNED(haddu, (a + b) / 2)
HCQ_SIGNED(cmpeq, -(a == b)) HCQ_SIGNED(cmpne, -(a != b)) HCQ_SIGNED(seteq, a == b) HCQ_SIGNED(setne, a != b)
HCQ_ORDER(lt, <) HCQ_ORDER(le, <=) HCQ_ORDER(gt, >) HCQ_ORDER(ge, >=)
HCQ_PARTS(sads2, int16_t, true, abs(a - b)) HCQ_PARTS(sadu2, uint16_t, true, abs(a - b))
HCQ_PARTS(sads4, int8_t, true, abs(a - b)) HCQ_PARTS(sadu4, uint8_t, true, abs(a - b))
#undef HCQ_ORDER
#undef HCQ_BOTH
#undef HCQ_UNSIGNED
#undef HCQ_SIGNED
#undef HCQ_PARTS

inline int __dp2a_lo(int a, int b, int sum) {
  return unsigned(sum) + short(a) * int8_t(b) + (a >> 16) * int8_t(b >> 8);
}
inline unsigned __dp2a_lo(unsigned a, unsigned b, unsigned sum) {
  return sum + (a & 0xffff) * (b & 0xff) + (a >> 16) * (b >> 8 & 0xff);
}
inline int __dp2a_hi(int a, int b, int sum) { return __dp2a_lo(a, b >> 16, sum); }
inline unsigned __dp2a_hi(unsigned a, unsigned b, unsigned sum) { return __dp2a_lo(a, b >> 16, sum); }

// The instructions for dynamic programming, on whole words.
#define HCQ_EXTREME(pick)                                                                               \
  inline int __vi##pick##3_s32(int a, int b, int c) { return pick(pick(a, b), c); }                     \
  inline unsigned __vi##pick##3_u32(unsigned a, unsigned b, unsigned c) { return pick(pick(a, b), c); } \
  inline int __viadd##pick##_s32(int a, int b, int c) { return pick(int(unsigned(a) + b), c); }         \
  inline unsigned __viadd##pick##_u32(unsigned a, unsigned b, unsigned c) { return pick(a + b, c); }    \
  inline int __vi##pick##_s32_relu(int a, int b) { return max(pick(a, b), 0); }                         \
  inline int __vi##pick##3_s32_relu(int a, int b, int c) { return max(__vi##pick##3_s32(a, b, c), 0); } \
  inline int __viadd##pick##_s32_relu(int a, int b, int c) { return max(__viadd##pick##_s32(a, b, c), 0); }
HCQ_EXTREME(min)
HCQ_EXTREME(max)
#undef HCQ_EXTREME
