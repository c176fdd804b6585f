#include "weights.h"

#include <algorithm>
#include <cstring>

#include "half.h"
#include "memory.h"
#include "weights_writer.h"

namespace baton {
namespace {

int groups_for(int columns) { return (columns + kGroup - 1) / kGroup; }

float to_float(Format format, const void* data, size_t index) {
  if (format == Format::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return format == Format::kFloat16 ? half_to_float(bits) : bfloat_to_float(bits);
}

// Where a weight sits among its group's values, in elements.
constexpr int place(Format format, int lane, int column) {
  if (format == Format::kFloat32 || format == Format::kFloat16) return column * kLanes + lane;
  return (column / 2 * kLanes + lane) * 2 + column % 2;
}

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
    : kernels(&machine.matrix_kernels),
      format(weights.format),
      rows(weights.rows),
      columns(weights.columns),
      groups(groups_for(columns)) {
  require(rows > 0 && columns > 0 && is_float(format), "weights must be a non-empty float matrix");
  data = weight_memory(bytes());
  const auto pack = format == Format::kFloat32   ? pack_floats<Format::kFloat32, float>
                    : format == Format::kFloat16 ? pack_floats<Format::kFloat16, uint16_t>
                                                 : pack_floats<Format::kBfloat16, uint16_t>;
  machine.pool.run(count(), [&](int panel) { pack(weights, *this, panel); });
}

Panels::Panels(Machine& machine, const QuantizedWeights& weights)
    : kernels(&machine.matrix_kernels), rows(weights.rows), columns(weights.columns) {
  require(rows > 0 && columns > 0, "weights must be a non-empty matrix");
  require(weights.bits == 4 || weights.bits == 8, "bits must be 4 or 8");
  const bool centred = std::all_of(weights.zeros, weights.zeros + size_t(rows) * weights.groups,
                                   [middle = float_to_half(128)](Half zero) { return zero == middle; });
  format = weights.bits == 4 ? Format::kInt4
           : !centred        ? Format::kInt8Zeros
           : weights.precise ? Format::kInt8
                             : Format::kQ8_0;
  order = columns_by_group(weights);
  groups = order.size() / kGroup;
  bool in_order = order.size() == size_t(columns);
  for (int column = 0; in_order && column < columns; column++) in_order = order[column] == column;
  data = weight_memory(bytes());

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
      Quads quads;
      std::memcpy(quads, values, sizeof quads);
      LaneWriter out{group(row / kLanes, g), row % kLanes};
      weights.bits == 4 ? out.put_values<4>(quads) : out.put_values<8>(quads);
      const size_t at = size_t(row) * weights.groups + weights.group_of[members[0]];
      out.put(weights.scales[at]);
      if (format == Format::kInt4 || format == Format::kInt8Zeros) out.put(weights.zeros[at]);
    }
  });
  if (in_order) order = {};
}

Panels::Panels(Machine& machine, Format format, int rows, int columns, std::vector<int32_t> order_,
               std::shared_ptr<char> data_, size_t size)
    : kernels(&machine.matrix_kernels),
      format(format),
      rows(rows),
      columns(columns),
      order(std::move(order_)),
      data(std::move(data_)) {
  require(rows > 0 && rows <= 1 << 30 && columns > 0 && columns <= 1 << 24, "weights must be a non-empty matrix");
  require(order.size() % kGroup == 0 && order.size() <= 1 << 29, "an order must fill its groups");
  groups = groups_for(order.empty() ? columns : order.size());
  require(!header_bytes(format) || groups % kSlab == 0, "a K-quant must fill its slabs");
  require(size == bytes(), "packed weights have the wrong size");
  require(reinterpret_cast<uintptr_t>(data.get()) % 64 == 0, "packed weights are not aligned");
}

void Panels::add_row_to(int row, float* out) const {
  thread_local Scratch<float> scratch;
  float* weights = scratch.reserve(groups * kGroup);
  kernels->expand(format, panel(row / kLanes), groups, row % kLanes, weights);
  for (int at = 0; at < groups * kGroup; at++) {
    const int column = order.empty() ? at : order[at];
    if (column >= 0 && column < columns) out[column] += weights[at];
  }
}

}  // namespace baton
