// float16 and bfloat16 conversions in plain C++.
#pragma once

#include <cstdint>

namespace baton {

static inline float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
static inline uint32_t to_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

static inline float bfloat_to_float(uint16_t bits) { return from_bits(uint32_t{bits} << 16); }

static inline float half_to_float(uint16_t bits) {
  const uint32_t rest = bits & 0x7fffu;
  const float magnitude = rest >= 0x7c00u  ? from_bits(0x7f800000u | rest << 13)
                          : rest < 0x0400u ? static_cast<float>(rest) * 0x1p-24f
                                           : from_bits((rest << 13) + (112u << 23));
  return bits & 0x8000u ? -magnitude : magnitude;
}

// Rounds to nearest, ties to even.
static inline uint16_t float_to_half(float value) {
  const uint32_t sign = to_bits(value) >> 16 & 0x8000u, rest = to_bits(value) & 0x7fffffffu;
  if (rest > 0x7f800000u) return sign | 0x7e00u;
  if (rest >= to_bits(65520.0f)) return sign | 0x7c00u;
  // One step of a float near 0.5 is 2^-24, the step of a subnormal half.
  if (rest < to_bits(0x1p-14f)) return sign | (to_bits(from_bits(rest) + 0.5f) - to_bits(0.5f));
  return sign | (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1)) >> 13;
}

}  // namespace baton
