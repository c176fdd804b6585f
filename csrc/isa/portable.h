// The per-instruction-set layer in plain C++. It defines what each of the others must provide.
#pragma once

#include "formats.h"
#include "half.h"

namespace baton {
namespace {

constexpr int kWidth = 4;      // floats in a register
constexpr int kRegisters = 8;  // this and the tile are small, which saves 40% of the time to compile
constexpr int kFloatRows = 2;  // rows of 16 lanes whose float sums fit in the registers together
// An integer product keeps this many tokens by this many panels in the registers.
constexpr int kTileTokens = 1, kTilePanels = 1;
constexpr size_t kAhead = 768;  // how far ahead of itself a stream of weights asks for lines
// The weights that `dot_quads` takes: any byte, or only those whose sums the comment there allows.
constexpr QuadBytes kQuadBytes = QuadBytes::kUnsigned;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

// a * b + c, rounded once.
#ifdef __FP_FAST_FMAF
inline Floats multiply_add(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kWidth; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#else
// A product of floats is exact as a double. The sum is rounded to odd, which a second rounding cannot spoil.
__attribute__((noinline, cold)) inline Floats multiply_add_slowly(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kWidth; i++) {
    const double product = double(a[i]) * b[i], sum = product + c[i], part = sum - product;
    const double lost = (product - (sum - part)) + (c[i] - part);
    uint64_t bits = __builtin_bit_cast(uint64_t, sum);
    if (lost < 0 || lost > 0) bits = (bits - ((lost < 0) != (sum < 0))) | 1;
    c[i] = static_cast<float>(__builtin_bit_cast(double, bits));
  }
  return c;
}

// Rounding twice goes wrong only if the double lies halfway between two floats, or among the subnormal ones.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
  using Doubles = double __attribute__((vector_size(32)));
  const Doubles sum =
      __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles) + __builtin_convertvector(c, Doubles);
  Ints words[2];
  __builtin_memcpy(words, &sum, sizeof words);
  const Ints low = __builtin_shufflevector(words[0], words[1], 0, 2, 4, 6);
  const Ints high = __builtin_shufflevector(words[0], words[1], 1, 3, 5, 7) & 0x7fffffff;
  const Ints doubtful = ((low & 0x1fffffff) == 0x10000000) | ((high > 0) & (high < 0x38100000));
  using Longs = uint64_t __attribute__((vector_size(16)));
  if (Longs(doubtful)[0] | Longs(doubtful)[1]) return multiply_add_slowly(a, b, c);
  return __builtin_convertvector(sum, Floats);
}
#endif

// Both give `b` if either is NaN, or if both are zeros.
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
inline bool any_true(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

inline Floats load_halves(const Half* p) {
  return Floats{half_to_float(p[0]), half_to_float(p[1]), half_to_float(p[2]), half_to_float(p[3])};
}

inline void store_halves(Half* p, Floats x) {
  for (int i = 0; i < kWidth; i++) p[i] = float_to_half(x[i]);
}

inline Ints load_bytes(const int8_t* p) { return Ints{p[0], p[1], p[2], p[3]}; }

// Store a group's 32 integers: as int8 in order, or as int16 with each quad in the order 0, 2, 1, 3.
inline void store_quads(char* p, const Ints* x) {
  for (int i = 0; i < kGroup; i++) p[i] = static_cast<char>(x[i / 4][i % 4]);
}

inline void store_pairs(char* p, const Ints* x) {
  for (int i = 0; i < kGroup / 4; i++) {
    const int16_t quad[] = {int16_t(x[i][0]), int16_t(x[i][2]), int16_t(x[i][1]), int16_t(x[i][3])};
    __builtin_memcpy(p + i * sizeof quad, quad, sizeof quad);
  }
}

// Replaces each byte, which is below 16, by that entry of the table.
inline Ints look_up(const uint8_t (&table)[16], Ints indexes) {
  uint8_t bytes[sizeof indexes];
  __builtin_memcpy(bytes, &indexes, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  __builtin_memcpy(&indexes, bytes, sizeof bytes);
  return indexes;
}

// sum + a . b, in each lane, whose two halves are int16.
inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  const auto low = [](Ints x) { return ((x & 0xffff) ^ 0x8000) - 0x8000; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
}

// sum + weights . x[0..4), in each lane, whose four bytes are weights.
//
// The sum may be in any form: `start_quads` makes one, and `finish_quads` makes it an int32. With
// QuadBytes::kSmall, weights are below 128, and the final sums over x[0..2) and over x[2..4) each fit 16 bits.
inline Ints dot_quads(Ints sum, Ints weights, const int8_t* x) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  for (int i = 0; i < 2; i++) {
    const uint32_t two = uint16_t(x[i]) | uint32_t(uint16_t(x[i + 2])) << 16;
    const Words products = Words(Shorts(weights >> 8 * i & 0x00ff00ff) * Shorts(two + Words{}));
    sum += (Ints(products << 16) >> 16) + (Ints(products) >> 16);
  }
  return sum;
}

inline int32_t start_quads(int32_t first_two, int32_t last_two) { return first_two + last_two; }
inline Ints finish_quads(Ints sum) { return sum; }

}  // namespace
}  // namespace baton
