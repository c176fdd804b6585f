// Products with integer weights. A token's activations are rounded to integers, with a scale for each group.
// Then each output is, for one run of columns after another,
//
//   sum = fma(float(exact integer dot product) * the activations' scale, the weights' scale, sum)
//
// and after each group, if the format has mins, sum = fma(the activations' sum, min, sum).
// Everything else here only arranges that work, and so cannot change a bit.
#pragma once

#include "kernels/matmul_decode.h"
#include "kernels/matmul_task.h"

namespace baton {
namespace {

// Prepared activations are [slab][token][group] of these, so a kernel finds every token at a fixed distance.
template <bool kPairs>
struct Rounded {
  alignas(4) char values[kGroup * (kPairs ? 2 : 1)];
  float scale, sum;
  int32_t starts[2];  // for each run, minus the offset times the values' sum
};

template <bool kPairs>
INLINE Rounded<kPairs>* rounded_slab(Prepared prepared, int slab, int token) {
  return reinterpret_cast<Rounded<kPairs>*>(prepared.data) + (size_t(slab) * prepared.tokens + token) * kSlab;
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
INLINE float largest_magnitude(const float* group) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Ints bits[2 * kParts];
  UNROLLED for (int i = 0; i < 2 * kParts; i++) bits[i] = read<Ints>(group + i * kWidth) & 0x7fffffff;
  FourInts four = fold_quads<2 * kParts>(bits, larger);
  four = larger(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
  four = larger(four, __builtin_shufflevector(four, four, 1, 0, 3, 2));
  return __builtin_bit_cast(float, four[0]);
}

template <Format kFormat>
void prepare_integers(const float* x, int groups, Prepared prepared, int token) {
  constexpr Sums kSums = sums_of(kFormat);
  constexpr float kRange = has_words(kFormat) ? 32767 : 127;
  static_assert(kSlab * sizeof(Rounded<kSums.pairs>) <= prepared_bytes(kFormat, kSlab));
  for (int first = 0; first < groups; first += kSlab) {
    Rounded<kSums.pairs>* out = rounded_slab<kSums.pairs>(prepared, first / kSlab, token);
    const int count = least(kSlab, groups - first);
    // The scales come first, so that the groups' long chains overlap, and they share their divisions.
    float peaks[kLanes] = {}, scales[kLanes], inverses[kLanes];
    for (int g = 0; g < count; g++) peaks[g] = largest_magnitude(x + g * kGroup);
    const Lanes top = max(1e-30f, load(peaks));
    store(scales, top / kRange);  // NaN or infinite if a value is, which then reaches the output
    store(inverses, kRange / top);
    for (int g = 0; g < count; g++, x += kGroup, out++) {
      Ints whole[2 * kParts];
      UNROLLED for (int i = 0; i < 2 * kParts; i++) whole[i] =
          nearest_integers(read<Floats>(x + i * kWidth) * inverses[g]);
      if constexpr (kSums.pairs) {
        store_pairs(out->values, whole);
      } else {
        store_quads(out->values, whole);
      }
      out->scale = scales[g];
      UNROLLED for (int run = 0; run < kSums.runs; run++) {
        const FourInts sums =
            fold_quads<2 * kParts / kSums.runs>(whole + run * kParts, [](auto a, auto b) { return a + b; });
        const int32_t front = sums[0] + sums[1], back = sums[2] + sums[3];
        constexpr int kMinus = -offset_of(kFormat);
        if (kSums.starts)
          out->starts[run] = kSums.pairs ? kMinus * (front + back) : start_quads(kMinus * front, kMinus * back);
        if (kSums.mins) out->sum = (front + back) * scales[g];
      }
    }
  }
}

constexpr int steps_of(Sums sums) { return sums.pairs ? kGroup / 2 : kGroup / 4; }

// Adds group `g` of a slab, which is `kWide` registers wide, for `kTokens` tokens.
template <Sums kSums, int kTokens, int kWide, class Source>
INLINE void add_group(const Source& slab, int g, const Rounded<kSums.pairs>* x, Floats (*sums)[kWide]) {
  constexpr int kSteps = steps_of(kSums) / kSums.runs;
  UNROLLED for (int run = 0; run < kSums.runs; run++) {
    Ints dots[kTokens][kWide];
    UNROLLED for (int t = 0; t < kTokens; t++) {
      UNROLLED for (int i = 0; i < kWide; i++) dots[t][i] = Ints{} + (kSums.starts ? x[t * kSlab].starts[run] : 0);
    }
    UNROLLED for (int step = run * kSteps; step < (run + 1) * kSteps; step++) {
      Ints weights[kWide];
      UNROLLED for (int i = 0; i < kWide; i++) weights[i] = slab.weights(g, step, i);
      UNROLLED for (int t = 0; t < kTokens; t++) {
        const char* four = x[t * kSlab].values + step * 4;
        UNROLLED for (int i = 0; i < kWide; i++) {
          dots[t][i] = kSums.pairs ? dot_pairs(dots[t][i], weights[i], reinterpret_cast<const int16_t*>(four))
                                   : dot_quads(dots[t][i], weights[i], reinterpret_cast<const int8_t*>(four));
        }
      }
    }
    Floats scales[kWide], mins[kWide];
    UNROLLED for (int i = 0; i < kWide; i++) {
      scales[i] = slab.scale(g, run, i);
      if constexpr (kSums.mins) mins[i] = slab.min(g, i);
    }
    UNROLLED for (int t = 0; t < kTokens; t++) {
      const float scale = x[t * kSlab].scale, total = kSums.mins ? x[t * kSlab].sum : 0;
      UNROLLED for (int i = 0; i < kWide; i++) {
        const Floats dot = to_floats(kSums.pairs ? dots[t][i] : finish_quads(dots[t][i]));
        Floats sum = multiply_add(dot * scale, scales[i], sums[t][i]);
        if constexpr (kSums.mins) sum = multiply_add(total - Floats{}, mins[i], sum);
        sums[t][i] = sum;
      }
    }
  }
}

// A few tokens decode the weights as they go, and their speed is the memory's.
constexpr int kFewTokens = least(4, kTileTokens);

template <Format kFormat, int kTokens>
__attribute__((noinline)) void multiply_few(const ProductTask& task, int panels, Floats (*sums)[kFewTokens][kParts]) {
  constexpr Sums kSums = sums_of(kFormat);
  constexpr size_t kShare = slab_bytes(kFormat) / kSlab;
  const size_t panel_size = panel_bytes(kFormat, task.groups);
  const char* const data = task.panels;
  for (int first = 0; first < task.groups; first += kSlab) {
    const size_t offset = first / kSlab * slab_bytes(kFormat);
    const Slab<kFormat> slabs[] = {Slab<kFormat>(data + offset),
                                   Slab<kFormat>(data + (panels - 1) * panel_size + offset)};
    const auto* x = rounded_slab<kSums.pairs>(task.prepared, first / kSlab, task.first_token);
    const int count = least(kSlab, task.groups - first);
#pragma GCC unroll 1
    for (int g = 0; g < count; g++, x++) {
#pragma GCC unroll 1
      for (int panel = 0; panel < panels; panel++) {
        asm("" : "+r"(x));  // or GCC loads the activations once for both panels, and spills them
        prefetch_ahead<kShare>(data + panel * panel_size, panel_size, offset + g * kShare);
        add_group<kSums, kTokens>(slabs[panel], g, x, sums[panel]);
      }
    }
  }
}

// More tokens decode a slab once into one of these, which stays in the first-level cache.
constexpr int kTileWidth = kTilePanels * kParts;

template <Sums kSums>
struct Tile {
  struct {
    Ints weights[steps_of(kSums)][kTileWidth];
    Floats scales[kSums.runs + kSums.mins][kTileWidth];
  } groups[kSlab];

  INLINE Ints weights(int g, int step, int i) const { return groups[g].weights[step][i]; }
  INLINE Floats scale(int g, int run, int i) const { return groups[g].scales[run][i]; }
  INLINE Floats min(int g, int i) const { return groups[g].scales[kSums.runs][i]; }
};

template <Format kFormat, Sums kSums = sums_of(kFormat)>
__attribute__((noinline)) void decode_slab(const char* data, int count, Tile<kSums>& __restrict tile, int panel) {
  constexpr int kSteps = steps_of(kSums);
  const Slab<kFormat> slab(data);
#pragma GCC unroll 1
  for (int g = 0; g < count; g++) {
    auto& out = tile.groups[g];
    EACH_PART {
      const int at = panel * kParts + i;
      UNROLLED for (int step = 0; step < kSteps; step++) out.weights[step][at] = slab.weights(g, step, i);
      UNROLLED for (int run = 0; run < kSums.runs; run++) out.scales[run][at] = slab.scale(g, run, i);
      if constexpr (kSums.mins) out.scales[kSums.runs][at] = slab.min(g, i);
    }
  }
}

// The passes over a tile share the fetching of the slabs that come next, three lines with each group.
struct Upcoming {
  const char* at[kTilePanels];
  size_t step;
};

template <Sums kSums, int kTokens>
__attribute__((noinline)) void add_tile(const Tile<kSums>& tile, int count, const Rounded<kSums.pairs>* x,
                                        Floats (*sums)[kTileWidth], const Upcoming& upcoming, size_t ahead) {
  // Where the sums do not fit beside the dot products, they are better left in memory than spilled.
  constexpr bool kHeld = (2 * kTokens + 2) * kTileWidth + 2 <= kRegisters;
  Floats held[kTokens][kTileWidth];
  UNROLLED for (int at = 0; kHeld && at < kTokens * kTileWidth; at++) held[at / kTileWidth][at % kTileWidth] =
      sums[at / kTileWidth][at % kTileWidth];
  const Upcoming next = upcoming;
#pragma GCC unroll 1
  for (int g = 0; g < count; g++) {
    UNROLLED for (int line = 0; line < 3; line++, ahead += next.step) {
      UNROLLED for (int panel = 0; panel < kTilePanels; panel++) __builtin_prefetch(next.at[panel] + ahead);
    }
    add_group<kSums, kTokens>(tile, g, x + g, kHeld ? held : sums);
    if constexpr (!kHeld) asm("" ::: "memory");
  }
  UNROLLED for (int at = 0; kHeld && at < kTokens * kTileWidth; at++) sums[at / kTileWidth][at % kTileWidth] =
      held[at / kTileWidth][at % kTileWidth];
}

template <Format kFormat>
void multiply_many(const ProductTask& task, const char* data, int panels, Floats (*sums)[kTileWidth]) {
  constexpr Sums kSums = sums_of(kFormat);
  const size_t panel_size = panel_bytes(kFormat, task.groups);
  const int passes = (task.tokens + kTileTokens - 1) / kTileTokens, each = task.tokens / passes;
  const int longer = task.tokens % passes;
  Tile<kSums> tile;
  Upcoming upcoming{.step = least<size_t>(64, slab_bytes(kFormat) / (3 * kSlab * passes) + 1)};
  __builtin_memset(sums, 0, task.tokens * sizeof *sums);
  for (int first = 0; first < task.groups; first += kSlab, data += slab_bytes(kFormat)) {
    const int count = least(kSlab, task.groups - first);
    for (int panel = 0; panel < kTilePanels; panel++) {
      const char* slab = data + least(panel, panels - 1) * panel_size;  // a missing panel's sums are dropped
      decode_slab<kFormat>(slab, count, tile, panel);
      upcoming.at[panel] = first + kSlab < task.groups
                               ? slab + slab_bytes(kFormat)
                               : slab + panel_bytes(kFormat, count) + (kTilePanels - 1) * panel_size;
    }
    const auto* x = rounded_slab<kSums.pairs>(task.prepared, first / kSlab, task.first_token);
    for (int pass = 0, token = 0; pass < passes; pass++) {
      const int tokens = each + (pass < longer);
      with_count<kTileTokens>(tokens, [&](auto n) {
        // Passes are nearly equal, so none is shorter than half of what `multiply_few` leaves.
        if constexpr (2 * n.value >= kTileTokens) {
          add_tile<kSums, n.value>(tile, count, x + token * kSlab, sums + token, upcoming,
                                   pass * 3 * kSlab * upcoming.step);
        }
      });
      token += tokens;
    }
  }
}

template <Format kFormat>
void multiply_integers(const ProductTask& task) {
  const size_t panel_size = panel_bytes(kFormat, task.groups);
  const int panels = (task.rows + kLanes - 1) / kLanes;
  if (task.tokens <= kFewTokens) {
    Floats sums[2][kFewTokens][kParts];
    UNROLLED for (int at = 0; at < 2 * kFewTokens; at++) EACH_PART sums[at % 2][at / 2][i] = Floats{};
    with_count<kFewTokens>(task.tokens, [&](auto n) { multiply_few<kFormat, n.value>(task, panels, sums); });
    for (int t = 0; t < task.tokens; t++) {
      for (int panel = 0; panel < panels; panel++) write_out(task, t, panel, LANEWISE(sums[panel][t][i]));
    }
    return;
  }
  for (int first = 0; first < panels; first += kTilePanels) {
    Floats sums[kProductTokens][kTileWidth];
    const int count = least(kTilePanels, panels - first);
    multiply_many<kFormat>(task, task.panels + first * panel_size, count, sums);
    for (int t = 0; t < task.tokens; t++) {
      for (int panel = 0; panel < count; panel++)
        write_out(task, t, first + panel, LANEWISE(sums[t][panel * kParts + i]));
    }
  }
}

}  // namespace
}  // namespace baton
