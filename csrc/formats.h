// How matrices are laid out, and the table of their kernels, which is compiled once for each instruction set.
//
// A layout is the same on every processor, and so is each format's arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>

namespace baton {

// Raise this when any result changes by a bit: it is part of an engine's fingerprint.
constexpr int kKernelVersion = 3;

constexpr int kLanes = 16;  // outputs that advance together, one a lane, so no sum crosses lanes
constexpr int kGroup = 32;  // inputs that share a scale
constexpr int kSlab = 8;    // groups that share a K-quant's header, and that a kernel takes at a time

using Half = uint16_t;  // the bits of a float16

// A matrix is a run of panels of 16 rows, a panel a run of slabs, and a slab a header and then its groups.
// Every field below stands 16 times in a row, once for each lane. `v` is a group's unsigned value.
enum class Format {
  kFloat32,   // float[32]
  kFloat16,   // Half[32]
  kBfloat16,  // bfloat16[2], 16 times: a lane holds two neighbouring columns
  //             after each group's values       weight
  kInt8,       // Half scale                      scale * (v - 128), met by 16-bit activations
  kInt8Zeros,  // Half scale, Half zero           scale * (v - zero), the same
  kInt4,       // Half scale, Half zero           scale * (v - zero)
  kQ4_0,       // Half scale                      scale * (v - 8)
  kQ5_0,       // Half scale                      scale * (v - 16)
  kQ8_0,       // Half scale                      scale * (v - 128)
  kIq4Nl,      // Half scale                      scale * table[v]
  kMxfp4,      // uint8 exponent                  2^(exponent - 127) * table[v]
  //             each slab's header
  kQ4K,      // Half d, Half e, GGUF's 12 bytes     d * scale[group] * v - e * min[group], with 6-bit scales and mins
  kQ5K,      // the same
  kQ6K,      // Half d, int8 scale[16]              d * scale[half of a group] * (v - 32)
  kIq4Xs,    // Half d, int8 scale[8]               d * scale[group] * table[v]
  kQ6KFine,  // as kQ6K, but met by activations with a scale for each group
};
constexpr int kFormats = static_cast<int>(Format::kQ6KFine) + 1;

// Integer values lie in words of four bytes. Quad q is columns 4q to 4q + 3, one in each byte.
//   4 bits   word q / 2 has quad q, in its low nibbles if q is even
//   5 bits   the same, and bit q of each byte of a fifth word is quad q's top bit
//   6 bits   three words have three quads in their low bits, and a fourth quad in their top two, lowest first
//   8 bits   word q is quad q
struct Layout {
  int bits, after_group, header;  // the last two in bytes a row
};

static constexpr Layout layout_of(Format format) {
  constexpr Layout layouts[kFormats] = {{32, 0, 0}, {16, 0, 0}, {16, 0, 0}, {8, 2, 0}, {8, 4, 0}, {4, 4, 0},
                                        {4, 2, 0},  {5, 2, 0},  {8, 2, 0},  {4, 2, 0}, {4, 1, 0}, {4, 0, 16},
                                        {5, 0, 16}, {6, 0, 18}, {4, 0, 10}, {6, 0, 18}};
  return layouts[static_cast<int>(format)];
}

static constexpr bool is_float(Format format) { return format <= Format::kBfloat16; }
static constexpr size_t value_bytes(Format format) { return kLanes * kGroup * layout_of(format).bits / 8; }
static constexpr size_t group_bytes(Format format) {
  return value_bytes(format) + kLanes * layout_of(format).after_group;
}
static constexpr size_t header_bytes(Format format) { return kLanes * layout_of(format).header; }
static constexpr size_t slab_bytes(Format format) { return header_bytes(format) + kSlab * group_bytes(format); }

// Whether its weights, as integers, need all eight bits.
static constexpr bool has_whole_bytes(Format format) {
  return layout_of(format).bits == 8 || format == Format::kIq4Nl || format == Format::kIq4Xs;
}

// Whether a slab is summed as one integer, small scales included. Its activations then have one scale.
static constexpr bool has_slab_sums(Format format) { return format >= Format::kQ4K && format <= Format::kQ6K; }

// A format with a header has only whole slabs. Any other's last slab may be short.
static constexpr size_t panel_bytes(Format format, int groups) {
  return groups / kSlab * slab_bytes(format) + groups % kSlab * group_bytes(format);
}

// Which bytes an instruction set can take as weights in a dot product of four.
enum class QuadBytes { kSmall, kUnsigned, kSigned };

// Activations, prepared once for the format that they meet. How is each instruction set's own affair.
struct Prepared {
  char* data;  // `prepared_bytes` for each token
  int tokens;
};

static constexpr size_t prepared_bytes(Format format, int groups) {
  // Floats take an odd number of cache lines, so that tokens do not share cache sets.
  if (is_float(format)) return groups * kGroup * sizeof(float) + 64;
  return (groups + kSlab - 1) / kSlab * kSlab * (has_whole_bytes(format) ? 80 : 48);
}

constexpr int kProductTokens = 96;
// A kernel may read, and then ignore, this much after the last prepared token.
constexpr size_t kPreparedSlack = kLanes * prepared_bytes(Format::kQ4_0, kSlab);

// out[token][row] = prepared[first_token + token] . weights[row] + bias[row] + residual[token][row]
//
// For two panels, one from each half of the matrix, so that a thread which runs tasks in order reads two long
// streams. A core that follows two reads memory faster than one that follows one: by 10% on Zen 3, 25% on Zen 2.
struct ProductTask {
  Format format;
  int groups, rows;        // of the whole matrix
  int panels, tokens;      // 1 or 2, and at most kProductTokens
  const char* weights[2];  // both are the same if there is one panel
  int first_rows[2];
  Prepared prepared;
  int first_token;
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
  void (*prepare)(Format, const float* x, int groups, Prepared, int token);
  void (*multiply)(const ProductTask&);
  // One row of a panel, as float[groups * 32].
  void (*expand)(Format, const char* panel, int groups, int lane, float* out);
  void (*quantize)(int bits, const float (*weights)[kLanes], QuantizedGroup& out);
};

}  // namespace baton
