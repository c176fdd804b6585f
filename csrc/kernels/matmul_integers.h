// Products with integer weights. A token's activations are rounded to integers, with a scale for each group.
// Then each output is, for one run of columns after another,
//
//   sum = fma(float(exact integer dot product) * the activations' scale, the weights' scale, sum)
//
// and after each group, if the format has mins, sum = fma(the activations' sum, min, sum).
//
// A K-quant's scales and mins are small integers times two factors, d and e. So its activations have one scale for a
// whole slab, whose dot product with the scaled values, and whose product with the mins, are two exact integers:
//
//   sum = fma(fma(float(dot product), d, float(mins' product) * -e), the activations' scale, sum)
//
// Everything else here only arranges that work, and so cannot change a bit.
#pragma once

#include "kernels/matmul_prepare.h"
#include "kernels/matmul_task.h"

namespace baton {
namespace {

constexpr int steps_of(Sums sums) { return sums.pairs ? kGroup / 2 : kGroup / 4; }

INLINE Ints repeated(const void* four) { return Ints{} + read<int32_t>(four); }

template <bool kFirst, class First, class Second>
INLINE auto& either(First& first, Second& second) {
  if constexpr (kFirst) {
    return first;
  } else {
    return second;
  }
}

// The integer dot products of one run of group `g`, which is `kWide` registers wide, for `kTokens` tokens.
template <Sums kSums, int kTokens, int kWide, class Source>
INLINE void plain_dots(const Source& slab, int g, int run, const Rounded<kSums.pairs>* x,
                       Ints (&dots)[kTokens][kWide]) {
  constexpr int kSteps = steps_of(kSums) / kSums.runs;
  UNROLLED for (int t = 0; t < kTokens; t++) {
    UNROLLED for (int i = 0; i < kWide; i++) dots[t][i] = Ints{} + (kSums.starts ? x[t].starts[run][g] : 0);
  }
  UNROLLED for (int step = 0; step < kSteps; step++) {
    Ints weights[kWide];
    UNROLLED for (int i = 0; i < kWide; i++) weights[i] = slab.weights(g, run * kSteps + step, i);
    UNROLLED for (int t = 0; t < kTokens; t++) {
      const char* four = x[t].values[g] + (run * kSteps + step) * 4;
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
    UNROLLED for (int i = 0; i < kWide; i++) dots[t][i] = x[t].starts[1][g] - tile.weights(g, kGroup / 2, i);
  }
  UNROLLED for (int q = 0; q < kGroup / 4; q++) {
    Shorts even[kWide], odd[kWide];
    UNROLLED for (int i = 0; i < kWide; i++) {
      even[i] = Shorts(tile.weights(g, 2 * q, i));
      odd[i] = Shorts(tile.weights(g, 2 * q + 1, i));
    }
    UNROLLED for (int t = 0; t < kTokens; t++) {
      const char* quad = x[t].values[g] + 8 * q;
      UNROLLED for (int i = 0; i < kWide; i++) {
        dots[t][i] =
            dot_pairs(dots[t][i], Ints(even[i] + Shorts(repeated(quad + 4))), Ints(odd[i] + Shorts(repeated(quad))));
      }
    }
  }
}

template <Sums kSums, int kTokens, bool kCrossed = false, int kWide, class Source, class Register>
INLINE void add_group(const Source& slab, int g, const Rounded<kSums.pairs>* x, Register (*sums)[kWide]) {
  UNROLLED for (int run = 0; run < kSums.runs; run++) {
    Ints dots[kTokens][kWide];
    if constexpr (kCrossed) {
      cross_dots(slab, g, x, dots);
    } else {
      plain_dots<kSums>(slab, g, run, x, dots);
    }
    Register scales[kWide], mins[kWide];
    UNROLLED for (int i = 0; i < kWide; i++) {
      scales[i] = slab.multiplier(g, run, i);
      if constexpr (kSums.mins && !kSums.by_slab) mins[i] = slab.min(g, i);
    }
    UNROLLED for (int t = 0; t < kTokens; t++) {
      if constexpr (kSums.by_slab) {
        UNROLLED for (int i = 0; i < kWide; i++) {
          sums[t][i] = kSums.narrow ? dot_pairs(sums[t][i], dots[t][i], scales[i])
                                    : sums[t][i] + finish_quads(dots[t][i]) * scales[i];
        }
      } else {
        const float scale = x[t].scales[g], total = kSums.mins ? x[t].sums[g] : 0;
        UNROLLED for (int i = 0; i < kWide; i++) {
          const Floats dot = to_floats(kSums.pairs ? dots[t][i] : finish_quads(dots[t][i]));
          Floats sum = multiply_add(dot * scale, scales[i], sums[t][i]);
          if constexpr (kSums.mins) sum = multiply_add(total - Floats{}, mins[i], sum);
          sums[t][i] = sum;
        }
      }
    }
  }
}

// Adds one token's integer dot product with a whole slab to its float sum.
template <bool kMins, int kLift, class Source>
INLINE Floats add_slab(const Source& slab, int i, const Rounded<false>& x, Ints dot, Floats sum) {
  const auto with_sums = [&](int which) __attribute__((always_inline)) {
    Ints product = {};
    UNROLLED for (int k = 0; k < kSlab / 2; k++) {
      product = dot_pairs(product, slab.small_pair(which, k, i), repeated(x.whole_sums + 2 * k));
    }
    return product;
  };
  if constexpr (kLift != 0) dot += with_sums(0) * kLift;
  if constexpr (kMins) {
    const Floats mins = to_floats(with_sums(1)) * slab.factor(1, i);
    return multiply_add(multiply_add(to_floats(dot), slab.factor(0, i), mins), x.scales[0] - Floats{}, sum);
  }
  return multiply_add(to_floats(dot) * slab.factor(0, i), x.scales[0] - Floats{}, sum);
}

// A few tokens decode the weights as they go, and their speed is the memory's.
constexpr int kFewTokens = kParts == 1 ? kTileTokens : least(4, kTileTokens);

// With AVX-512 they ask for lines from further ahead, and only as far in as the second-level cache.
// On Zen 4 a step took a fifth longer with the first-level one.
constexpr size_t kFewAhead = kParts == 1 ? 2 * kAhead : kAhead;
constexpr int kFewLocality = kParts == 1 ? 2 : 3;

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
      if (i % kParts == 0 && line * kSteps / kLines == step) {
        __builtin_prefetch(groups[i / kParts] + ahead + line * 64, 0, kFewLocality);
      }
    }
    return slabs->weights(groups[i / kParts], step, i % kParts);
  }

