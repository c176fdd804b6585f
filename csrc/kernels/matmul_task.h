// What products with float and with integer weights share.
#pragma once

#include "kernels/lanes.h"

namespace baton {
namespace {

template <Format kFormat>
struct As {
  static constexpr Format value = kFormat;
};

template <class Work>
INLINE void with_format(Format format, Work work) {
  with_count<kFormats>(int(format) + 1, [&](auto n) { work(As<Format(n.value - 1)>{}); });
}

// Where a thread that takes one panel at a time is likely to go after this one.
INLINE const char* panel_after(const ProductTask& task, int panel) {
  return panel + 1 < task.panels ? task.weights[1] : task.weights[0] + panel_bytes(task.format, task.groups);
}

// Each token's outputs are lines of their own, far apart. Unasked for, they took a seventh of AMX's time.
INLINE void fetch_output(const ProductTask& task, int token) {
  UNROLLED for (int p = 0; p < 2; p++) {
    const size_t at = token * task.stride + task.first_rows[p];
    __builtin_prefetch(task.out + at, 0, 2);
    if (task.residual) __builtin_prefetch(task.residual + at, 0, 2);
  }
}

INLINE void write_out(const ProductTask& task, int token, int panel, Lanes result) {
  const int row = task.first_rows[panel], lanes = task.rows - row;
  const size_t at = token * task.stride + row;
  if (task.bias) result = result + load(task.bias + row, lanes);
  if (task.residual) result = result + load(task.residual + at, lanes);
  store(task.out + at, result, lanes);
}

// `sums` is [panels][tokens][16]. A panel that the task lacks is left out.
__attribute__((noinline, unused)) void write_panels(const ProductTask& task, int first_token, int tokens,
                                                    int first_panel, int panels, const float* sums) {
  for (int panel = first_panel; panel < least(first_panel + panels, task.panels); panel++) {
    for (int t = 0; t < tokens; t++, sums += kLanes) write_out(task, first_token + t, panel, load(sums));
  }
}

}  // namespace
}  // namespace baton
