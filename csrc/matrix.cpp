#include "matrix.h"

#include <algorithm>

#include "memory.h"

namespace baton {
namespace {

int divide_up(int a, int b) { return (a + b - 1) / b; }

// How a part's product is cut into tasks: blocks of tokens, by pairs of panels.
struct Cuts {
  Cuts(const Panels& part, int tokens) : pairs(divide_up(part.count(), 2)) {
    // A block of floats stays in a core's second-level cache while every panel passes over it. Rounded
    // activations are read slowly enough to come from the third, and more of them share a slab's decoding.
    const int fitting = (192 << 10) / prepared_bytes(part.format, part.groups);
    const int most = is_float(part.format) ? std::clamp(fitting / 12 * 12, 24, kProductTokens) : kProductTokens;
    const int unit = is_float(part.format) ? 12 : 16;  // the most tokens that any kernel takes at a time
    block = divide_up(divide_up(tokens, divide_up(tokens, most)), unit) * unit;
    tasks = divide_up(tokens, block) * pairs;
  }

  int pairs, block, tasks;
};

// One part of one product. Its tokens and tasks are numbered on from those of the pieces before it.
struct Piece {
  const Product* product;
  const Panels* part;
  const float* bias;
  int first_row;
  Cuts cuts;
  size_t offset;  // of its prepared activations
  int first_token, first_task;
};

const Piece& piece_with(const std::vector<Piece>& pieces, int Piece::* first, int number) {
  return std::ranges::upper_bound(pieces, number, {}, first)[-1];
}

void prepare(const MatrixKernels& kernels, const Piece& piece, char* memory, int token) {
  const Panels& part = *piece.part;
  const Product& product = *piece.product;
  const float* x = product.x + size_t(product.gather ? product.gather[token] : token) * part.columns;
  if (const int width = part.groups * kGroup; !part.order.empty() || part.columns != width) {
    thread_local Scratch<float> scratch;
    float* arranged = scratch.reserve(width);
    for (int at = 0; at < width; at++) {
      const int column = part.order.empty() ? at : part.order[at];
      arranged[at] = column >= 0 && column < part.columns ? x[column] : 0;
    }
    x = arranged;
  }
  kernels.prepare(part.format, x, part.groups, {memory + piece.offset, product.tokens}, token);
}

void run_task(const MatrixKernels& kernels, const Piece& piece, char* memory, int task) {
  const Panels& part = *piece.part;
  const Product& product = *piece.product;
  const Cuts& cuts = piece.cuts;
  const int token = task / cuts.pairs * cuts.block, first = task % cuts.pairs;
  const int second = first + cuts.pairs < part.count() ? first + cuts.pairs : first;
  const size_t stride = product.matrix->rows(), at = token * stride + piece.first_row;
  kernels.multiply({
      .format = part.format,
      .groups = part.groups,
      .rows = part.rows,
      .panels = second == first ? 1 : 2,
      .tokens = std::min(cuts.block, product.tokens - token),
      .weights = {part.panel(first), part.panel(second)},
      .first_rows = {first * kLanes, second * kLanes},
      .prepared = {memory + piece.offset, product.tokens},
      .first_token = token,
      .bias = piece.bias,
      .residual = product.residual ? product.residual + at : nullptr,
      .out = product.out + at,
      .stride = stride,
  });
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
  for (const Panels& part : parts_) total += part.bytes();
  return total;
}

int Matrix::tasks(int tokens) const {
  int total = 0;
  for (const Panels& part : parts_) total += tokens > 0 ? Cuts(part, tokens).tasks : 0;
  return total;
}

void Matrix::multiply(Machine& machine, const float* x, int tokens, const float* residual, float* out) const {
  const Product product{this, x, nullptr, tokens, residual, out};
  multiply_all(machine, {&product, 1});
}

void Matrix::multiply_all(Machine& machine, std::span<const Product> products) {
  thread_local std::vector<Piece> kept_pieces;
  thread_local Scratch<char> scratch;
  std::vector<Piece>& pieces = kept_pieces;  // by this name, the other threads see the caller's
  pieces.clear();
  size_t bytes = 0;
  int tokens = 0, tasks = 0;
  for (const Product& product : products) {
    if (product.tokens == 0) continue;
    const std::vector<float>& bias = product.matrix->bias_;
    int row = 0;
    for (const Panels& part : product.matrix->parts_) {
      pieces.push_back({&product, &part, bias.empty() ? nullptr : &bias[row], row, Cuts(part, product.tokens), bytes,
                        tokens, tasks});
      row += part.rows;
      bytes += product.tokens * prepared_bytes(part.format, part.groups);
      tokens += product.tokens;
      tasks += pieces.back().cuts.tasks;
    }
  }
  char* memory = scratch.reserve(bytes + kPreparedSlack);
  machine.pool.run(tokens, 4, [&](int token) {
    const Piece& piece = piece_with(pieces, &Piece::first_token, token);
    prepare(machine.matrix_kernels, piece, memory, token - piece.first_token);
  });
  machine.pool.run(tasks, [&](int task) {
    const Piece& piece = piece_with(pieces, &Piece::first_task, task);
    run_task(machine.matrix_kernels, piece, memory, task - piece.first_task);
  });
}

void Matrix::move_to(std::vector<Panels> parts) {
  const auto alike = [](const Panels& a, const Panels& b) {
    return a.format == b.format && a.rows == b.rows && a.columns == b.columns && a.order == b.order;
  };
  require(std::ranges::equal(parts, parts_, alike), "a matrix can move only to parts of the same shapes");
  parts_ = std::move(parts);
}

void Matrix::add_row_to(int row, float* out) const {
  for (const Panels& part : parts_) {
    if (row < part.rows) return part.add_row_to(row, out);
    row -= part.rows;
  }
}

}  // namespace baton
