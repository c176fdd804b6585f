// One layer's attention for a whole step: store keys and values, then share the heads among threads.
#pragma once

#include <vector>

#include "batch.h"
#include "kv_cache.h"
#include "machine.h"

namespace baton {

struct AttentionLayer {
  int layer, heads;
  float scale;
  int window;
  std::vector<float> query_norm, key_norm;  // may be empty
  float norm_epsilon;

  // `turns` holds each row's RoPE cosines and sines, or is null. With `outputs_only`, `out` gets
  // only the batch's output rows, though every row is stored.
  void run(Machine&, KVCache&, const Batch&, const float* qkv, const float* turns, bool outputs_only, float* out) const;
};

}  // namespace baton
