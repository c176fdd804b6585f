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
  bool precise = false;  // 8-bit weights then meet 16-bit activations
};

// [rows][columns] in one of GGUF's block formats, as a file holds them.
struct BlockWeights {
  Format format;
  const uint8_t* data;
  int rows, columns;
  bool precise = false;
};

// What a row takes in a file. Throws unless it is a whole number of that format's blocks.
size_t stored_row_bytes(Format, int columns);

// Fills values[rows][columns], and scales and zeros [rows][groups of 32 columns].
void quantize(Machine&, const FloatWeights&, int bits, uint8_t* values, Half* scales, Half* zeros);

// Rows of one format, packed as formats.h describes.
struct Panels {
  Panels(Machine&, const FloatWeights&);
  Panels(Machine&, const QuantizedWeights&);
  Panels(Machine&, const BlockWeights&);
  // Panels that were packed before, and whose `size` bytes lie in `data`.
  Panels(Machine&, Format, int rows, int columns, std::vector<int32_t> order, std::shared_ptr<char> data, size_t size);

  int count() const { return (rows + kLanes - 1) / kLanes; }
  size_t bytes() const { return count() * panel_bytes(format, groups); }
  char* panel(int index) const { return data.get() + index * panel_bytes(format, groups); }
  char* slab(int panel_index, int index) const { return panel(panel_index) + index * slab_bytes(format); }
  char* group(int panel_index, int index) const {
    return slab(panel_index, index / kSlab) + header_bytes(format) + index % kSlab * group_bytes(format);
  }
  void add_row_to(int row, float* out) const;

  const MatrixKernels* kernels;
  Format format;
  int rows, columns, groups;
  // The input column behind each packed column, or -1 for padding. Empty when they are simply in order.
  std::vector<int32_t> order;
  std::shared_ptr<char> data;
};

}  // namespace baton
