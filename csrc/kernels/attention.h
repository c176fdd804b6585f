// Paged attention as two small matmuls a tile of positions, with a running softmax between them.
//
// Tiles are aligned to absolute positions, and a position that a row may not see gets weight exactly 0.
// So a row's result does not depend on which other rows share its task.
#pragma once

#include "kernels/activations.h"

namespace baton {
namespace {

constexpr int kTile = 128, kTilePages = kTile / kPageTokens;
constexpr int kBlockSums = kParts == 1 ? 24 : kFloatRows;  // of 16 lanes each, in the registers together

struct Positions {
  int begin, end;
};

// sums[r][c] += factors[r * stride] * the 16 halves at column(c). Whichever side takes fewer registers is held.
template <int kRows, int kColumns, class Column>
INLINE void add_outer_product(Lanes (&sums)[kRows][kColumns], const float* factors, int stride, Column column) {
  constexpr int kHeld = kColumns * kParts <= kRows ? kColumns : 1;
  UNROLLED for (int first = 0; first < kColumns; first += kHeld) {
    Lanes held[kHeld];
    UNROLLED for (int c = 0; c < kHeld; c++) held[c] = load(column(first + c));
    UNROLLED for (int r = 0; r < kRows; r++) {
      UNROLLED for (int c = 0; c < kHeld; c++) sums[r][first + c] =
          fma(held[c], factors[r * stride], sums[r][first + c]);
    }
  }
}

class Attention {
 public:
  explicit Attention(const AttentionTask& task) : task_(task), width_(padded(task.size)) {}

  void run() {
    const int rows = task_.tokens * task_.heads;
    for (int row = 0; row < rows; row++) {
      for (int at = 0; at < width_; at += kLanes) store(sums(row) + at, 0.0f);
      store(total(row), 0.0f);
      peak(row) = -1e30f;
    }
    const Positions all{seen_by(0).begin, seen_by(rows - 1).end};
    for (int tile = all.begin / kTile * kTile; tile < all.end; tile += kTile) {
      find_pages(tile, all);
      for (int row = 0, blocks = (rows + kFloatRows - 1) / kFloatRows; blocks > 0; blocks--) {
        const int count = (rows - row) / blocks;
        with_count<kFloatRows>(count, [&](auto n) { add_tile<n.value>(row, tile, row == 0, blocks == 1); });
        row += count;
      }
    }
  }

 private:
  float* sums(int row) const { return task_.sums + row * attention_row_floats(task_.size); }
  float* total(int row) const { return sums(row) + width_; }
  float& peak(int row) const { return total(row)[kLanes]; }

  // The pages of a tile, and those that are likely to be read after them.
  void find_pages(int tile, Positions all) {
    const int first = tile / kPageTokens, last = (all.end - 1) / kPageTokens;
    const PageRange later = first + kTilePages <= last ? PageRange{task_.pages, first + kTilePages, last} : task_.later;
    for (int i = 0; i < kTilePages; i++) {
      pages_[i] = page_at(task_.pages, least(first + i, last));
      later_[i] = page_at(later.pages, least(later.first + i, later.last));
    }
  }

  Positions seen_by(int row) const {
    const int end = task_.position + row / task_.heads + 1;
    return {most(task_.begin, end - task_.window), least(end, task_.end)};
  }

  // The first rows fetch the later keys, and the last rows the later values, so that memory is never idle for long.
  template <int kRows>
  void add_tile(int row, int tile, bool fetch_keys, bool fetch_values) {
    constexpr int kSideBySide = least(4, kBlockSums / kRows);  // few rows take more columns, to hide latency
    const Positions span{most(tile, seen_by(row).begin), least(tile + kTile, seen_by(row + kRows - 1).end)};
    if (span.begin >= span.end) return;
    const int first_page = span.begin / kPageTokens, end_page = (span.end - 1) / kPageTokens + 1;
    alignas(64) float scores[kRows][kTile];
    for (int page = first_page; page < end_page; page += kSideBySide) {
      with_count<kSideBySide>(end_page - page, [&](auto pages) {
        if (fetch_keys) {
          score<kRows, pages.value, true>(row, page % kTilePages, scores);
        } else {
          score<kRows, pages.value, false>(row, page % kTilePages, scores);
        }
      });
    }
    float decay[kRows];
    weigh<kRows>(row, tile, {first_page * kPageTokens, end_page * kPageTokens}, scores, decay);
    for (int at = 0; at < width_; at += kSideBySide * kLanes) {
      with_count<kSideBySide>((width_ - at) / kLanes, [&](auto slices) {
        if (fetch_values) {
          mix<kRows, slices.value, true>(row, at, span, scores, decay);
        } else {
          mix<kRows, slices.value, false>(row, at, span, scores, decay);
        }
      });
    }
  }

