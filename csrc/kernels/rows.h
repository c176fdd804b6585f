// Kernels over one row: norms, activations, RoPE, and the scans that sampling needs.
#pragma once

#include "kernels/activations.h"

namespace baton {
namespace {

void normalize(const float* x, const float* weight, const float* bias, float epsilon, int size, float* out) {
  Lanes sum = 0.0f, squares = 0.0f;
  for (int at = 0; bias && at < size; at += kLanes) sum = sum + load(x + at, size - at);
  const float mean = sum_of(sum) / size;
  for (int at = 0; at < size; at += kLanes) {
    const Lanes centred = load(x + at, size - at, mean) - mean;
    squares = fma(centred, centred, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_of(squares) / size + epsilon);
  for (int at = 0; at < size; at += kLanes) {
    const Lanes scaled = (load(x + at, size - at) - mean) * scale * load(weight + at, size - at);
    store(out + at, bias ? scaled + load(bias + at, size - at) : scaled, size - at);
  }
}

void activate(Activation function, const float* x, const float* factor, int size, float* out) {
  for (int at = 0; at < size; at += kLanes) {
    const Lanes result = activated(function, load(x + at, size - at));
    store(out + at, factor ? result * load(factor + at, size - at) : result, size - at);
  }
}

void soft_cap(float cap, int size, float* x) {
  for (int at = 0; at < size; at += kLanes) store(x + at, capped(load(x + at, size - at), cap), size - at);
}

void add_products(const float* x, const float* y, int size, float* sums) {
  for (int at = 0; at < size; at += kLanes) {
    const int left = size - at;
    store(sums + at, fma(load(x + at, left), load(y + at, left), load(sums + at, left)), left);
  }
}

void rotate(const float* angles, int size, float* x) {
  const int half = size / 2;
  for (int at = 0; at < half; at += kLanes) {
    const int left = half - at;
    const Lanes cos = load(angles + at, left), sin = load(angles + half + at, left);
    const Lanes first = load(x + at, left), second = load(x + half + at, left);
    store(x + at, first * cos - second * sin, left);
    store(x + half + at, second * cos + first * sin, left);
  }
}

void to_halves(const float* x, int size, Half* out) {
  for (int at = 0; at < size; at += kLanes) store(out + at, clamp(load(x + at, size - at), -65504, 65504), size - at);
}

bool all_finite(const float* x, int size) {
  Lanes poison = 0.0f;
  for (int at = 0; at < size; at += kLanes) poison = poison + load(x + at, size - at) * 0.0f;
  return sum_of(poison) == 0;
}

float maximum(const float* x, int size) {
  Lanes highest = -kInfinity;
  for (int at = 0; at < size; at += kLanes) highest = max(highest, load(x + at, size - at, -kInfinity));
  return max_of(highest);
}

float exponentiate(const float* x, int size, float shift, float scale, float* out) {
  // Summed in two levels: 150,000 small terms added to one near 1 would lose 1e-4.
  constexpr int kBlock = 64 * kLanes;
  double total = 0;
  for (int block = 0; block < size; block += kBlock) {
    Lanes sum = 0.0f;
    for (int at = block; at < least(size, block + kBlock); at += kLanes) {
      const Lanes power = exp2((load(x + at, size - at, -kInfinity) - shift) * (scale * kLog2E));
      store(out + at, power, size - at);
      sum = sum + power;
    }
    total += sum_of(sum);
  }
  return static_cast<float>(total);
}

int next_above(const float* x, int begin, int size, float floor) {
  int at = begin;
  while (at + kWidth <= size && !any_true(read<Floats>(x + at) > floor)) at += kWidth;
  while (at < size && !(x[at] > floor)) at++;
  return at;
}

}  // namespace
}  // namespace baton