  INLINE auto multiplier(int g, int run, int i) const {
    return slabs[i / kParts].multiplier(groups[i / kParts], g, run, i % kParts);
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
    Undecoded<kFormat> source{slabs, {slabs[0].group(0), slabs[1].group(0)}, kFewAhead - header_bytes(kFormat) / 2};
    const auto* x = rounded_slab<kSums.pairs>(task.prepared, first / kSlab, task.first_token);
    const int count = least(kSlab, task.groups - first);
    Ints dots[kTokens][kPanels * kParts] = {};
#pragma GCC unroll 1
    for (int g = 0; g < count; g++, source.ahead += header_bytes(kFormat) / kSlab) {
      UNROLLED for (int p = 0; p < kPanels; p++) asm("" : "+r"(source.groups[p]));  // or each word gets a register
      add_group<kSums, kTokens>(source, g, x, either<kSums.by_slab>(dots, sums));
      UNROLLED for (int p = 0; p < kPanels; p++) source.groups[p] += group_bytes(kFormat);
    }
    if constexpr (kSums.by_slab) {
      UNROLLED for (int at = 0; at < kTokens * kPanels * kParts; at++) {
        const int t = at % kTokens, i = at / kTokens;
        sums[t][i] = add_slab<kSums.mins, kSums.lift>(slabs[i / kParts], i % kParts, x[t], dots[t][i], sums[t][i]);
      }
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

// What `add_slab` needs of a header.
struct TileHeader {
  Floats factors[2][kTileWidth];
  Ints pairs[2][kSlab / 2][kTileWidth];

  template <bool kMins, int kLift, class Source>
  INLINE void take(const Source& slab, int panel) {
    EACH_PART {
      const int at = panel * kParts + i;
      UNROLLED for (int which = 0; which < 1 + kMins; which++) factors[which][at] = slab.factor(which, i);
      UNROLLED for (int k = 0; kMins && k < kSlab / 2; k++) {
        if (kLift) pairs[0][k][at] = slab.small_pair(0, k, i);
        pairs[1][k][at] = slab.small_pair(1, k, i);
      }
    }
  }

  INLINE Floats factor(int which, int i) const { return factors[which][i]; }
  INLINE Ints small_pair(int which, int k, int i) const { return pairs[which][k][i]; }
};

template <Sums kSums>
struct Tile {
  struct {
    Ints weights[steps_of(kSums) + kSums.crossed][kTileWidth];
    Floats scales[kSums.runs + (kSums.mins && !kSums.by_slab)][kTileWidth];  // by slab, the bits of integers
  } groups[kSlab];
  TileHeader header;

  INLINE Ints weights(int g, int step, int i) const { return groups[g].weights[step][i]; }
  INLINE Floats min(int g, int i) const { return groups[g].scales[kSums.runs][i]; }
  INLINE auto multiplier(int g, int run, int i) const {
    const Ints whole = Ints(groups[g].scales[run][i]);
    return either<kSums.by_slab>(whole, groups[g].scales[run][i]);
  }
};

template <Format kFormat, Sums kSums = sums_of(kFormat)>
__attribute__((noinline)) void decode_slab(const char* data, int count, Tile<kSums>& __restrict tile, int panel) {
  constexpr int kSteps = steps_of(kSums);
  const Slab<kFormat> slab(data);
  if constexpr (kSums.by_slab) tile.header.template take<kSums.mins, kSums.lift>(slab, panel);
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
      UNROLLED for (int run = 0; run < kSums.runs; run++) {
        out.scales[run][at] = Floats(slab.multiplier(slab.group(g), g, run, i));
      }
      if constexpr (kSums.mins && !kSums.by_slab) out.scales[kSums.runs][at] = slab.min(slab.group(g), g, i);
    }
  }
}

// The passes over a tile share the fetching of the slabs that come next, a few lines with each group.
constexpr int kGroupFetches = kTilePanels == 1 ? 3 : 5;

struct Upcoming {
  const char* at[kTilePanels];
  size_t step;
};

template <Sums kSums, int kTokens>
__attribute__((noinline)) void add_tile(const Tile<kSums>& tile, int count, const Rounded<kSums.pairs>* x,
                                        Floats (*sums)[kTileWidth], const Upcoming& upcoming, size_t ahead) {
  // Where the sums do not fit beside the dot products, they are better left in memory than spilled.
  constexpr bool kHeld = (2 * kTokens + 2) * kTileWidth + 2 <= kRegisters;
  constexpr int kAll = kTokens * kTileWidth;
  Floats held[kTokens][kTileWidth];
  Ints dots[kTokens][kTileWidth];
  UNROLLED for (int at = 0; at < kAll; at++) {
    const int t = at / kTileWidth, i = at % kTileWidth;
    if (kSums.by_slab) dots[t][i] = Ints{};
    if (kHeld && !kSums.by_slab) held[t][i] = sums[t][i];
  }
  const Upcoming next = upcoming;
#pragma GCC unroll 1
  for (int g = 0; g < count; g++) {
    UNROLLED for (int line = 0; line < kGroupFetches; line++, ahead += next.step) {
      UNROLLED for (int panel = 0; panel < kTilePanels; panel++) __builtin_prefetch(next.at[panel] + ahead);
    }
    add_group<kSums, kTokens, kSums.crossed>(tile, g, x, either<kSums.by_slab>(dots, either<kHeld>(held, sums)));
    if constexpr (!kHeld && kSums.by_slab) asm("" : "+m"(dots));
    if constexpr (!kHeld) asm("" ::: "memory");
  }
  UNROLLED for (int at = 0; at < kAll; at++) {
    const int t = at / kTileWidth, i = at % kTileWidth;
    if constexpr (kSums.by_slab) {
      sums[t][i] = add_slab<kSums.mins, kSums.lift>(tile.header, i, x[t], dots[t][i], sums[t][i]);
    } else if constexpr (kHeld) {
      sums[t][i] = held[t][i];
    }
  }
}

template <Format kFormat>
void multiply_many(const ProductTask& task, int panel) {
  constexpr Sums kSums = sums_of(kFormat);
  constexpr int kTokens = kSums.crossed ? kFewTokens : kTileTokens;  // crossing takes four registers more
  const int passes = (task.tokens + kTokens - 1) / kTokens, each = task.tokens / passes;
  const int longer = task.tokens % passes, slabs = (task.groups + kSlab - 1) / kSlab;
  constexpr size_t kFurther = kTilePanels == 1 ? 0 : kAhead;  // a lone panel's stream jumps, so it looks less far
  Tile<kSums> tile;
  Upcoming upcoming{.step = least<size_t>(64, slab_bytes(kFormat) / (kGroupFetches * kSlab * passes) + 1)};
  Floats sums[kProductTokens][kTileWidth];
  __builtin_memset(sums, 0, task.tokens * sizeof *sums);
  for (int first = 0; first < task.groups; first += kSlab) {
    const int count = least(kSlab, task.groups - first);
    for (int p = 0; p < kTilePanels; p++) {
      const char* slab = task.weights[panel + p] + first / kSlab * slab_bytes(kFormat);
      decode_slab<kFormat>(slab, count, tile, p);
      const bool jumps = kTilePanels == 1 && first + kSlab >= task.groups;
      upcoming.at[p] = jumps ? panel_after(task, panel) : slab + panel_bytes(kFormat, count) + kFurther;
    }
    const auto* x = rounded_slab<kSums.pairs>(task.prepared, first / kSlab, task.first_token);
    for (int t = first / kSlab; panel == 0 && t < task.tokens; t += slabs) fetch_output(task, t);
    for (int pass = 0, token = 0; pass < passes; pass++) {
      const int tokens = each + (pass < longer);
      with_count<kTokens>(tokens, [&](auto n) {
        // Passes are nearly equal, so none is shorter than this.
        if constexpr (2 * n.value >= kTokens) {
          add_tile<kSums, n.value>(tile, count, x + token, sums + token, upcoming,
                                   pass * kGroupFetches * kSlab * upcoming.step);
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
