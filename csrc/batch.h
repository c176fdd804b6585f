// The tokens of one step, one row each.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "matrix.h"

namespace baton {

// Adds up(down(x)) to a linear layer's outputs from `first_row` on.
struct LowRank {
  int first_row;
  std::shared_ptr<const Matrix> down, up;
};

using Adapter = std::vector<std::vector<LowRank>>;  // by the index of the operation

// Consecutive tokens of one sequence. The last `outputs` of them are wanted.
struct Span {
  std::vector<int32_t> tokens;
  int start = 0;
  std::vector<int32_t> pages;
  int outputs = 0;
  int state = -1;
  int second_text = 0;
  const Adapter* adapter = nullptr;
};

struct Row {
  int token, position;
  const Span* span;
};

// The rows that one span has in a batch.
struct Run {
  const Span* span;
  int first, count;
};

struct Batch {
  std::vector<Row> rows;
  std::vector<Run> runs;  // none is empty
};

}  // namespace baton
