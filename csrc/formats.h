// How matrices are laid out, and the table of their kernels, which is compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace baton {

// Raise this when any result changes by a bit: it is part of an engine's fingerprint.
constexpr int kKernelVersion = 2;

constexpr int kLanes = 16;  // outputs that advance together, one a lane, so no sum crosses lanes
constexpr int kGroup = 32;  // inputs that share a scale

using Half = uint16_t;  // the bits of a float16

// A matrix is a run of panels of 16 rows. A panel is a run of groups of 32 columns, each laid out as:
enum class Format {
  kFloat32,    // float[32][16]
  kFloat16,    // Half[32][16]
  kBfloat16,   // bfloat16[16][16][2]: a lane holds two neighbouring columns
  kInt8,       // int8[16][16][2], Half scale[16]
  kInt8Zeros,  // the same, then Half zero[16]
  kInt4,       // uint8[4][16][4], Half scale[16], Half zero[16]; byte [s][r][j] has columns 8s+j (low) and 8s+4+j
};

static constexpr bool is_float(Format format) { return format <= Format::kBfloat16; }

static constexpr size_t value_bytes(Format format) {
  constexpr int bits[] = {32, 16, 16, 8, 8, 4};
  return kLanes * kGroup * bits[static_cast<int>(format)] / 8;
}

static constexpr size_t group_bytes(Format format) {
  return value_bytes(format) + (is_float(format) ? 0 : format == Format::kInt8 ? 1 : 2) * kLanes * sizeof(Half);
}

// Even groups lie in one plane and odd groups in a second, each [panel][group / 2]. A core that follows
// two streams reads memory 10% faster than one that follows one (Zen 3; three gain no more, six lose).
static constexpr size_t panel_bytes_in_plane(Format format, int groups) {
  return (groups + 1) / 2 * group_bytes(format);
}

static constexpr size_t group_offset(Format format, size_t plane_bytes, size_t group) {
  return group % 2 * plane_bytes + group / 2 * group_bytes(format);
}

// A token's activations are prepared once for the format that they meet:
//   floats   float[32 * groups]
//   int8     int16[32 * groups], float sum[groups], float scale
//   int4     ByteGroup[groups]
struct ByteGroup {
  int8_t values[kGroup];
  float scale, sum;
};

static constexpr size_t prepared_bytes(Format format, int groups) {
  size_t bytes = is_float(format)          ? groups * kGroup * sizeof(float)
                 : format == Format::kInt4 ? groups * sizeof(ByteGroup)
                                           : groups * kGroup * sizeof(int16_t) + (groups + 1) * sizeof(float);
  return (bytes + 63) / 128 * 128 + 64;  // an odd number of cache lines, so rows do not share cache sets
}

// out[token][lane] = prepared[token] . panel[lane] + bias[lane] + residual[token][lane]
struct PanelProduct {
  Format format;
  int groups, tokens, lanes;
  const char* panel;  // its first group
  size_t plane_bytes;
  const char* prepared;
  const float* bias;      // or null
  const float* residual;  // or null
  float* out;
  size_t stride;  // of `out` and `residual`
};

// Sixteen rows of one group. Weights are scale * (value - zero).
struct QuantizedGroup {
  int32_t values[kGroup][kLanes];
  Half scales[kLanes], zeros[kLanes];
};

struct MatrixKernels {
  void (*prepare)(Format, const float* x, int groups, char* prepared);
  void (*multiply)(const PanelProduct&);
  void (*quantize)(int bits, const float (*weights)[kLanes], QuantizedGroup& out);
};

}  // namespace baton
