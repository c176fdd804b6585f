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
constexpr int kRegisters = 32;
constexpr int kFloatRows = 12;
constexpr int kTileTokens = 6, kTilePanels = 2;  // twelve chains cover two dot products a cycle, of five cycles each
constexpr size_t kAhead = 2048;
constexpr QuadBytes kQuadBytes = QuadBytes::kUnsigned;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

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

inline Ints load_bytes(const int8_t* p) {
#ifdef BATON_EMULATE  // as above
  Ints out;
  for (int i = 0; i < kWidth; i++) out[i] = p[i];
  return out;
#else
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)));
#endif
}

inline void store_quads(char* p, const Ints* x) {
  for (int i = 0; i < 2; i++) _mm_storeu_si128((__m128i*)p + i, _mm512_cvtsepi32_epi8(__m512i(x[i])));
}

inline void store_pairs(char* p, const Ints* x) {
  for (int i = 0; i < 2; i++) {
    const __m256i words = _mm512_cvtsepi32_epi16(__m512i(x[i]));
    _mm256_storeu_si256((__m256i*)p + i, _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(words, 0xd8), 0xd8));
  }
}

inline Ints look_up(const uint8_t (&table)[16], Ints indexes) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)), __m512i(indexes)));
}

inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

inline Ints dot_quads(Ints sum, Ints weights, const int8_t* x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), repeat_four_bytes(x)));
}

inline int32_t start_quads(int32_t first_two, int32_t last_two) { return first_two + last_two; }
inline Ints finish_quads(Ints sum) { return sum; }

}  // namespace
}  // namespace baton
