// Chooses scales and zero points for one group of 16 rows, one row a lane.
#pragma once

#include "kernels/lanes.h"

namespace baton {
namespace {

using Columns = const float (*)[kLanes];

// weight = scale * value + base
struct Grid {
  Lanes scale, base;
};

INLINE Lanes inverse_or_zero(Lanes x) { return if_less(1e-30f, abs(x), 1.0f / x, 0.0f); }

// Rounds the weights to `grid`, then moves the grid to fit those values by least squares.
// Returns the squared error, less a constant of the group.
INLINE Lanes refit(Columns weights, Lanes mean, Grid& grid) {
  const Lanes inverse = inverse_or_zero(grid.scale), offset = 0.0f - grid.base * inverse;
  Lanes sum = 0.0f, squares = 0.0f, products = 0.0f;
  for (int column = 0; column < kGroup; column++) {
    const Lanes weight = load(weights[column]), value = nearest(clamp(fma(weight, inverse, offset), 0, 15));
    sum = sum + value;
    squares = fma(value, value, squares);
    products = fma(value, weight, products);
  }
  const Lanes variance = squares - sum * sum * (1.0f / kGroup), covariance = products - sum * mean;
  grid.scale = if_less(0.0f, variance, covariance / variance, grid.scale);
  grid.base = mean - grid.scale * sum * (1.0f / kGroup);
  return if_less(0.0f, variance, 0.0f - covariance * grid.scale, 0.0f);
}

// Tries grids that clip or overshoot each end of the range by a fraction of a step.
Grid search_int4(Columns weights) {
  Lanes low = 0.0f, high = 0.0f, sum = 0.0f;  // the range holds 0, which keeps the zero point small
  for (int column = 0; column < kGroup; column++) {
    low = min(low, load(weights[column]));
    high = max(high, load(weights[column]));
    sum = sum + load(weights[column]);
  }
  const Lanes step = (high - low) * (1.0f / 15), mean = sum * (1.0f / kGroup);
  Grid best{step, low};
  Lanes best_error = kInfinity;
  constexpr float kInsets[] = {-0.25f, 0.0f, 0.25f, 0.5f, 0.75f};
  for (float below : kInsets) {
    for (float above : kInsets) {
      Grid grid{step * (1 - (below + above) / 15), fma(step, below, low)};
      const Lanes error = refit(weights, mean, grid);
      best = {if_less(error, best_error, grid.scale, best.scale), if_less(error, best_error, grid.base, best.base)};
      best_error = min(error, best_error);
    }
  }
  refit(weights, mean, best);
  return best;
}

void quantize(int bits, Columns weights, QuantizedGroup& out) {
  if (bits == 4) {
    const Grid grid = search_int4(weights);
    store(out.scales, grid.scale);
    store(out.zeros, clamp(0.0f - grid.base * inverse_or_zero(load(out.scales)), -60000, 60000));
  } else {
    Lanes peak = 0.0f;
    for (int column = 0; column < kGroup; column++) peak = max(peak, abs(load(weights[column])));
    store(out.scales, peak * (1.0f / 127));
    store(out.zeros, 128.0f);
  }
  const Lanes inverse = inverse_or_zero(load(out.scales)), zero = load(out.zeros);
  for (int column = 0; column < kGroup; column++) {
    store_nearest(out.values[column], clamp(fma(load(weights[column]), inverse, zero), 0, (1 << bits) - 1));
  }
}

}  // namespace
}  // namespace baton