  template <int kRows, int kPages, bool kFetch>
  __attribute__((noinline)) void score(int row, int page, float (*scores)[kTile]) const {
    const int size = task_.size;
    const float* queries = task_.queries + row * kQueryStride;
    const Half *key[kPages], *next[kPages];
    Lanes dots[kRows][kPages];
    UNROLLED for (int p = 0; p < kPages; p++) {
      key[p] = pages_[page + p];
      if constexpr (kFetch) next[p] = later_[page + p];
      UNROLLED for (int r = 0; r < kRows; r++) dots[r][p] = 0.0f;
    }
    for (int pair = 0; pair < size; pair += 2) {
      UNROLLED for (int p = 0; kFetch && p < kPages; p++) { __builtin_prefetch(next[p] + pair * kLanes, 0, 2); }
      UNROLLED for (int half = 0; half < 2; half++) {
        add_outer_product(dots, queries + pair + half, kQueryStride,
                          [&](int p) { return key[p] + (pair + half) * kLanes; });
      }
    }
    UNROLLED for (int r = 0; r < kRows; r++) {
      UNROLLED for (int p = 0; p < kPages; p++) store(scores[r] + (page + p) * kPageTokens, dots[r][p]);
    }
  }

  // Turns scores into weights, and says how much each row's earlier sums shrink.
  template <int kRows>
  __attribute__((noinline)) void weigh(int row, int tile, Positions span, float (*scores)[kTile], float* decay) {
    const int begin = span.begin - tile, end = span.end - tile;
    float old_peaks[kLanes] = {}, peaks[kLanes] = {}, decays[kLanes];
    const bool masked = span.begin < seen_by(row + kRows - 1).begin || span.end > seen_by(row).end;
    for (int r = 0; r < kRows; r++) {
      for (int at = begin; task_.soft_cap && at < end; at += kLanes) {
        store(scores[r] + at, capped(load(scores[r] + at), task_.soft_cap));
      }
      if (masked) mask(scores[r], begin, end, seen_by(row + r).begin - tile, seen_by(row + r).end - tile);
      Lanes highest = old_peaks[r] = peak(row + r);
      for (int at = begin; at < end; at += kLanes) highest = max(highest, load(scores[r] + at));
      peak(row + r) = peaks[r] = max_of(highest);
    }
    store(decays, exp2(load(old_peaks) - load(peaks)));
    for (int r = 0; r < kRows; r++) {
      Lanes sum = load(total(row + r)) * (decay[r] = decays[r]);
      const Lanes highest = peaks[r];
      for (int at = begin; at < end; at += kLanes) {
        const Lanes weights = exp2(load(scores[r] + at) - highest);
        store(scores[r] + at, weights);
        sum = sum + weights;
      }
      store(total(row + r), sum);
    }
  }

  // By selection: the unused tail of a page may hold anything, NaN too.
  static void mask(float* scores, int begin, int end, int keep_begin, int keep_end) {
    for (int at = begin; at < end; at += kLanes) {
      if (at >= keep_begin && at + kLanes <= keep_end) continue;
      const Lanes kept = if_less(lane_numbers(), float(keep_end - at), load(scores + at), -kInfinity);
      store(scores + at, if_less(lane_numbers(), float(keep_begin - at), -kInfinity, kept));
    }
  }

  template <int kRows, int kSlices, bool kFetch>
  __attribute__((noinline)) void mix(int row, int at, Positions span, float (*weights)[kTile], const float* decay) {
    const int width = width_;
    Lanes mixed[kRows][kSlices];
    UNROLLED for (int r = 0; r < kRows; r++) {
      UNROLLED for (int s = 0; s < kSlices; s++) mixed[r][s] = load(sums(row + r) + at + s * kLanes) * decay[r];
    }
    for (unsigned position = span.begin; position < unsigned(span.end);) {
      const unsigned count = least(span.end - position, kPageTokens - position % kPageTokens);
      const size_t offset = task_.size * kPageTokens + position % kPageTokens * width + at;
      const unsigned page = position / kPageTokens % kTilePages;
      const Half* value = pages_[page] + offset;
      const ptrdiff_t ahead = later_[page] - pages_[page];
      const float* weight = weights[0] + position % kTile;
      for (const float* stop = weight + count; weight < stop; weight++, value += width) {
        UNROLLED for (int s = 0; kFetch && s < kSlices; s += 2) __builtin_prefetch(value + ahead + s * kLanes, 0, 2);
        add_outer_product(mixed, weight, kTile, [&](int s) { return value + s * kLanes; });
      }
      position += count;
    }
    UNROLLED for (int r = 0; r < kRows; r++) {
      UNROLLED for (int s = 0; s < kSlices; s++) store(sums(row + r) + at + s * kLanes, mixed[r][s]);
    }
  }

  const AttentionTask task_;
  const int width_;
  const Half *pages_[kTilePages], *later_[kTilePages];
};

void attend(const AttentionTask& task) { Attention(task).run(); }

void merge_attention(const float* later, int size, float* sums) {
  const int peak = padded(size) + kLanes;
  const float highest = most(sums[peak], later[peak]);
  const Lanes old_share = exp2(sums[peak] - highest), new_share = exp2(later[peak] - highest);
  for (int at = 0; at < peak; at += kLanes) {
    store(sums + at, fma(load(later + at), new_share, load(sums + at) * old_share));
  }
  sums[peak] = highest;
}

void finish_attention(const float* sums, int size, const float* sink, float* out) {
  Lanes total = sum_of(load(sums + padded(size)));
  if (sink) total = total + exp2(min(126.0f, *sink - sums[padded(size) + kLanes]));
  const Lanes inverse = 1.0f / total;
  for (int at = 0; at < size; at += kLanes) store(out + at, load(sums + at) * inverse, size - at);
}

}  // namespace
}  // namespace baton
