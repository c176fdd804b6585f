// The gated delta rule, token by token. Its usual chunked form would round a prompt otherwise than a reply.
//
// A state's columns never meet, so it is cut into strips of 16. A strip (8 KB for keys of 128) stays in the first-level
// cache while 16 tokens pass, and one sweep over it applies a token, reads its result and recalls the next token's key.
#pragma once

#include "kernels/activations.h"

namespace baton {
namespace {

void scale_to_length(const float* x, int size, float length, float* out) {
  Lanes squares = 0.0f;
  for (int at = 0; at < size; at += kLanes) squares = fma(load(x + at, size - at), load(x + at, size - at), squares);
  const float scale = length / __builtin_sqrtf(sum_of(squares) + 1e-6f);
  for (int at = 0; at < size; at += kLanes) store(out + at, load(x + at, size - at) * scale);
}

// Up to 16 tokens, as every strip needs them.
struct DeltaTokens {
  DeltaTokens(const DeltaTask& task, int first) : count(least(kLanes, task.tokens - first)) {
    for (int t = 0; t < count; t++) {
      const size_t row = first + t;
      scale_to_length(task.queries + row * task.stride, task.key_size, 1 / __builtin_sqrtf(task.key_size), of[t].query);
      scale_to_length(task.keys + row * task.stride, task.key_size, 1, of[t].key);
      strength[t] = task.write[row * task.gate_stride];
      decay[t] = task.forget[row * task.gate_stride];
    }
    store(strength, gated(1.0f, load(strength)));
    const Lanes power = softplus(load(decay) + task.forget_bias) * (task.rate * kLog2E);
    store(decay, if_less(power, -60.0f, 0.0f, exp2(min(0.0f, power))));  // less would make slow subnormal numbers
  }

  int count;
  alignas(64) float strength[kLanes] = {}, decay[kLanes] = {};
  struct {
    float query[kLargestKey], key[kLargestKey], other_cache_sets[kLanes];
  } of[kLanes];
};

// Even and odd rows are summed apart, so that a multiply-add need not wait for the one before it.
INLINE Lanes recall(const float* strip, const float* key, int size) {
  Lanes even = 0.0f, odd = 0.0f;
  for (int row = 0; row < size; row += 2) {
    even = fma(load(strip + row * kLanes), key[row], even);
    odd = fma(load(strip + (row + 1) * kLanes), key[row + 1], odd);
  }
  return even + odd;
}

// Returns the token's result. Unless it is the last, `recalled` becomes what `recall` would give for the next one.
template <bool kLast>
INLINE Lanes sweep(float* strip, const DeltaTokens& tokens, int t, int size, Lanes change, Lanes& recalled) {
  const float *query = tokens.of[t].query, *key = tokens.of[t].key, *next_key = tokens.of[t + !kLast].key;
  const Lanes decay = tokens.decay[t];
  Lanes result[2] = {0.0f, 0.0f}, next[2] = {0.0f, 0.0f};
  for (int pair = 0; pair < size; pair += 2) {
    UNROLLED for (int odd = 0; odd < 2; odd++) {
      const int row = pair + odd;
      const Lanes state = fma(change, key[row], load(strip + row * kLanes) * decay);
      store(strip + row * kLanes, state);
      result[odd] = fma(state, query[row], result[odd]);
      if (!kLast) next[odd] = fma(state, next_key[row], next[odd]);
      if (kLast) __builtin_prefetch(strip + (size + row) * kLanes);  // the next strip: a reply waits for memory
    }
  }
  recalled = next[0] + next[1];
  return result[0] + result[1];
}

void delta_rule(const DeltaTask& task) {
  for (int first = 0; first < task.tokens; first += kLanes) {
    const DeltaTokens tokens(task, first);
    for (int column = 0; column < task.columns; column += kLanes) {
      float* strip = task.state + column * task.key_size;
      Lanes recalled = recall(strip, tokens.of[0].key, task.key_size);
      for (int t = 0; t < tokens.count; t++) {
        const float* value = task.values + (first + t) * task.stride + column;
        float* out = task.out + (first + t) * task.out_stride + column;
        __builtin_prefetch(value + task.stride);
        __builtin_prefetch(out, 1);
        const Lanes change = (load(value, task.columns - column) - recalled * tokens.decay[t]) * tokens.strength[t];
        const Lanes result = t + 1 < tokens.count ? sweep<false>(strip, tokens, t, task.key_size, change, recalled)
                                                  : sweep<true>(strip, tokens, t, task.key_size, change, recalled);
        store(out, result, task.columns - column);
      }
    }
  }
}

}  // namespace
}  // namespace baton
