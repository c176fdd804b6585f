// Rounds activations to integers, with a scale for each group or slab, for the integer formats.
#pragma once

#include "kernels/matmul_decode.h"

namespace baton {
namespace {

// Prepared activations are [slab][token] of these, so a kernel finds every token at a fixed distance.
template <bool kPairs>
struct Rounded {
  char values[kSlab][kGroup * (kPairs ? 2 : 1)];
  float scales[kSlab];
  union {
    float sums[kSlab];          // of each group's rounded activations
    int16_t whole_sums[kSlab];  // by slab: of its integers
  };
  // For each run, minus the offset times the values' sum; if crossed, [1] is `cross_dots`' own.
  int32_t starts[2][kSlab];
};

template <bool kPairs>
INLINE Rounded<kPairs>* rounded_slab(Prepared prepared, int slab, int token) {
  return reinterpret_cast<Rounded<kPairs>*>(prepared.data) + size_t(slab) * prepared.tokens + token;
}

using FourInts = int32_t __attribute__((vector_size(16)));

// Combines the lanes that have the same place in their quads, in no set order.
template <int kCount, class Combine>
INLINE FourInts fold_quads(const Ints* parts, Combine combine) {
  Ints all = parts[0];
  UNROLLED for (int i = 1; i < kCount; i++) all = combine(all, parts[i]);
  FourInts four[kWidth / 4];
  __builtin_memcpy(four, &all, sizeof four);
  UNROLLED for (int i = 1; i < kWidth / 4; i++) four[0] = combine(four[0], four[i]);
  return four[0];
}

// Compared as integers, a NaN is larger than any number.
template <int kColumns>
INLINE float largest_magnitude(const float* x) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Ints bits = {};
  UNROLLED for (int at = 0; at < kColumns; at += kWidth) bits = larger(bits, read<Ints>(x + at) & 0x7fffffff);
  FourInts four = fold_quads<1>(&bits, larger);
  four = larger(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
  four = larger(four, __builtin_shufflevector(four, four, 1, 0, 3, 2));
  return __builtin_bit_cast(float, four[0]);
}

template <Format kFormat>
void prepare_integers(const float* x, int groups, Prepared prepared, int token) {
  constexpr Sums kSums = sums_of(kFormat);
  constexpr float kRange = has_words(kFormat) ? 32767 : 127;
  static_assert(sizeof(Rounded<kSums.pairs>) <= prepared_bytes(kFormat, kSlab));
  for (int first = 0; first < groups; first += kSlab) {
    Rounded<kSums.pairs>* out = rounded_slab<kSums.pairs>(prepared, first / kSlab, token);
    const int count = least(kSlab, groups - first);
    // The scales come first, so that the groups' long chains overlap, and they share their divisions.
    float peaks[kLanes] = {}, scales[kLanes], inverses[kLanes];
    for (int g = 0; !kSums.by_slab && g < count; g++) peaks[g] = largest_magnitude<kGroup>(x + g * kGroup);
    const Lanes top = max(1e-30f, kSums.by_slab ? largest_magnitude<kSlab * kGroup>(x) : load(peaks));
    store(scales, top / kRange);  // NaN or infinite if a value is, which then reaches the output
    store(inverses, kRange / top);
    for (int g = 0; g < count; g++, x += kGroup) {
      Ints whole[2 * kParts];
      UNROLLED for (int i = 0; i < 2 * kParts; i++) whole[i] =
          nearest_integers(read<Floats>(x + i * kWidth) * inverses[g]);
      if constexpr (kSums.pairs) {
        store_pairs(out->values[g], whole);
      } else {
        store_quads(out->values[g], whole);
      }
      out->scales[g] = scales[g];
      UNROLLED for (int run = 0; run < kSums.runs; run++) {
        const FourInts sums =
            fold_quads<2 * kParts / kSums.runs>(whole + run * kParts, [](auto a, auto b) { return a + b; });
        const int32_t front = sums[0] + sums[1], back = sums[2] + sums[3];
        constexpr int kMinus = -offset_of(kFormat);
        if (kSums.starts)
          out->starts[run][g] = kSums.pairs ? kMinus * (front + back) : start_quads(kMinus * front, kMinus * back);
        if (kSums.mins && kSums.by_slab) out->whole_sums[g] = front + back;
        if (kSums.mins && !kSums.by_slab) out->sums[g] = (front + back) * scales[g];
      }
      if constexpr (kSums.crossed) {
        using Longs = uint64_t __attribute__((vector_size(sizeof(Ints))));
        UNROLLED for (int i = 0; i < 2 * kParts; i++) whole[i] *= Ints(Longs(whole[i]) >> 32);
        const FourInts neighbours = fold_quads<2 * kParts>(whole, [](auto a, auto b) { return a + b; });
        out->starts[1][g] = out->starts[0][g] - neighbours[0] - neighbours[2];
      }
    }
  }
}

}  // namespace
}  // namespace baton
