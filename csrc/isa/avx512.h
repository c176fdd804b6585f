// AVX-512 with VNNI. portable.h says what each function does.
#pragma once

#ifdef BATON_EMULATE  // for tests on processors without it
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#else
#include <immintrin.h>
#endif

#include "formats.h"

namespace baton {
namespace {

constexpr int kWidth = 16;
constexpr int kFloatRows = 12, kIntegerRows = 12;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Pairs = __m512i;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline bool any_true(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

inline Floats load_halves(const Half* p) {
#ifdef BATON_EMULATE  // SIMDe 0.7 lacks the wide conversion
  const auto half = [p](int i) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p + i)); };
  return __builtin_shufflevector(half(0), half(1), 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
#else
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p));
#endif
}

inline void store_halves(Half* p, Floats x) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7), 0));
  _mm_storeu_si128((__m128i*)p + 1, _mm256_cvtps_ph(__builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15), 0));
}

inline __m512i repeat_four_bytes(const void* p) {
  int32_t word;
  __builtin_memcpy(&word, p, sizeof word);
  return _mm512_set1_epi32(word);
}

inline Pairs load_pairs(const int8_t* p) { return _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)p)); }

inline Ints dot_pairs(Ints sum, Pairs weights, const int16_t* x) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), weights, repeat_four_bytes(x)));
}

inline Ints dot_quads(Ints sum, Ints weights, const int8_t* x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), repeat_four_bytes(x)));
}

inline Ints finish_quads(Ints sum) { return sum; }

}  // namespace
}  // namespace baton
