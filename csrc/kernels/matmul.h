// Chooses a matrix's kernels by its format.
#pragma once

#include "kernels/matmul_floats.h"
#include "kernels/matmul_integers.h"

namespace baton {
namespace {

void prepare(Format format, const float* x, int groups, Prepared prepared, int token) {
  with_format(format, [&](auto as) {
    if constexpr (is_float(as.value)) {
      __builtin_memcpy(prepared.data + token * prepared_bytes(format, groups), x, groups * kGroup * sizeof(float));
    } else {
      prepare_integers<as.value>(x, groups, prepared, token);
    }
  });
}

void multiply(const ProductTask& task) {
  with_format(task.format, [&](auto as) {
    if constexpr (is_float(as.value)) {
      multiply_floats<as.value>(task);
    } else {
      multiply_integers<as.value>(task);
    }
  });
}

void expand(Format format, const char* panel, int groups, int lane, float* out) {
  with_format(format, [&](auto as) {
    if constexpr (is_float(as.value)) {
      expand_floats<as.value>(panel, groups, lane, out);
    } else {
      expand_integers<as.value>(panel, groups, lane, out);
    }
  });
}

}  // namespace
}  // namespace baton
