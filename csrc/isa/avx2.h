// AVX2 with FMA and F16C. portable.h says what each function does.
#pragma once

#include <immintrin.h>

#include "formats.h"

namespace baton {
namespace {

constexpr int kWidth = 8;
constexpr int kRegisters = 16;
constexpr int kFloatRows = 6;
constexpr int kTileTokens = 6, kTilePanels = 1;
constexpr size_t kAhead = 768;  // Zen 2 loses a fifth at twice this
constexpr QuadBytes kQuadBytes = QuadBytes::kSmall;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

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

inline Ints load_bytes(const int8_t* p) { return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p))); }

inline __m256i narrow(const Ints* x) { return _mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])); }

inline void store_quads(char* p, const Ints* x) {
  const __m256i bytes = _mm256_packs_epi16(narrow(x), narrow(x + 2));
  _mm256_storeu_si256((__m256i*)p, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

inline void store_pairs(char* p, const Ints* x) {
  for (int i = 0; i < 2; i++) {
    const __m256i words = _mm256_permute4x64_epi64(narrow(x + 2 * i), 0xd8);
    _mm256_storeu_si256((__m256i*)p + i, _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(words, 0xd8), 0xd8));
  }
}

inline Ints look_up(const uint8_t (&table)[16], Ints indexes) {
  return Ints(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)), __m256i(indexes)));
}

inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return in_order(sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))));
}

// A lane keeps two sums of 16 bits, which may wrap on the way.
inline Ints dot_quads(Ints sum, Ints weights, const int8_t* x) {
  return in_order(Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(weights), repeat_four_bytes(x)))));
}

inline int32_t start_quads(int32_t first_two, int32_t last_two) {
  return uint16_t(first_two) | uint32_t(last_two) << 16;
}
inline Ints finish_quads(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

}  // namespace
}  // namespace baton
