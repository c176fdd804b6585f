// The layouts and the table of all kernels but the matrices', which is compiled once for each instruction set.
//
// Every kernel reduces each output in one fixed order, whatever rows it is called with.
#pragma once

#include "formats.h"

namespace baton {

constexpr int kPageTokens = 16;  // positions in a KV page
constexpr int kLargestHead = 1024;

// One head's share of a page is keys Half[size][16], then values Half[16][size rounded up to 16].
static constexpr int padded(int size) { return (size + kLanes - 1) / kLanes * kLanes; }
static constexpr size_t head_halves(int size) { return kPageTokens * (size + padded(size)); }

// Where one head of one sequence keeps its pages: as `table` lists them, or else in a ring of `ring` pages.
struct KVPages {
  Half* first;
  size_t stride;
  const int32_t* table;
  int ring;
};

static inline Half* page_at(const KVPages& pages, int index) {
  return pages.first + (pages.table ? pages.table[index] : index % pages.ring) * pages.stride;
}

// A constant, so that one register addresses all rows, and an odd number of cache lines.
constexpr int kQueryStride = kLargestHead + kLanes;

struct PageRange {
  KVPages pages;
  int first, last;
};

// Attention of consecutive tokens over the positions [begin, end), with all the query heads that share one KV head.
struct AttentionTask {
  int tokens, heads, size;
  int position;  // of the first token
  int window;
  int begin, end;
  float soft_cap;        // of a score, or 0
  const float* queries;  // [tokens][heads][kQueryStride], scaled so that a score is a power of 2
  KVPages pages;
  PageRange later;  // what this thread is likely to read next
  float* sums;      // [tokens][heads][attention_row_floats(size)]
};

// A row's weighted sum of values, its weights' total by lane, and its highest score.
static constexpr size_t attention_row_floats(int size) { return padded(size) + 2 * kLanes; }

constexpr int kMostRank = 1024;

// out[token] += up(down(x[token])). Both matrices are panels of float32.
struct LowRankTask {
  int tokens, columns, rank, rows;
  const float *down, *up;
  size_t down_stride, up_stride;  // from one panel to the next
  const float* const* x;
  float* const* out;
};

constexpr int kLargestKey = 256;

// The gated delta rule of one value head, or of some of its columns, over consecutive tokens.
struct DeltaTask {
  int tokens, key_size, columns;
  const float *queries, *keys, *values;  // the first token's
  const float *write, *forget;
  size_t stride, gate_stride, out_stride;  // from one token to the next
  float forget_bias, rate;
  float* state;  // [columns / 16, rounded up][key_size][16]
  float* out;
};

enum class Activation { kSilu, kGeluTanh, kGelu, kSigmoid, kTanh };

struct Kernels {
  void (*attend)(const AttentionTask&);
  // Adds one row's sums over later positions to its `sums` so far.
  void (*merge_attention)(const float* later, int size, float* sums);
  // `sink`, if given, is the score of a position that has no value.
  void (*finish_attention)(const float* sums, int size, const float* sink, float* out);
  void (*delta_rule)(const DeltaTask&);
  void (*add_low_rank)(const LowRankTask&);
  // Layer norm if there is a bias, RMS norm otherwise.
  void (*normalize)(const float* x, const float* weight, const float* bias, float epsilon, int size, float* out);
  // out = function(x), times `factor` if there is one.
  void (*activate)(Activation, const float* x, const float* factor, int size, float* out);
  // out = g * sigmoid(slope * g) * (u + 1), where g = min(gate, limit) and u is `up` clamped to the limit.
  void (*clamped_swiglu)(const float* gate, const float* up, float limit, float slope, int size, float* out);
  // sums += x * factor
  void (*add_scaled)(const float* x, float factor, int size, float* sums);
  // x = cap * tanh(x / cap)
  void (*soft_cap)(float cap, int size, float* x);
  // sums += x * y
  void (*add_products)(const float* x, const float* y, int size, float* sums);
  // `angles` is cos[size / 2], sin[size / 2].
  void (*rotate)(const float* angles, int size, float* x);
  // Saturates at the largest finite float16.
  void (*to_halves)(const float* x, int size, Half* out);
  bool (*all_finite)(const float* x, int size);
  float (*maximum)(const float* x, int size);
  // out = exp((x - shift) * scale). Returns the sum.
  float (*exponentiate)(const float* x, int size, float shift, float scale, float* out);
  // The first index from `begin` on whose value exceeds `floor`, or `size`.
  int (*next_above)(const float* x, int begin, int size, float floor);
};

}  // namespace baton
