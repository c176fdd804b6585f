#include "matrix.h"

#include <algorithm>

#include "memory.h"

namespace baton {
namespace {

// Tokens whose prepared rows stay in a core's second-level cache while every panel passes over them.
int block_tokens(size_t row_bytes, int tokens) {
  const int fitting = std::max<int>(24, (192 << 10) / row_bytes), blocks = (tokens + fitting - 1) / fitting;
  return ((tokens + blocks - 1) / blocks + 11) / 12 * 12;  // 12 divides by every kernel's rows
}

void prepare(const MatrixKernels& kernels, const Panels& part, const float* x, char* prepared) {
  const int width = part.groups * kGroup;
  if (part.order.empty() && part.columns == width) return kernels.prepare(part.format, x, part.groups, prepared);
  thread_local Scratch<float> scratch;
  float* arranged = scratch.reserve(width);
  for (int at = 0; at < width; at++) {
    const int column = part.order.empty() ? at : part.order[at];
    arranged[at] = column >= 0 && column < part.columns ? x[column] : 0;
  }
  kernels.prepare(part.format, arranged, part.groups, prepared);
}

}  // namespace

Matrix::Matrix(std::vector<Panels> parts, std::vector<float> bias) : parts_(std::move(parts)), bias_(std::move(bias)) {
  require(!parts_.empty(), "a matrix needs at least one part");
  for (const Panels& part : parts_) {
    require(part.columns == columns(), "a matrix's parts must have equally many columns");
    rows_ += part.rows;
  }
  require(bias_.empty() || bias_.size() == size_t(rows_), "a bias must have one value a row");
}

size_t Matrix::bytes() const {
  size_t total = 0;
  for (const Panels& part : parts_) total += size_t(part.count()) * part.groups * group_bytes(part.format);
  return total;
}

void Matrix::multiply(Machine& machine, const float* x, int tokens, const float* residual, float* out) const {
  if (tokens == 0) return;
  thread_local Scratch<char> scratch;
  int first_row = 0;
  for (const Panels& part : parts_) {
    const size_t row_bytes = prepared_bytes(part.format, part.groups);
    char* prepared = scratch.reserve(tokens * row_bytes);
    machine.pool.run(tokens, 4, [&](int token) {
      prepare(machine.matrix_kernels, part, x + size_t(token) * part.columns, prepared + token * row_bytes);
    });
    const int block = block_tokens(row_bytes, tokens), panels = part.count();
    machine.pool.run((tokens + block - 1) / block * panels, [&](int chunk) {
      const int token = chunk / panels * block, panel = chunk % panels, row = first_row + panel * kLanes;
      const size_t at = size_t(token) * rows_ + row;
      machine.matrix_kernels.multiply({
          .format = part.format,
          .groups = part.groups,
          .tokens = std::min(block, tokens - token),
          .lanes = std::min(kLanes, part.rows - panel * kLanes),
          .panel = part.group(panel, 0),
          .plane_bytes = part.plane_bytes(),
          .prepared = prepared + token * row_bytes,
          .bias = bias_.empty() ? nullptr : bias_.data() + row,
          .residual = residual ? residual + at : nullptr,
          .out = out + at,
          .stride = size_t(rows_),
      });
    });
    first_row += part.rows;
  }
}

void Matrix::add_row_to(int row, float* out) const {
  for (const Panels& part : parts_) {
    if (row < part.rows) return part.add_row_to(row, out);
    row -= part.rows;
  }
}

}  // namespace baton
