// The integer products of matmul_integers.h with AMX, which finds the same integers for 16 tokens at a time.
//
// Matrix and vector instructions do not overlap (measured on Emerald Rapids), so they take turns, a slab at a time.
#pragma once

#include "kernels/matmul_integers.h"

namespace baton {
namespace {

constexpr int kMatrixTokens = 16;

using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));

// Each int16's two unsigned bytes times two signed ones, summed.
INLINE Shorts dot_bytes(Shorts a, Shorts b) { return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }

// Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights.
constexpr MatrixShapes shapes_for(int columns) {
  MatrixShapes shapes;
  for (int i = 0; i < 8; i++) {
    shapes.row_bytes[i] = i == 4 || i == 5 ? columns : sizeof(Ints);
    shapes.rows[i] = i < 6 ? kMatrixTokens : columns / 4;
  }
  return shapes;
}

// Asks for lines of both panels' streams a few at a time, from wherever a kernel has a moment.
struct Fetcher {
  const char* at[2];
  size_t step;

  INLINE void operator()() { UNROLLED for (int p = 0; p < 2; p++) __builtin_prefetch(at[p] += step, 0, 2); }
};

// A slab of two panels whose groups each have a float scale.
template <Format kFormat>
class GroupMatrices {
 public:
  static constexpr int kColumns = kGroup, kDecodeFetches = 2 * kSlab, kAddFetches = 6 * kSlab;

  INLINE void decode(const char* data, int count, int panel, Fetcher& fetch) {
    const Slab<kFormat> slab(data);
#pragma GCC unroll 1
    for (int g = 0; g < count; g++) {
      UNROLLED for (int q = 0; q < kGroup / 4; q++) {
        weights_[g][panel][q] = Ints(Bytes(slab.quad(slab.group(g), q, 0)) - uint8_t(offset_of(kFormat)));
        if (q == 0) fetch();
      }
      scales_[g][panel] = slab.scale(slab.group(g), g, 0, 0);
      if constexpr (kMins) mins_[g][panel] = slab.min(slab.group(g), g, 0);
    }
  }

  INLINE void add(const Rounded<false>* x, int tokens, int count, Floats (*sums)[2], Fetcher& fetch) {
    for (int first = 0; first < tokens; first += kMatrixTokens) {
      add_some(x + first, least(kMatrixTokens, tokens - first), count, sums + first, fetch);
    }
  }

 private:
  static constexpr bool kMins = sums_of(kFormat).mins;

  INLINE void add_some(const Rounded<false>* x, int tokens, int count, Floats (*sums)[2], Fetcher& fetch) {
    // A group's sums are stored while the next one's are made.
    UNROLLED for (int g = 0; g <= kSlab; g++) {
      if (g < count) g % 2 ? multiply<1>(x, g) : multiply<0>(x, g);
      if (g > 0 && g <= count) g % 2 ? keep<0>(g - 1) : keep<1>(g - 1);
      if (g < kSlab) fetch(), fetch();
    }
    for (int first = 0; first < tokens; first += 4, x += 4, sums += 4) {
      Floats held[4][2];
      UNROLLED for (int at = 0; at < 8; at++) held[at / 2][at % 2] = sums[at / 2][at % 2];
#pragma GCC unroll 1
      for (int g = 0; g < count; g++) {
        fetch();
        UNROLLED for (int at = 0; at < 8; at++) {
          const int t = at / 2, p = at % 2;
          held[t][p] = multiply_add(to_floats(dots_[g][p][first + t]) * x[t].scales[g], scales_[g][p], held[t][p]);
          if constexpr (kMins) held[t][p] = multiply_add(x[t].sums[g] - Floats{}, mins_[g][p], held[t][p]);
        }
      }
      UNROLLED for (int at = 0; at < 8; at++) sums[at / 2][at % 2] = held[at / 2][at % 2];
    }
  }

