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

template <Format kFormat, int kRows>
INLINE void add_float_group(const char* group, const char* x, size_t stride, Lanes (&sums)[kRows]) {
#pragma GCC unroll 1
  for (int first = 0; first < kGroup; first += 4) {
    UNROLLED for (int column = 0; column < 4; column++) {
      asm("" : "+r"(group));  // reload a bfloat16 pair rather than hold it: all registers are taken
      const Lanes weights = float_column<kFormat>(group, column);
      UNROLLED for (int r = 0; r < kRows; r++) {
        sums[r] = fma(weights, reinterpret_cast<const float*>(x + r * stride)[column], sums[r]);
      }
    }
    group += value_bytes(kFormat) / kGroup * 4;
    x += 4 * sizeof(float);
  }
}

// Adds `count` groups. With each it asks for `share` bytes that lie `ahead`, so that memory and arithmetic overlap.
template <Format kFormat, int kRows>
__attribute__((noinline)) void add_float_groups(const char* group, int count, const char* x, size_t stride,
                                                size_t ahead, size_t share, Lanes* totals) {
  Lanes sums[kRows];
  UNROLLED for (int r = 0; r < kRows; r++) sums[r] = LANEWISE(totals[r].part[i]);
  for (int g = 0; g < count; g++, group += group_bytes(kFormat), x += kGroup * sizeof(float)) {
    for (size_t line = 0; line < share; line += 64) __builtin_prefetch(group + ahead + line);
    add_float_group<kFormat>(group, x, stride, sums);
  }
  UNROLLED for (int r = 0; r < kRows; r++) EACH_PART totals[r].part[i] = sums[r].part[i];
}

template <Format kFormat>
void multiply_floats(const ProductTask& task) {
  const size_t stride = prepared_bytes(kFormat, task.groups), panel_size = panel_bytes(kFormat, task.groups);
  const char* x = task.prepared.data + task.first_token * stride;
  const int panels = (task.rows + kLanes - 1) / kLanes, passes = (task.tokens + kFloatRows - 1) / kFloatRows;
  Lanes sums[2][kProductTokens];
  for (int t = 0; t < task.tokens; t++) sums[0][t] = sums[1][t] = 0.0f;
  if (passes == 1) {
    with_count<kFloatRows>(task.tokens, [&](auto n) {
      for (size_t offset = 0; offset < panel_size; offset += group_bytes(kFormat), x += kGroup * sizeof(float)) {
        for (int panel = 0; panel < panels; panel++) {
          const char* data = task.panels + panel * panel_size;
          prefetch_ahead<group_bytes(kFormat)>(data, panel_size, offset);
          add_float_groups<kFormat, n.value>(data + offset, 1, x, stride, 0, 0, sums[panel]);
        }
      }
    });
  } else {
    const size_t share =
        (group_bytes(kFormat) + passes - 1) / passes;  // the passes share the fetching of the next panel
    for (int panel = 0; panel < panels; panel++) {
      for (int pass = 0, first = 0; pass < passes; pass++) {
        const int rows = (task.tokens - first) / (passes - pass);
        with_count<kFloatRows>(rows, [&](auto n) {
          add_float_groups<kFormat, n.value>(task.panels + panel * panel_size, task.groups, x + first * stride, stride,
                                             panel_size + pass * share, share, sums[panel] + first);
        });
        first += rows;
      }
    }
  }
  for (int t = 0; t < task.tokens; t++) {
    for (int panel = 0; panel < panels; panel++) write_out(task, t, panel, sums[panel][t]);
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
