// Reads each integer format's slabs as unsigned bytes, with a float scale for each run of columns:
//
//   weight = scale * (byte - offset + lift) + min
#pragma once

#include "kernels/lanes.h"

namespace baton {
namespace {

using Shorts = uint16_t __attribute__((vector_size(sizeof(Ints))));

// What a format asks of the kernel that multiplies it. Formats that agree on it share the kernel for prompts.
struct Sums {
  bool pairs;    // the activations are stored in 16 bits, and the weights are widened to meet them
  bool crossed;  // the pairs have bits to spare, so a tile can add them before it multiplies
  int runs;      // scales in a group
  bool starts;   // there is an offset, whose share is where each integer sum starts
  bool mins;
  bool by_slab;  // runs have integer scales, and only a whole slab's sum becomes a float
  bool narrow;   // by slab: a run's dot product is one or two int16, so `dot_pairs` can scale it
  int lift;      // by slab: an offset that the format does not have, whose share is added back
};

constexpr bool has_words(Format format) { return format == Format::kInt8 || format == Format::kInt8Zeros; }

constexpr bool has_pairs(Format format) {
  return has_words(format) || (has_whole_bytes(format) && kQuadBytes == QuadBytes::kSmall);
}

constexpr bool has_signed_bytes(Format format) {
  return has_whole_bytes(format) && !has_pairs(format) && kQuadBytes == QuadBytes::kSigned;
}

// The offset centres the weights, which is what lets a run's sums fit 16 bits: 16 * 16 * 127 for five bits,
// and 8 * 32 * 127 for six. Four bits fit as they are, and centred they fit even as one sum: 32 * 8 * 127.
constexpr int offset_of(Format format) {
  if (format == Format::kQ4K) return kQuadBytes == QuadBytes::kUnsigned ? 8 : 0;
  if (format == Format::kInt4) return 0;
  if (format == Format::kMxfp4) return 12;
  return has_whole_bytes(format) ? 128 : 1 << (layout_of(format).bits - 1);
}

constexpr bool has_six_bit_scales(Format format) { return format == Format::kQ4K || format == Format::kQ5K; }

constexpr Sums sums_of(Format format) {
  return {.pairs = has_pairs(format),
          .crossed = has_pairs(format) && !has_words(format),
          .runs = layout_of(format).bits == 6 ? 2 : 1,
          .starts = offset_of(format) && !has_signed_bytes(format),
          .mins = format == Format::kInt8Zeros || format == Format::kInt4 || has_six_bit_scales(format),
          .by_slab = has_slab_sums(format),
          .narrow = has_slab_sums(format) &&
                    (kQuadBytes == QuadBytes::kSmall || (format == Format::kQ4K && offset_of(format))),
          .lift = has_six_bit_scales(format) ? offset_of(format) : 0};
}

// The levels of IQ4 plus 128, and twice those of MXFP4 plus 12.
constexpr uint8_t kIq4Levels[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kMxfp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Every method gives register `i` of the 16 lanes, for group `g` of the slab, which lies at `group`.
template <Format kFormat>
class Slab {
 public:
  static constexpr Sums kSums = sums_of(kFormat);

  INLINE explicit Slab(const char* data) : data_(data) {
    if constexpr (kSixBitScales) {
      // Bytes 0 to 3 hold four scales and 4 to 7 four mins. The other four of each have their low
      // bits in bytes 8 to 11, and their top two above the first four.
      EACH_PART {
        const auto bytes = [&](int first) { return read<Bits>(data + (4 + first) * kLanes + i * sizeof(Bits)); };
        const auto put = [&](int first, Bits x) {
          __builtin_memcpy(small_ + first * kLanes + i * sizeof x, &x, sizeof x);
        };
        put(0, bytes(0) & 0x3f3f3f3f);
        put(4, (bytes(8) & 0x0f0f0f0f) | (bytes(0) >> 2 & 0x30303030));
        put(8, bytes(4) & 0x3f3f3f3f);
        put(12, (bytes(8) >> 4 & 0x0f0f0f0f) | (bytes(4) >> 2 & 0x30303030));
        const Floats d = halves(data, 0, i), minus_e = -halves(data, 1, i);
        factors_[0][i] = d;
        factors_[1][i] = minus_e;
      }
    } else if constexpr (header_bytes(kFormat) > 0) {
      EACH_PART factors_[0][i] = halves(data, 0, i);
    }
  }

  INLINE const char* group(int g) const { return data_ + header_bytes(kFormat) + g * group_bytes(kFormat); }

  // The bytes of columns 4q to 4q + 3.
  static INLINE Ints quad(const char* group, int q, int i) {
    const auto word = [&](int index) { return read<Bits>(group + (index * kLanes + i * kWidth) * 4); };
    constexpr int kBits = layout_of(kFormat).bits;
    if constexpr (kBits == 8) {
      return Ints(word(q));
    } else if constexpr (kBits == 6) {
      const int first = q / 4 * 3;
      if (q % 4 < 3) return Ints(word(first + q % 4) & 0x3f3f3f3f);
      return Ints((word(first) >> 6 & 0x03030303) | (word(first + 1) >> 4 & 0x0c0c0c0c) |
                  (word(first + 2) >> 2 & 0x30303030));
    } else {
      const Ints nibbles = Ints(word(q / 2) >> q % 2 * 4 & 0x0f0f0f0f);
      if constexpr (kBits == 5) return nibbles | Ints((q < 4 ? word(4) << (4 - q) : word(4) >> (q - 4)) & 0x10101010);
      if constexpr (kFormat == Format::kMxfp4) return look_up(kMxfp4Levels, nibbles);
      if constexpr (has_whole_bytes(kFormat)) return look_up(kIq4Levels, nibbles);
      return nibbles;
    }
  }

  // What meets the activations' next four bytes: a quad, or else its even and then its odd columns.
  static INLINE Ints weights(const char* group, int step, int i) {
    if constexpr (kSums.pairs) {
      const Shorts both = Shorts(quad(group, step / 2, i));
      return Ints(step % 2 ? both >> 8 : both & 255);
    }
    return has_signed_bytes(kFormat) ? Ints(Bits(quad(group, step, i)) ^ 0x80808080) : quad(group, step, i);
  }

  // A header's factor of the small scales (0) or of the small mins (1).
  INLINE Floats factor(int which, int i) const { return factors_[which][i]; }

  INLINE Ints small_scale(int g, int run, int i) const {
    return kSixBitScales ? bytes(small_, g, i) : bytes(data_, sizeof(Half) + g * kSums.runs + run, i);
  }

  // The small scales (0) or mins (1) of groups 2k and 2k + 1, as two int16.
  INLINE Ints small_pair(int which, int k, int i) const {
    return bytes(small_, which * kSlab + 2 * k, i) | bytes(small_, which * kSlab + 2 * k + 1, i) << 16;
  }

  // What a kernel multiplies a run's dot product by.
  INLINE auto multiplier(const char* group, int g, int run, int i) const {
    if constexpr (!kSums.by_slab) {
      return scale(group, g, run, i);
    } else {
      const Bits small = Bits(small_scale(g, run, i));
      return Ints(kQuadBytes == QuadBytes::kSmall ? (kSixBitScales ? small : small & 0xffff) | small << 16 : small);
    }
  }

  INLINE Floats scale(const char* group, int g, int run, int i) const {
    const char* after = group + value_bytes(kFormat);
    if constexpr (header_bytes(kFormat) > 0) {
      return factors_[0][i] * to_floats(small_scale(g, run, i));
    } else if constexpr (kFormat == Format::kMxfp4) {
      return Floats((bytes(after, 0, i) & 255) << 23) * 0.5f;
    } else {
      return halves(after, 0, i);
    }
  }

  INLINE Floats min(const char* group, int g, int i) const {
    constexpr float kOffset = offset_of(kFormat);
    if constexpr (kSixBitScales) {
      return factors_[1][i] * to_floats(bytes(small_, kSlab + g, i));
    } else {
      return scale(group, g, 0, i) * (kOffset - halves(group + value_bytes(kFormat), 1, i));
    }
  }

 private:
  static constexpr bool kSixBitScales = has_six_bit_scales(kFormat);

  static INLINE Floats halves(const char* fields, int index, int i) {
    return load_halves(reinterpret_cast<const Half*>(fields) + index * kLanes + i * kWidth);
  }

  static INLINE Ints bytes(const char* fields, int index, int i) {
    return load_bytes(reinterpret_cast<const int8_t*>(fields) + index * kLanes + i * kWidth);
  }

  const char* data_;
  Floats factors_[2][kParts];
  alignas(64) char small_[2 * kSlab * kLanes];  // the scales, then the mins
};

template <Format kFormat>
void expand_integers(const char* panel, int groups, int lane, float* out) {
  constexpr Sums kSums = sums_of(kFormat);
  const int i = lane / kWidth, at = lane % kWidth;
  for (int first = 0; first < groups; first += kSlab, panel += slab_bytes(kFormat)) {
    const Slab<kFormat> slab(panel);
    for (int g = 0; g < least(kSlab, groups - first); g++) {
      float min = 0;
      if constexpr (kSums.mins) min = slab.min(slab.group(g), g, i)[at];
      for (int q = 0; q < kGroup / 4; q++) {
        const float scale = slab.scale(slab.group(g), g, q * kSums.runs / 8, i)[at];
        const uint32_t quad = slab.quad(slab.group(g), q, i)[at];
        for (int c = 0; c < 4; c++) *out++ = scale * (int(quad >> 8 * c & 255) - offset_of(kFormat) + kSums.lift) + min;
      }
    }
  }
}

}  // namespace
}  // namespace baton
