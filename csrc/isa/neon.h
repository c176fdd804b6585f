// 64-bit Arm with the dot-product extension. portable.h says what each function does.
#pragma once

#include <arm_neon.h>

#include "formats.h"

namespace baton {
namespace {

constexpr int kWidth = 4;
constexpr int kFloatRows = 6, kIntegerRows = 4;

using Floats = float32x4_t;
using Ints = int32x4_t;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
inline bool any_true(Ints mask) { return vmaxvq_u32(vreinterpretq_u32_s32(mask)); }

inline Floats load_halves(const Half* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
inline void store_halves(Half* p, Floats x) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

struct Pairs {
  int16x4_t first, second;
};

inline Pairs load_pairs(const int8_t* p) {
  const int16x4_t both = vreinterpret_s16_s8(vld1_s8(p));
  return {vshr_n_s16(vshl_n_s16(both, 8), 8), vshr_n_s16(both, 8)};
}

inline Ints dot_pairs(Ints sum, Pairs weights, const int16_t* x) {
  return vmlal_n_s16(vmlal_n_s16(sum, weights.first, x[0]), weights.second, x[1]);
}

inline Ints dot_quads(Ints sum, Ints weights, const int8_t* x) {
  int32_t word;
  __builtin_memcpy(&word, x, sizeof word);
  return vdotq_s32(sum, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(vdupq_n_s32(word)));
}

inline Ints finish_quads(Ints sum) { return sum; }

}  // namespace
}  // namespace baton
