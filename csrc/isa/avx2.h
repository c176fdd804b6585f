// AVX2 with FMA and F16C. portable.h says what each function does.
#pragma once

#include <immintrin.h>

#include "formats.h"

namespace baton {
namespace {

constexpr int kWidth = 8;
constexpr int kFloatRows = 6, kIntegerRows = 4;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Pairs = __m256i;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline bool any_true(Ints mask) { return _mm256_movemask_ps(Floats(mask)); }

inline Floats load_halves(const Half* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }
inline void store_halves(Half* p, Floats x) { _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, 0)); }

inline __m256i repeat_four_bytes(const void* p) {
  int32_t word;
  __builtin_memcpy(&word, p, sizeof word);
  return _mm256_set1_epi32(word);
}

// Without this barrier GCC turns a chain of integer additions into a tree, and spills.
inline Ints in_order(Ints sum) {
  asm("" : "+x"(sum));
  return sum;
}

inline Pairs load_pairs(const int8_t* p) { return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p)); }

inline Ints dot_pairs(Ints sum, Pairs weights, const int16_t* x) {
  return in_order(sum + Ints(_mm256_madd_epi16(weights, repeat_four_bytes(x))));
}

// The sums stay in 16 bits: 16 products of at most 15 * 127.
inline Ints dot_quads(Ints sum, Ints weights, const int8_t* x) {
  return in_order(Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(weights), repeat_four_bytes(x)))));
}

inline Ints finish_quads(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

}  // namespace
}  // namespace baton
