// The layouts and the table of all kernels but the matrices', which is compiled once for each instruction set.
//
// Every kernel reduces each output in one fixed order, whatever rows it is called with.
#pragma once

#include "formats.h"

namespace baton {

// Raise this when any result changes by a bit: it is part of an engine's fingerprint.
constexpr int kKernelVersion = 1;

constexpr int kPageTokens = 16;  // positions in a KV page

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

struct Kernels {
  const char* name;
  void (*attend)(const AttentionTask&);
  // Layer norm if there is a bias, RMS norm otherwise.
  void (*normalize)(const float* x, const float* weight, const float* bias, float epsilon, int size, float* out);
  // out = function(x), times `factor` if there is one.
  void (*activate)(Activation, const float* x, const float* factor, int size, float* out);
  // `turns` is cos[size / 2], sin[size / 2].
  void (*rotate)(const float* turns, int size, float* x);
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
