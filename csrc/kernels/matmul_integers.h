// Products with integer weights. A token's activations are rounded to integers, with a scale for each group.
// Then each output is, for one run of columns after another,
//
//   sum = fma(float(exact integer dot product) * the activations' scale, the weights' scale, sum)
//
// and after each group, if the format has mins, sum = fma(the activations' sum, min, sum).
// Everything else here only arranges that work, and so cannot change a bit.
#pragma once

#include "kernels/matmul_prepare.h"
#include "kernels/matmul_task.h"

namespace baton {
namespace {

constexpr int steps_of(Sums sums) { return sums.pairs ? kGroup / 2 : kGroup / 4; }

INLINE Ints repeated(const char* four) { return Ints{} + read<int32_t>(four); }

// The integer dot products of one run of group `g`, which is `kWide` registers wide, for `kTokens` tokens.
template <Sums kSums, int kTokens, int kWide, class Source>
INLINE void plain_dots(const Source& slab, int g, int run, const Rounded<kSums.pairs>* x,
                       Ints (&dots)[kTokens][kWide]) {
  constexpr int kSteps = steps_of(kSums) / kSums.runs;
  UNROLLED for (int t = 0; t < kTokens; t++) {
    UNROLLED for (int i = 0; i < kWide; i++) dots[t][i] = Ints{} + (kSums.starts ? x[t * kSlab].starts[run] : 0);
  }
  UNROLLED for (int step = 0; step < kSteps; step++) {
    Ints weights[kWide];
    UNROLLED for (int i = 0; i < kWide; i++) weights[i] = slab.weights(g, run * kSteps + step, i);
    UNROLLED for (int t = 0; t < kTokens; t++) {
      const char* four = x[t * kSlab].values + (run * kSteps + step) * 4;
      UNROLLED for (int i = 0; i < kWide; i++) {
        dots[t][i] = kSums.pairs ? dot_pairs(dots[t][i], weights[i], repeated(four))
                                 : dot_quads(dots[t][i], weights[i], reinterpret_cast<const int8_t*>(four));
      }
    }
  }
}

// The same integers with half the multiplications, by Winograd's w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1.
// The last two terms are summed beforehand: the weights' in the tile, and the activations' in their start.
template <int kTokens, int kWide, class Source>
INLINE void cross_dots(const Source& tile, int g, const Rounded<true>* x, Ints (&dots)[kTokens][kWide]) {
  UNROLLED for (int t = 0; t < kTokens; t++) {
    UNROLLED for (int i = 0; i < kWide; i++) dots[t][i] = x[t * kSlab].starts[1] - tile.weights(g, kGroup / 2, i);
  }
  UNROLLED for (int q = 0; q < kGroup / 4; q++) {
    Shorts even[kWide], odd[kWide];
    UNROLLED for (int i = 0; i < kWide; i++) {
      even[i] = Shorts(tile.weights(g, 2 * q, i));
      odd[i] = Shorts(tile.weights(g, 2 * q + 1, i));
    }
    UNROLLED for (int t = 0; t < kTokens; t++) {
      const char* quad = x[t * kSlab].values + 8 * q;
      UNROLLED for (int i = 0; i < kWide; i++) {
        dots[t][i] =
            dot_pairs(dots[t][i], Ints(even[i] + Shorts(repeated(quad + 4))), Ints(odd[i] + Shorts(repeated(quad))));
      }
    }
  }
}

template <Sums kSums, int kTokens, bool kCrossed = false, int kWide, class Source>
INLINE void add_group(const Source& slab, int g, const Rounded<kSums.pairs>* x, Floats (*sums)[kWide]) {
  UNROLLED for (int run = 0; run < kSums.runs; run++) {
    Ints dots[kTokens][kWide];
    if constexpr (kCrossed) {
      cross_dots(slab, g, x, dots);
    } else {
      plain_dots<kSums>(slab, g, run, x, dots);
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

// A group of one panel, or of two side by side.
template <Format kFormat>
struct Undecoded {
  static constexpr size_t kShare = slab_bytes(kFormat) / kSlab;  // of a slab, for each group

  const Slab<kFormat>* slabs;
  const char* groups[2];
  size_t ahead;

  // Later lines are asked for one at a time: a burst of prefetches stalls the loads behind it.
  INLINE Ints weights(int, int step, int i) const {
    constexpr int kLines = (kShare + 63) / 64, kSteps = steps_of(sums_of(kFormat));
    UNROLLED for (int line = 0; line < kLines; line++) {
      if (i % kParts == 0 && line * kSteps / kLines == step) __builtin_prefetch(groups[i / kParts] + ahead + line * 64);
    }
    return slabs->weights(groups[i / kParts], step, i % kParts);
  }

  INLINE Floats scale(int g, int run, int i) const {
    return slabs[i / kParts].scale(groups[i / kParts], g, run, i % kParts);
  }
  INLINE Floats min(int g, int i) const { return slabs[i / kParts].min(groups[i / kParts], g, i % kParts); }
};

template <Format kFormat, int kTokens, int kPanels>
__attribute__((noinline)) void multiply_few(const ProductTask& task, int panel) {
  constexpr Sums kSums = sums_of(kFormat);
  Floats sums[kTokens][kPanels * kParts] = {};
  for (int first = 0; first < task.groups; first += kSlab) {
    const size_t offset = first / kSlab * slab_bytes(kFormat);
    const Slab<kFormat> slabs[] = {Slab<kFormat>(task.weights[panel] + offset),
                                   Slab<kFormat>(task.weights[1] + offset)};
    Undecoded<kFormat> source{slabs, {slabs[0].group(0), slabs[1].group(0)}, kAhead - header_bytes(kFormat) / 2};
    const auto* x = rounded_slab<kSums.pairs>(task.prepared, first / kSlab, task.first_token);
    const int count = least(kSlab, task.groups - first);
#pragma GCC unroll 1
    for (int g = 0; g < count; g++, source.ahead += header_bytes(kFormat) / kSlab) {
      UNROLLED for (int p = 0; p < kPanels; p++) asm("" : "+r"(source.groups[p]));  // or each word gets a register
      add_group<kSums, kTokens>(source, g, x + g, sums);
      UNROLLED for (int p = 0; p < kPanels; p++) source.groups[p] += group_bytes(kFormat);
    }
  }
  float results[kPanels * kTokens * kLanes];
  UNROLLED for (int at = 0; at < kPanels * kTokens; at++) {
    store(results + at * kLanes, LANEWISE(sums[at % kTokens][at / kTokens * kParts + i]));
  }
  write_panels(task, 0, kTokens, panel, kPanels, results);
}

// More tokens decode a slab once into one of these, which stays in the first-level cache.
constexpr int kTileWidth = kTilePanels * kParts;

template <Sums kSums>
struct Tile {
  struct {
    Ints weights[steps_of(kSums) + kSums.crossed][kTileWidth];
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
      UNROLLED for (int step = 0; step < kSteps; step++) out.weights[step][at] = slab.weights(slab.group(g), step, i);
      if constexpr (kSums.crossed) {
        Ints own = {};
        UNROLLED for (int step = 0; step < kSteps; step += 2) own =
            dot_pairs(own, out.weights[step][at], out.weights[step + 1][at]);
        out.weights[kSteps][at] = own;
      }
      UNROLLED for (int run = 0; run < kSums.runs; run++) out.scales[run][at] = slab.scale(slab.group(g), g, run, i);
      if constexpr (kSums.mins) out.scales[kSums.runs][at] = slab.min(slab.group(g), g, i);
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
    add_group<kSums, kTokens, kSums.crossed>(tile, g, x + g, kHeld ? held : sums);
    if constexpr (!kHeld) asm("" ::: "memory");
  }
  UNROLLED for (int at = 0; kHeld && at < kTokens * kTileWidth; at++) sums[at / kTileWidth][at % kTileWidth] =
      held[at / kTileWidth][at % kTileWidth];
}

template <Format kFormat>
void multiply_many(const ProductTask& task, int panel) {
  constexpr Sums kSums = sums_of(kFormat);
  constexpr int kTokens = kSums.crossed ? kFewTokens : kTileTokens;  // crossing takes four registers more
  const int passes = (task.tokens + kTokens - 1) / kTokens, each = task.tokens / passes;
  const int longer = task.tokens % passes;
  Tile<kSums> tile;
  Upcoming upcoming{.step = least<size_t>(64, slab_bytes(kFormat) / (3 * kSlab * passes) + 1)};
  Floats sums[kProductTokens][kTileWidth];
  __builtin_memset(sums, 0, task.tokens * sizeof *sums);
  for (int first = 0; first < task.groups; first += kSlab) {
    const int count = least(kSlab, task.groups - first);
    for (int p = 0; p < kTilePanels; p++) {
      const char* slab = task.weights[panel + p] + first / kSlab * slab_bytes(kFormat);
      decode_slab<kFormat>(slab, count, tile, p);
      const bool jumps = kTilePanels == 1 && first + kSlab >= task.groups;
      upcoming.at[p] = jumps ? panel_after(task, panel) : slab + panel_bytes(kFormat, count);
    }
    const auto* x = rounded_slab<kSums.pairs>(task.prepared, first / kSlab, task.first_token);
    for (int pass = 0, token = 0; pass < passes; pass++) {
      const int tokens = each + (pass < longer);
      with_count<kTokens>(tokens, [&](auto n) {
        // Passes are nearly equal, so none is shorter than this.
        if constexpr (2 * n.value >= kTokens) {
          add_tile<kSums, n.value>(tile, count, x + token * kSlab, sums + token, upcoming,
                                   pass * 3 * kSlab * upcoming.step);
        }
      });
      token += tokens;
    }
  }
  for (int t = 0; t < task.tokens; t++) {
    for (int p = 0; p < least(kTilePanels, task.panels); p++)
      write_out(task, t, panel + p, LANEWISE(sums[t][p * kParts + i]));
  }
}

template <Format kFormat>
void multiply_integers(const ProductTask& task) {
  if (task.tokens > kFewTokens) {
    for (int panel = 0; panel < task.panels; panel += kTilePanels) multiply_many<kFormat>(task, panel);
    return;
  }
  with_count<kFewTokens>(task.tokens, [&](auto n) {
    constexpr int kPanels = 4 * n.value * kParts <= kRegisters ? 2 : 1;
    for (int panel = 0; panel < task.panels; panel += kPanels) multiply_few<kFormat, n.value, kPanels>(task, panel);
  });
}

}  // namespace
}  // namespace baton
