// An adapter's two thin products, without the rounding of shapes that a matmul's tiles need.
// Each output of either is one chain of fused multiply-adds in column order, as in matmul_floats.h.
#pragma once

#include "kernels/lanes.h"

namespace baton {
namespace {

constexpr int kLowRankTokens = 6;

// One panel times `kTokens` rows. `later` is fetched meanwhile, and has as many columns.
template <int kTokens>
INLINE void sum_panel(const float* panel, const float* later, int columns, const float* const* x, Lanes* sums) {
  UNROLLED for (int t = 0; t < kTokens; t++) sums[t] = 0.0f;
#pragma GCC unroll 2
  for (int column = 0; column < columns; column++) {
    __builtin_prefetch(later + column * kLanes);
    const Lanes weights = load(panel + column * kLanes);
    UNROLLED for (int t = 0; t < kTokens; t++) sums[t] = fma(weights, x[t][column], sums[t]);
  }
}

template <int kTokens>
void add_low_rank_rows(const LowRankTask& task, int first) {
  float low[kTokens][kMostRank];
  const float *x[kTokens], *lows[kTokens];
  UNROLLED for (int t = 0; t < kTokens; t++) x[t] = task.x[first + t], lows[t] = low[t];
  Lanes sums[kTokens];
  for (int row = 0; row < task.rank; row += kLanes) {
    const float* panel = task.down + row / kLanes * task.down_stride;
    sum_panel<kTokens>(panel, panel + kAhead / sizeof(float), task.columns, x, sums);
    UNROLLED for (int t = 0; t < kTokens; t++) store(low[t] + row, sums[t]);
  }
  for (int row = 0; row < task.rows; row += kLanes) {
    const float* panel = task.up + row / kLanes * task.up_stride;
    sum_panel<kTokens>(panel, panel + 2 * task.up_stride, task.rank, lows, sums);
    UNROLLED for (int t = 0; t < kTokens; t++) {
      float* out = task.out[first + t] + row;
      store(out, load(out, task.rows - row) + sums[t], task.rows - row);
    }
  }
}

void add_low_rank(const LowRankTask& task) {
  for (int first = 0; first < task.tokens; first += kLowRankTokens) {
    with_count<kLowRankTokens>(least(kLowRankTokens, task.tokens - first),
                               [&](auto n) { add_low_rank_rows<n.value>(task, first); });
  }
}

}  // namespace
}  // namespace baton
