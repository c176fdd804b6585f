// A linear layer, and how its product is shared among threads.
#pragma once

#include <span>

#include "weights.h"

namespace baton {

class Matrix;

// out[tokens][rows] = x[tokens][columns] @ weights.T + bias + residual
struct Product {
  const Matrix* matrix;
  const float* x;
  const int32_t* gather;  // token i is row gather[i] of x; if null, row i
  int tokens;
  const float* residual;  // laid out as `out`, or null
  float* out;
};

class Matrix {
 public:
  // The parts' rows, one after another. `bias` may be empty.
  Matrix(std::vector<Panels> parts, std::vector<float> bias);

  int rows() const { return rows_; }
  int columns() const { return parts_[0].columns; }
  const std::vector<Panels>& parts() const { return parts_; }
  size_t bytes() const;
  // The pieces that threads share in a product with this many tokens.
  int tasks(int tokens) const;

  void multiply(Machine&, const float* x, int tokens, const float* residual, float* out) const;
  // Any number of products in two rounds of the threads: one prepares activations, and one multiplies.
  static void multiply_all(Machine&, std::span<const Product>);
  void add_row_to(int row, float* out) const;

  // Takes the same weights from another place, and lets go of the old one. No product may be running.
  void move_to(std::vector<Panels> parts);

 private:
  std::vector<Panels> parts_;
  std::vector<float> bias_;
  int rows_ = 0;
};

}  // namespace baton
