#include "weights.h"

#include <algorithm>
#include <cstring>

#include "half.h"
#include "memory.h"

namespace baton {
namespace {

int groups_for(int columns) { return (columns + kGroup - 1) / kGroup; }

float to_float(Format format, const void* data, size_t index) {
  if (format == Format::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return format == Format::kFloat16 ? half_to_float(bits) : bfloat_to_float(bits);
}

// Where a weight sits among its group's values, in elements. An int4 byte holds two.
constexpr int place(Format format, int lane, int column) {
  if (format == Format::kFloat32 || format == Format::kFloat16) return column * kLanes + lane;
  if (format == Format::kInt4) return (column / 8 * kLanes + lane) * 4 + column % 4;
  return (column / 2 * kLanes + lane) * 2 + column % 2;
}

constexpr int nibble_shift(int column) { return column / 4 % 2 * 4; }

template <Format kFormat, class Element>
void pack_floats(const FloatWeights& weights, const Panels& panels, int panel) {
  for (int lane = 0; lane < std::min(kLanes, weights.rows - panel * kLanes); lane++) {
    const Element* row = static_cast<const Element*>(weights.data) + size_t(panel * kLanes + lane) * weights.columns;
    for (int g = 0; g < panels.groups; g++, row += kGroup) {
      auto* out = reinterpret_cast<Element*>(panels.group(panel, g));
      for (int c = 0; c < std::min(kGroup, weights.columns - g * kGroup); c++) out[place(kFormat, lane, c)] = row[c];
    }
  }
}

void pack_values(Format format, const uint8_t (&values)[kGroup], int lane, uint8_t* group) {
  if (format == Format::kInt4) {
    for (int first = 0; first < kGroup; first += 8) {
      uint32_t low, high;
      std::memcpy(&low, values + first, 4);
      std::memcpy(&high, values + first + 4, 4);
      const uint32_t both = (low & 0x0f0f0f0f) | (high & 0x0f0f0f0f) << 4;
      std::memcpy(group + place(Format::kInt4, lane, first), &both, 4);
    }
  } else {
    for (int first = 0; first < kGroup; first += 2) {
      uint16_t pair;
      std::memcpy(&pair, values + first, 2);
      pair ^= 0x8080;  // value - 128, as int8
      std::memcpy(group + place(Format::kInt8, lane, first), &pair, 2);
    }
  }
}

// Sorts the columns by their group and pads each group to a multiple of 32, so that a packed group has
// one scale. This is how any group size, and GPTQ's activation order, run on the same kernels.
std::vector<int32_t> columns_by_group(const QuantizedWeights& weights) {
  std::vector<std::vector<int32_t>> members(weights.groups);
  for (int column = 0; column < weights.columns; column++) {
    const int group = weights.group_of[column];
    require(group >= 0 && group < weights.groups, "a column's group is out of range");
    members[group].push_back(column);
  }
  std::vector<int32_t> order;
  for (const auto& columns : members) {
    order.insert(order.end(), columns.begin(), columns.end());
    order.resize(groups_for(order.size()) * kGroup, -1);
  }
  return order;
}

}  // namespace

void quantize(Machine& machine, const FloatWeights& weights, int bits, uint8_t* values, Half* scales, Half* zeros) {
  require(bits == 4 || bits == 8, "bits must be 4 or 8");
  const int groups = groups_for(weights.columns);
  machine.pool.run((weights.rows + kLanes - 1) / kLanes, [&](int panel) {
    const FloatWeights in = weights;
    const int lanes = std::min(kLanes, in.rows - panel * kLanes);
    for (int group = 0; group < groups; group++) {
      const int columns = std::min(kGroup, in.columns - group * kGroup);
      const auto start = [&](int lane) { return size_t(panel * kLanes + lane) * in.columns + group * kGroup; };
      float block[kGroup][kLanes] = {};
      for (int lane = 0; lane < lanes; lane++) {
        for (int c = 0; c < columns; c++) block[c][lane] = to_float(in.format, in.data, start(lane) + c);
      }
      QuantizedGroup result;
      machine.matrix_kernels.quantize(bits, block, result);
      for (int lane = 0; lane < lanes; lane++) {
        uint8_t* row = values + start(lane);
        for (int c = 0; c < columns; c++) row[c] = result.values[c][lane];
        scales[size_t(panel * kLanes + lane) * groups + group] = result.scales[lane];
        zeros[size_t(panel * kLanes + lane) * groups + group] = result.zeros[lane];
      }
    }
  });
}

Panels::Panels(Machine& machine, const FloatWeights& weights)
    : format(weights.format), rows(weights.rows), columns(weights.columns), groups(groups_for(columns)) {
  require(rows > 0 && columns > 0 && is_float(format), "weights must be a non-empty float matrix");
  data = weight_memory(2 * plane_bytes());
  const auto pack = format == Format::kFloat32   ? pack_floats<Format::kFloat32, float>
                    : format == Format::kFloat16 ? pack_floats<Format::kFloat16, uint16_t>
                                                 : pack_floats<Format::kBfloat16, uint16_t>;
  machine.pool.run(count(), [&](int panel) { pack(weights, *this, panel); });
}

Panels::Panels(Machine& machine, const QuantizedWeights& weights) : rows(weights.rows), columns(weights.columns) {
  require(rows > 0 && columns > 0, "weights must be a non-empty matrix");
  require(weights.bits == 4 || weights.bits == 8, "bits must be 4 or 8");
  const bool centred = std::all_of(weights.zeros, weights.zeros + size_t(rows) * weights.groups,
                                   [middle = float_to_half(128)](Half zero) { return zero == middle; });
  format = weights.bits == 4 ? Format::kInt4 : centred ? Format::kInt8 : Format::kInt8Zeros;
  order = columns_by_group(weights);
  groups = order.size() / kGroup;
  bool in_order = order.size() == size_t(columns);
  for (int column = 0; in_order && column < columns; column++) in_order = order[column] == column;
  data = weight_memory(2 * plane_bytes());

  machine.pool.run(rows, kLanes, [&](int row) {
    const uint8_t* source = weights.values + size_t(row) * columns;
    for (int g = 0; g < groups; g++) {
      const int32_t* members = &order[g * kGroup];
      uint8_t values[kGroup];
      if (in_order) {
        std::memcpy(values, source + g * kGroup, kGroup);
      } else {
        for (int c = 0; c < kGroup; c++) values[c] = members[c] < 0 ? 0 : source[members[c]];
      }
      char* out = group(row / kLanes, g);
      pack_values(format, values, row % kLanes, reinterpret_cast<uint8_t*>(out));
      Half* scale = reinterpret_cast<Half*>(out + value_bytes(format)) + row % kLanes;
      const size_t at = size_t(row) * weights.groups + weights.group_of[members[0]];
      *scale = weights.scales[at];
      if (format == Format::kInt4) scale[kLanes] = weights.zeros[at];
      if (format == Format::kInt8Zeros) scale[kLanes] = float_to_half(half_to_float(weights.zeros[at]) - 128);
    }
  });
  if (in_order) order = {};
}

void Panels::add_row_to(int row, float* out) const {
  const int lane = row % kLanes;
  for (int g = 0; g < groups; g++) {
    const char* values = group(row / kLanes, g);
    const Half* scales = reinterpret_cast<const Half*>(values + value_bytes(format));
    const float scale = is_float(format) ? 1 : half_to_float(scales[lane]);
    const float zero = is_float(format) || format == Format::kInt8 ? 0 : half_to_float(scales[kLanes + lane]);
    for (int c = 0; c < kGroup; c++) {
      const int column = order.empty() ? g * kGroup + c : order[g * kGroup + c], at = place(format, lane, c);
      if (column < 0 || column >= columns) continue;
      const float value = is_float(format)          ? to_float(format, values, at)
                          : format == Format::kInt4 ? static_cast<uint8_t>(values[at]) >> nibble_shift(c) & 15
                                                    : static_cast<int8_t>(values[at]);
      out[column] += scale * (value - zero);
    }
  }
}

}  // namespace baton
