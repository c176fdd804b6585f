// AVX-512 with Intel's eight matrix registers, each of up to 16 rows of 64 bytes.
#pragma once

#include "isa/avx512.h"

namespace baton {
namespace {

// As the processor reads it.
struct alignas(64) MatrixShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

#ifdef BATON_EMULATE
thread_local MatrixShapes shapes;
thread_local uint8_t matrices[8][16][64];

inline void shape_matrices(const MatrixShapes& wanted) { shapes = wanted; }

template <int kTo>
inline void zero_matrix() {
  __builtin_memset(matrices[kTo], 0, sizeof *matrices);
}

template <int kTo>
inline void load_matrix(const void* p, size_t stride) {
  for (int row = 0; row < shapes.rows[kTo]; row++) {
    __builtin_memcpy(matrices[kTo][row], static_cast<const char*>(p) + row * stride, shapes.row_bytes[kTo]);
  }
}

template <int kFrom>
inline void store_matrix(void* p) {
  __builtin_memcpy(p, matrices[kFrom], sizeof *matrices);
}

template <int kSums, int kTokens, int kWeights, bool kSigned>
inline void dot_matrices() {
  int32_t sums[16][16];
  store_matrix<kSums>(sums);
  for (int at = 0; at < 256; at++) {
    for (int column = 0; column < shapes.row_bytes[kTokens]; column++) {
      const uint8_t weight = matrices[kWeights][column / 4][at % 16 * 4 + column % 4];
      sums[at / 16][at % 16] += int8_t(matrices[kTokens][at / 16][column]) * (kSigned ? int8_t(weight) : weight);
    }
  }
  load_matrix<kSums>(sums, 64);
}
#else
// These are assembly because GCC 12's intrinsics do not say that they touch memory.

// Asking is cheaper than setting, and another library on this thread may have set its own.
inline void shape_matrices(const MatrixShapes& wanted) {
  MatrixShapes now;
  asm volatile("sttilecfg %0" : "=m"(now));
  if (_mm512_cmpneq_epi32_mask(_mm512_load_si512(&now), _mm512_load_si512(&wanted))) {
    asm volatile("ldtilecfg %0" : : "m"(wanted));
  }
}

template <int kTo>
inline void zero_matrix() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTo));
}

template <int kTo>
inline void load_matrix(const void* p, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(p), "r"(stride), "i"(kTo) : "memory");
}

template <int kFrom>
inline void store_matrix(void* p) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(p), "r"(size_t{64}), "i"(kFrom) : "memory");
}

// sums[token][lane] += tokens[token] . weights[quad][lane], exactly. Tokens are signed bytes.
template <int kSums, int kTokens, int kWeights, bool kSigned>
inline void dot_matrices() {
  if constexpr (kSigned) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kTokens), "i"(kWeights));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kTokens), "i"(kWeights));
  }
}
#endif

}  // namespace
}  // namespace baton
