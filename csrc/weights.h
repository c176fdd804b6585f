// Weights as checkpoints hold them, their quantization, and their packing into panels.
#pragma once

#include <memory>
#include <vector>

#include "machine.h"

namespace baton {

// [rows][columns] in one of the float formats.
struct FloatWeights {
  Format format;
  const void* data;
  int rows, columns;
};

// weight[r][c] = scales[r][g] * (values[r][c] - zeros[r][g]), where g = group_of[c]
struct QuantizedWeights {
  int bits;
  const uint8_t* values;
  const Half *scales, *zeros;
  const int32_t* group_of;
  int rows, columns, groups;
};

// Fills values[rows][columns], and scales and zeros [rows][groups of 32 columns].
void quantize(Machine&, const FloatWeights&, int bits, uint8_t* values, Half* scales, Half* zeros);

// Rows of one format, packed as formats.h describes.
struct Panels {
  Panels(Machine&, const FloatWeights&);
  Panels(Machine&, const QuantizedWeights&);

  int count() const { return (rows + kLanes - 1) / kLanes; }
  size_t plane_bytes() const { return count() * panel_bytes_in_plane(format, groups); }
  char* group(int panel, int index) const {
    return data.get() + panel * panel_bytes_in_plane(format, groups) + group_offset(format, plane_bytes(), index);
  }
  void add_row_to(int row, float* out) const;

  Format format;
  int rows, columns, groups;
  // The input column behind each packed column, or -1 for padding. Empty when they are simply in order.
  std::vector<int32_t> order;
  std::shared_ptr<char> data;
};

}  // namespace baton
