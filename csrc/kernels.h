// The data layouts, and the table of kernels that is compiled once for each instruction set.
//
// Every kernel reduces each output in one fixed order, whatever rows it is called with.
#pragma once

#include <cstddef>
#include <cstdint>

namespace baton {

// Raise this when any result changes by a bit: it is part of an engine's fingerprint.
constexpr int kKernelVersion = 1;

constexpr int kLanes = 16;       // outputs that advance together, one a lane, so no sum crosses lanes
constexpr int kGroup = 32;       // inputs that share a scale
constexpr int kPageTokens = 16;  // positions in a KV page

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

// One head's share of a page is keys Half[size][16], then values Half[16][size rounded up to 16].
static constexpr int padded(int size) { return (size + kLanes - 1) / kLanes * kLanes; }
static constexpr size_t head_halves(int size) { return kPageTokens * (size + padded(size)); }

// Attention of consecutive tokens, with all the query heads that share one KV head.
struct AttentionTask {
  int tokens, heads, size;
  int position;  // of the first token
  int window;
  const float* queries;  // [tokens][heads][size], scaled so that a score is a power of 2
  const int32_t* pages;
  const Half* head;    // this layer's and head's share of page 0
  size_t page_halves;  // from one page to the next
  float* scratch;      // attention_scratch(tokens * heads, size) floats
  float* out;          // [tokens] of [heads][size]
  size_t out_stride;
};

static constexpr size_t attention_scratch(int rows, int size) { return rows * (padded(size) + 2 * kLanes); }

enum class Activation { kSilu, kGeluTanh };

// Sixteen rows of one group. Weights are scale * (value - zero).
struct QuantizedGroup {
  int32_t values[kGroup][kLanes];
  Half scales[kLanes], zeros[kLanes];
};

struct Kernels {
  const char* name;
  void (*prepare)(Format, const float* x, int groups, char* prepared);
  void (*multiply)(const PanelProduct&);
  void (*attend)(const AttentionTask&);
  // Layer norm if there is a bias, RMS norm otherwise.
  void (*normalize)(const float* x, const float* weight, const float* bias, float epsilon, int size, float* out);
  // out = function(x), times `factor` if there is one.
  void (*activate)(Activation, const float* x, const float* factor, int size, float* out);
  // `turns` is cos[size / 2], sin[size / 2].
  void (*rotate)(const float* turns, int size, float* x);
  // Saturates at the largest finite float16.
  void (*to_halves)(const float* x, int size, Half* out);
  void (*quantize)(int bits, const float (*weights)[kLanes], QuantizedGroup& out);
  bool (*all_finite)(const float* x, int size);
  float (*maximum)(const float* x, int size);
  // out = exp((x - shift) * scale). Returns the sum.
  float (*exponentiate)(const float* x, int size, float shift, float scale, float* out);
  // The first index from `begin` on whose value exceeds `floor`, or `size`.
  int (*next_above)(const float* x, int begin, int size, float floor);
};

}  // namespace baton
