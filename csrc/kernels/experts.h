// What a mixture of experts needs between its matrices and after them.
#pragma once

#include "kernels/activations.h"

namespace baton {
namespace {

void clamped_swiglu(const float* gate, const float* up, float limit, float slope, int size, float* out) {
  for (int at = 0; at < size; at += kLanes) {
    const Lanes g = min(limit, load(gate + at, size - at)), u = clamp(load(up + at, size - at), -limit, limit);
    store(out + at, gated(g, g * slope) * (u + 1.0f), size - at);
  }
}

void add_scaled(const float* x, float factor, int size, float* sums) {
  for (int at = 0; at < size; at += kLanes) {
    store(sums + at, fma(load(x + at, size - at), factor, load(sums + at, size - at)), size - at);
  }
}

}  // namespace
}  // namespace baton