  template <int kSide>
  INLINE void multiply(const Rounded<false>* x, int g) const {
    load_matrix<4 + kSide>(x->values[g], sizeof *x);
    load_matrix<6>(weights_[g][0], sizeof(Ints));
    zero_matrix<2 * kSide>();
    dot_matrices<2 * kSide, 4 + kSide, 6, true>();
    load_matrix<7>(weights_[g][1], sizeof(Ints));
    zero_matrix<2 * kSide + 1>();
    dot_matrices<2 * kSide + 1, 4 + kSide, 7, true>();
  }

  template <int kSide>
  INLINE void keep(int g) {
    store_matrix<2 * kSide>(dots_[g][0]);
    store_matrix<2 * kSide + 1>(dots_[g][1]);
  }

  Ints weights_[kSlab][2][kGroup / 4], dots_[kSlab][2][kMatrixTokens];
  Floats scales_[kSlab][2], mins_[kSlab][2];
};

// A slab of two panels of a K-quant. A value times its small scale is split into two bytes, so that a matrix
// register can sum the whole slab: low + 8 * high for scales of six bits, and else the product's own two.
template <Format kFormat>
class SlabMatrices {
 public:
  static constexpr int kFetchEvery = kFormat == Format::kQ4K ? 8 : 4;  // quads
  static constexpr int kColumns = 2 * kGroup, kDecodeFetches = 2 * kSlab * 8 / kFetchEvery,
                       kAddFetches = 8 + kMatrixTokens;

  INLINE void decode(const char* data, int, int panel, Fetcher& fetch) {
    const Slab<kFormat> slab(data);
    header_.take<kMins, 0>(slab, panel);
#pragma GCC unroll 1
    for (int g = 0; g < kSlab; g++) {
      Shorts scales[2], values[kGroup / 4];
      UNROLLED for (int run = 0; run < 2; run++) {
        const Bits small = Bits(slab.small_scale(g, kMins ? 0 : run, 0));
        scales[run] = Shorts((small & 0xffff) | small << 16);
      }
      UNROLLED for (int q = 0; q < kGroup / 4; q++) values[q] = Shorts(slab.quad(slab.group(g), q, 0));
      Ints *low = weights_[panel][0] + g * kGroup / 4, *high = weights_[panel][1] + g * kGroup / 4;
      UNROLLED for (int q = 0; q < kGroup / 4; q++) {
        const Shorts scale = scales[q / 4];
        if constexpr (kMins) {  // no product leaves its byte: 31 * 7
          low[q] = Ints(values[q] * (scale & 7));
          high[q] = Ints(values[q] * (scale >> 3));
        } else {
          const Shorts even = dot_bytes(values[q], scale & 255) - scale * 32;
          const Shorts odd = dot_bytes(values[q], scale << 8) - scale * 32;
          low[q] = Ints((even & 255) | odd << 8);
          high[q] = Ints(even >> 8 | (odd & 0xff00));
        }
        if (q % kFetchEvery == 0) fetch();
      }
    }
  }

  // While some tokens are scaled, the next ones' dot products are made, which hides the matrix unit's latency.
  INLINE void add(const Rounded<false>* x, int tokens, int, Floats (*sums)[2], Fetcher& fetch) {
    const TileHeader header = header_;
    for (int first = 0; first < tokens + kMatrixTokens; first += kMatrixTokens) {
      const bool more = first < tokens;
      if (more) zero_matrix<0>(), zero_matrix<1>(), zero_matrix<2>(), zero_matrix<3>();
      UNROLLED for (int step = 0; step < kSlab / 2; step++) {
        if (more) {
          step % 2 ? multiply<5>(x + first, step) : multiply<4>(x + first, step);
          fetch(), fetch();
        }
        if (first == 0) continue;
#pragma GCC unroll 1
        for (int row = 4 * step; row < 4 * step + 4; row++) {
          const int t = first - kMatrixTokens + row;
          if (t >= tokens) break;
          fetch();
          UNROLLED for (int p = 0; p < 2; p++) {
            const Ints dot = dots_[p][0][row] + dots_[p][1][row] * (kMins ? 8 : 256);
            sums[t][p] = add_slab<kMins, 0>(header, p, x[t], dot, sums[t][p]);
          }
        }
      }
      if (more)
        store_matrix<0>(dots_[0][0]), store_matrix<1>(dots_[0][1]), store_matrix<2>(dots_[1][0]),
            store_matrix<3>(dots_[1][1]);
    }
  }

