// What products with float and with integer weights share.
#pragma once

#include "kernels/lanes.h"

namespace baton {
namespace {

// With few tokens, a task's two panels are read side by side, a group from each in turn. A core that follows two
// streams reads memory faster than one that follows one: by 10% on Zen 3, and by 25% on Zen 2, where asking
// for lines further ahead than this also loses.
constexpr size_t kAhead = 768;

// Asks for the `kBytes` that lie ahead of `offset` in a panel, or past its end, in the next task's panel.
template <size_t kBytes>
INLINE void prefetch_ahead(const char* panel, size_t panel_size, size_t offset) {
  const char* at = panel + offset + kAhead + (offset + kAhead < panel_size ? 0 : panel_size);
  UNROLLED for (size_t line = 0; line < kBytes; line += 64) __builtin_prefetch(at + line);
}

INLINE void write_out(const ProductTask& task, int token, int panel, Lanes result) {
  const int row = panel * kLanes, lanes = task.rows - row;
  const size_t at = token * task.stride + row;
  if (task.bias) result = result + load(task.bias + row, lanes);
  if (task.residual) result = result + load(task.residual + at, lanes);
  store(task.out + at, result, lanes);
}

}  // namespace
}  // namespace baton
