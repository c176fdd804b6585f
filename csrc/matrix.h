// A linear layer, and how its product is shared among threads.
#pragma once

#include "weights.h"

namespace baton {

class Matrix {
 public:
  // The parts' rows, one after another. `bias` may be empty.
  Matrix(std::vector<Panels> parts, std::vector<float> bias);

  int rows() const { return rows_; }
  int columns() const { return parts_[0].columns; }
  size_t bytes() const;

  // out[tokens][rows] = x[tokens][columns] @ weights.T + bias + residual, which may be null.
  void multiply(Machine&, const float* x, int tokens, const float* residual, float* out) const;
  void add_row_to(int row, float* out) const;

 private:
  std::vector<Panels> parts_;
  std::vector<float> bias_;
  int rows_ = 0;
};

}  // namespace baton
