// Packs GGUF's block formats into panels. Bits only move: every weight keeps its value.
#include <algorithm>

#include "memory.h"
#include "weights.h"
#include "weights_writer.h"

namespace baton {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

template <class T>
T read(const uint8_t* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

// Takes `bits` bits, from bit `shift` on, of each of the four bytes of word `index`.
uint32_t fields(const uint8_t* words, int index, int shift, int bits) {
  return read<uint32_t>(words + 4 * index) >> shift & ((1 << bits) - 1) * kEachByte;
}

// Sixteen bytes, of which byte j has column j in its low nibble and column j + 16 in its high one.
uint32_t split_nibbles(const uint8_t* bytes, int q) { return fields(bytes, q % 4, q / 4 * 4, 4); }

constexpr int block_groups(Format format) { return header_bytes(format) ? kSlab : 1; }

constexpr size_t block_bytes(Format format) {
  if (format == Format::kIq4Xs) return 136;  // its 6-bit scales get a byte each in a panel
  return panel_bytes(format, block_groups(format)) / kLanes;
}

// Quad q of a block's group g.
template <Format kFormat>
uint32_t quad(const uint8_t* block, int g, int q) {
  switch (kFormat) {
    case Format::kQ8_0:  // Half d, int8 values[32]
      return read<uint32_t>(block + 2 + 4 * q) ^ 0x80 * kEachByte;
    case Format::kQ5_0:  // Half d, uint32 top bits by column, nibbles[16]. The factor sends bit i to byte i.
      return split_nibbles(block + 6, q) | ((read<uint32_t>(block + 2) >> 4 * q & 15) * 0x204081 & kEachByte) << 4;
    case Format::kMxfp4:  // uint8 exponent, nibbles[16]
      return split_nibbles(block + 1, q);
    case Format::kQ4K:  // Half d, Half e, scales[12], nibbles[4][32], each of two groups
      return fields(block + 16 + g / 2 * 32, q, g % 2 * 4, 4);
    case Format::kQ5K:  // the same, with top bits[32] before the nibbles, a bit for each group
      return fields(block + 48 + g / 2 * 32, q, g % 2 * 4, 4) | fields(block + 16, q, g, 1) << 4;
    case Format::kQ6K:  // nibbles[2][2][32], top two bits[2][32], int8 scales[16], Half d
      return fields(block + g / 4 * 64 + g % 2 * 32, q, g / 2 % 2 * 4, 4) |
             fields(block + 128 + g / 4 * 32, q, g % 4 * 2, 2) << 4;
    case Format::kIq4Xs:  // Half d, the scales' uint16 top bits and their nibbles[4], nibbles[8][16]
      return split_nibbles(block + 8 + 16 * g, q);
    default:  // Q4_0 and IQ4_NL: Half d, nibbles[16]
      return split_nibbles(block + 2, q);
  }
}

template <Format kFormat>
void pack_block(const uint8_t* block, LaneWriter out) {
  if constexpr (kFormat == Format::kQ4K || kFormat == Format::kQ5K) {
    out.put(read<Half>(block));
    out.put(read<Half>(block + 2));
    for (int i = 0; i < 12; i++) out.put(block[4 + i]);
  } else if constexpr (kFormat == Format::kQ6K) {
    out.put(read<Half>(block + 208));
    for (int i = 0; i < 16; i++) out.put(block[192 + i]);
  } else if constexpr (kFormat == Format::kIq4Xs) {
    out.put(read<Half>(block));
    for (int g = 0; g < kSlab; g++) {
      out.put(int8_t(((block[4 + g / 2] >> g % 2 * 4 & 15) | (read<uint16_t>(block + 2) >> 2 * g & 3) << 4) - 32));
    }
  }
  for (int g = 0; g < block_groups(kFormat); g++) {
    Quads quads;
    for (int q = 0; q < kGroup / 4; q++) quads[q] = quad<kFormat>(block, g, q);
    out.put_values<layout_of(kFormat).bits>(quads);
  }
  if constexpr (layout_of(kFormat).after_group == 2) out.put(read<Half>(block));
  if constexpr (layout_of(kFormat).after_group == 1) out.put(block[0]);
}

template <Format kFormat>
void pack_panel(const BlockWeights& weights, int panel, char* out) {
  const int blocks = weights.columns / kGroup / block_groups(kFormat);
  const int lanes = std::min(kLanes, weights.rows - panel * kLanes);
  const uint8_t* first = weights.data + size_t(panel) * kLanes * blocks * block_bytes(kFormat);
  for (int b = 0; b < blocks; b++, out += panel_bytes(kFormat, block_groups(kFormat))) {
    for (int lane = 0; lane < lanes; lane++)
      pack_block<kFormat>(first + (lane * blocks + b) * block_bytes(kFormat), {out, lane});
  }
}

}  // namespace

size_t stored_row_bytes(Format format, int columns) {
  require(format >= Format::kQ4_0 && format <= Format::kIq4Xs, "the format is not one of GGUF's");
  const int block_columns = block_groups(format) * kGroup;
  require(columns > 0 && columns <= 1 << 24 && columns % block_columns == 0, "a row is not a whole number of blocks");
  return columns / block_columns * block_bytes(format);
}

Panels::Panels(Machine& machine, const BlockWeights& weights)
    : kernels(&machine.matrix_kernels),
      format(weights.format),
      rows(weights.rows),
      columns(weights.columns),
      groups(columns / kGroup) {
  require(rows > 0 && stored_row_bytes(format, columns) > 0, "weights must be a non-empty matrix");
  constexpr decltype(&pack_panel<Format::kQ4_0>) packers[] = {
      pack_panel<Format::kQ4_0>,  pack_panel<Format::kQ5_0>,  pack_panel<Format::kQ8_0>,
      pack_panel<Format::kIq4Nl>, pack_panel<Format::kMxfp4>, pack_panel<Format::kQ4K>,
      pack_panel<Format::kQ5K>,   pack_panel<Format::kQ6K>,   pack_panel<Format::kIq4Xs>};
  const auto pack = packers[int(format) - int(Format::kQ4_0)];
  if (format == Format::kQ8_0 && weights.precise) format = Format::kInt8;  // the same layout
  if (format == Format::kQ6K && weights.precise) format = Format::kQ6KFine;
  data = weight_memory(bytes());
  machine.pool.run(count(), [&](int index) { pack(weights, index, panel(index)); });
}

}  // namespace baton
