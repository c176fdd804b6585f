// 64-bit Arm with the dot-product extension. portable.h says what each function does.
#pragma once

#include <arm_neon.h>

#include "formats.h"

namespace baton {
namespace {

constexpr int kWidth = 4;
constexpr int kRegisters = 32;
constexpr int kFloatRows = 6;
constexpr int kTileTokens = 4, kTilePanels = 1;
constexpr size_t kAhead = 768;
constexpr QuadBytes kQuadBytes = QuadBytes::kSigned;

using Floats = float32x4_t;
using Ints = int32x4_t;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// Arm's own maximum and minimum treat NaN and zeros otherwise.
inline Floats larger(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
inline Floats smaller(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
inline bool any_true(Ints mask) { return vmaxvq_u32(vreinterpretq_u32_s32(mask)); }

inline Floats load_halves(const Half* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
inline void store_halves(Half* p, Floats x) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

inline Ints load_bytes(const int8_t* p) {
  int32_t word;
  __builtin_memcpy(&word, p, sizeof word);
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word)))));
}

inline int16x8_t narrow(const Ints* x) { return vcombine_s16(vmovn_s32(x[0]), vmovn_s32(x[1])); }

inline void store_quads(char* p, const Ints* x) {
  for (int i = 0; i < 4; i++) vst1_s8(reinterpret_cast<int8_t*>(p) + 8 * i, vmovn_s16(narrow(x + 2 * i)));
}

inline void store_pairs(char* p, const Ints* x) {
  for (int i = 0; i < 4; i++) {
    const int16x8_t words = narrow(x + 2 * i);
    vst1q_s16(reinterpret_cast<int16_t*>(p) + 8 * i, __builtin_shufflevector(words, words, 0, 2, 1, 3, 4, 6, 5, 7));
  }
}

inline Ints look_up(const uint8_t (&table)[16], Ints indexes) {
  return vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(indexes)));
}

inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return vmlal_s16(vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b)), vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}

inline Ints dot_quads(Ints sum, Ints weights, const int8_t* x) {
  int32_t word;
  __builtin_memcpy(&word, x, sizeof word);
  return vdotq_s32(sum, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(vdupq_n_s32(word)));
}

inline int32_t start_quads(int32_t first_two, int32_t last_two) { return first_two + last_two; }
inline Ints finish_quads(Ints sum) { return sum; }

}  // namespace
}  // namespace baton