 private:
  static constexpr bool kMins = sums_of(kFormat).mins;

  template <int kTokens>
  INLINE void multiply(const Rounded<false>* x, int step) const {
    load_matrix<kTokens>(x->values[2 * step], sizeof *x);
    load_matrix<6>(weights_[0][0] + step * kColumns / 4, sizeof(Ints));
    dot_matrices<0, kTokens, 6, false>();
    load_matrix<7>(weights_[0][1] + step * kColumns / 4, sizeof(Ints));
    dot_matrices<1, kTokens, 7, !kMins>();
    load_matrix<6>(weights_[1][0] + step * kColumns / 4, sizeof(Ints));
    dot_matrices<2, kTokens, 6, false>();
    load_matrix<7>(weights_[1][1] + step * kColumns / 4, sizeof(Ints));
    dot_matrices<3, kTokens, 7, !kMins>();
  }

  Ints weights_[2][2][kSlab * kGroup / 4], dots_[2][2][kMatrixTokens];
  TileHeader header_;
};

template <Format kFormat, class Matrices>
void multiply_matrices(const ProductTask& task) {
  static constexpr MatrixShapes kShapes = shapes_for(Matrices::kColumns);
  shape_matrices(kShapes);
  const int slabs = (task.groups + kSlab - 1) / kSlab;
  const size_t fetches = Matrices::kDecodeFetches + Matrices::kAddFetches * task.tokens / kMatrixTokens;
  Matrices matrices;
  Floats sums[kProductTokens][2];
  __builtin_memset(sums, 0, (task.tokens + 3) / 4 * 4 * sizeof *sums);
  for (int first = 0; first < task.groups; first += kSlab) {
    const int count = least(kSlab, task.groups - first);
    const size_t offset = first / kSlab * slab_bytes(kFormat), ahead = offset + slab_bytes(kFormat) + 2 * kAhead;
    Fetcher fetch{{task.weights[0] + ahead, task.weights[1] + ahead},
                  least<size_t>(64, slab_bytes(kFormat) / fetches + 1)};
    for (int p = 0; p < 2; p++) matrices.decode(task.weights[p] + offset, count, p, fetch);
    const auto* x = rounded_slab<false>(task.prepared, first / kSlab, task.first_token);
    for (int t = first / kSlab; t < task.tokens; t += slabs) fetch_output(task, t);
    matrices.add(x, task.tokens, count, sums, fetch);
  }
  for (int t = 0; t < task.tokens; t++) {
    for (int p = 0; p < task.panels; p++) write_out(task, t, p, LANEWISE(sums[t][p]));
  }
}

// False if AVX-512 alone is as fast.
template <Format kFormat>
bool multiply_with_amx(const ProductTask& task) {
  if constexpr (is_float(kFormat) || has_words(kFormat) || kFormat == Format::kQ6KFine) {
    return false;
  } else {
    if (task.tokens <= (layout_of(kFormat).bits == 8 ? 24 : 12)) return false;  // which keeps memory busier
    if constexpr (has_slab_sums(kFormat)) {
      multiply_matrices<kFormat, SlabMatrices<kFormat>>(task);
    } else {
      multiply_matrices<kFormat, GroupMatrices<kFormat>>(task);
    }
    return true;
  }
}

}  // namespace
}  // namespace baton
