// Products with float weights: each output is one chain of fused multiply-adds, in column order.
#pragma once

#include "kernels/matmul_task.h"

namespace baton {
namespace {

template <Format kFormat>
INLINE Lanes float_column(const char* group, int column) {
  if constexpr (kFormat == Format::kFloat32) return load(reinterpret_cast<const float*>(group) + column * kLanes);
  if constexpr (kFormat == Format::kFloat16) return load(reinterpret_cast<const Half*>(group) + column * kLanes);
  const char* pair = group + column / 2 * kLanes * 4;
  return LANEWISE(
      Floats(column % 2 ? read<Ints>(pair + i * sizeof(Ints)) & -65536 : read<Ints>(pair + i * sizeof(Ints)) << 16));
}

// Sums `kRows` tokens over `kPanels` panels side by side. A lone pass asks for the lines just ahead of itself,
// and several passes share the fetching of the next panel.
template <Format kFormat, int kRows, int kPanels>
__attribute__((noinline)) void sum_floats(const ProductTask& task, int panel, int first, int pass, int passes) {
  constexpr size_t kFourColumns = value_bytes(kFormat) / kGroup * 4;
  const size_t stride = prepared_bytes(kFormat, task.groups), step = (64 + passes - 1) / passes;
  const char* x = task.prepared.data + (task.first_token + first) * stride;
  const char* at[] = {task.weights[panel], task.weights[1]};
  const size_t bytes = panel_bytes(kFormat, task.groups), share = pass * bytes / passes;
  const char* later[] = {
      passes == 1 ? at[0] + kAhead : (kPanels == 1 ? panel_after(task, panel) : at[0] + bytes) + share,
      at[1] + (passes == 1 ? kAhead : bytes + share)};
  for (int r = 0; passes > 1 && panel == 0 && r < kRows; r++) fetch_output(task, first + r);
  Lanes sums[kRows][kPanels];
  UNROLLED for (int i = 0; i < kRows * kPanels; i++) sums[i / kPanels][i % kPanels] = 0.0f;
#pragma GCC unroll 1
  for (const char* end = x + task.groups * kGroup * sizeof(float); x < end; x += 4 * sizeof(float)) {
    UNROLLED for (int column = 0; column < 4; column++) {
      Lanes weights[kPanels];
      const auto add = [&](int r, int p) __attribute__((always_inline)) {
        sums[r][p] = fma(weights[p], reinterpret_cast<const float*>(x + r * stride)[column], sums[r][p]);
      };
      UNROLLED for (int p = 0; p < kPanels; p++) {
        if (column * kFourColumns / 4 % 64 == 0) {
          __builtin_prefetch(later[p]);
          later[p] += step;
        }
        asm("" : "+r"(at[p]));  // reload a bfloat16 pair rather than hold it: all registers are taken
        weights[p] = float_column<kFormat>(at[p], column);
        UNROLLED for (int r = 0; kParts > 1 && r < kRows; r++) add(r, p);
      }
      // With a panel in one register, both are held, and each activation is loaded once.
      UNROLLED for (int i = 0; kParts == 1 && i < kRows * kPanels; i++) add(i / kPanels, i % kPanels);
    }
    UNROLLED for (int p = 0; p < kPanels; p++) at[p] += kFourColumns;
  }
  float results[kPanels * kRows * kLanes];
  UNROLLED for (int i = 0; i < kRows * kPanels; i++) store(results + i * kLanes, sums[i % kRows][i / kRows]);
  write_panels(task, first, kRows, panel, kPanels, results);
}

template <Format kFormat>
void multiply_floats(const ProductTask& task) {
  if (task.tokens <= kFloatRows / 2) {
    return with_count<kFloatRows / 2>(task.tokens, [&](auto n) { sum_floats<kFormat, n.value, 2>(task, 0, 0, 0, 1); });
  }
  const int passes = (task.tokens + kFloatRows - 1) / kFloatRows;
  constexpr int kPanels = kParts == 1 ? 2 : 1;
  for (int panel = 0; panel < task.panels; panel += kPanels) {
    for (int pass = 0, first = 0; pass < passes; pass++) {
      const int rows = (task.tokens - first) / (passes - pass);
      with_count<kFloatRows>(rows, [&](auto n) {
        // Passes are nearly equal, so none is shorter than this.
        if constexpr (2 * n.value >= kFloatRows)
          sum_floats<kFormat, n.value, kPanels>(task, panel, first, pass, passes);
      });
      first += rows;
    }
  }
}

template <Format kFormat>
void expand_floats(const char* panel, int groups, int lane, float* out) {
  for (int column = 0; column < groups * kGroup; column++) {
    out[column] = float_column<kFormat>(panel, column).part[lane / kWidth][lane % kWidth];
  }
}

}  // namespace
}  // namespace baton
