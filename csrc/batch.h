// The tokens of one step, one row each.
#pragma once

#include <cstdint>
#include <vector>

namespace baton {

// Consecutive tokens of one sequence. The last `outputs` of them need logits.
struct Span {
  std::vector<int32_t> tokens;
  int start;
  std::vector<int32_t> pages;
  int outputs;
};

struct Row {
  int token, position, slot;
};

struct Batch {
  const std::vector<Span>& spans;
  std::vector<Row> rows;
  std::vector<int> outputs;  // indexes into `rows`
};

}  // namespace baton
