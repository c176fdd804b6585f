// Activation functions of sixteen floats.
#pragma once

#include "kernels.h"
#include "kernels/lanes.h"

namespace baton {
namespace {

// x * sigmoid(y)
INLINE Lanes gated(Lanes x, Lanes y) { return x / (1.0f + exp2(min(126.0f, y * -kLog2E))); }

INLINE Lanes tanh(Lanes x) { return gated(2.0f, x + x) - 1.0f; }
INLINE Lanes capped(Lanes x, float cap) { return tanh(x * (1 / cap)) * cap; }

// x * Phi(x), with erfc from Abramowitz and Stegun's formula 7.1.26, which is good to 2e-7.
INLINE Lanes gelu(Lanes x) {
  const Lanes t = 1.0f / fma(abs(x), 0.3275911f * 0.70710678f, 1.0f);
  Lanes series = fma(t, 1.061405429f, -1.453152027f);
  series = fma(t, series, 1.421413741f);
  series = fma(t, series, -0.284496736f);
  series = fma(t, series, 0.254829592f);
  const Lanes tail = series * t * 0.5f * exp2(x * x * (-0.5f * kLog2E));
  return x * if_less(x, 0.0f, tail, 1.0f - tail);
}

// log(1 + e^x) = max(x, 0) + 2 atanh(z), where z = e^-|x| / (2 + e^-|x|) is at most 1/3.
INLINE Lanes softplus(Lanes x) {
  const Lanes small = exp2(abs(x) * -kLog2E), z = small / (2.0f + small);
  Lanes series = 0.0f;
  UNROLLED for (int n = 15; n > 0; n -= 2) series = fma(series, z * z, 2.0f / n);
  return fma(z, series, max(0.0f, x));
}

INLINE Lanes activated(Activation function, Lanes x) {
  switch (function) {
    case Activation::kSilu:
      return gated(x, x);
    case Activation::kGeluTanh:  // its gate is sqrt(8 / pi) * (x + 0.044715 x^3)
      return gated(x, x * fma(x * x, 0.0713548163f, 1.5957691216f));
    case Activation::kGelu:
      return gelu(x);
    case Activation::kSigmoid:
      return gated(1.0f, x);
    default:
      return tanh(x);
  }
}

}  // namespace
}  // namespace baton
