// The per-instruction-set layer in plain C++. It defines what each of the others must provide.
#pragma once

#include "formats.h"
#include "half.h"

namespace baton {
namespace {

constexpr int kWidth = 4;  // floats in a register
// Rows of 16 lanes whose sums fit in the registers together.
constexpr int kFloatRows = 2, kIntegerRows = 2;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
inline bool any_true(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

inline Floats load_halves(const Half* p) {
  return Floats{half_to_float(p[0]), half_to_float(p[1]), half_to_float(p[2]), half_to_float(p[3])};
}

inline void store_halves(Half* p, Floats x) {
  for (int i = 0; i < kWidth; i++) p[i] = float_to_half(x[i]);
}

// Two int8 weights a lane, ready for `dot_pairs`.
struct Pairs {
  Ints first, second;
};

inline Pairs load_pairs(const int8_t* p) { return {Ints{p[0], p[2], p[4], p[6]}, Ints{p[1], p[3], p[5], p[7]}}; }

// sum + weights . x[0..2), in each lane.
inline Ints dot_pairs(Ints sum, Pairs weights, const int16_t* x) {
  return sum + weights.first * x[0] + weights.second * x[1];
}

// sum + weights . x[0..4), in each lane, whose four bytes are weights from 0 to 15. The sum may be
// in any form that holds eight such calls; `finish_quads` makes it an int32.
inline Ints dot_quads(Ints sum, Ints weights, const int8_t* x) {
  for (int i = 0; i < 4; i++) sum += (weights >> 8 * i & 15) * x[i];
  return sum;
}

inline Ints finish_quads(Ints sum) { return sum; }

}  // namespace
}  // namespace baton
