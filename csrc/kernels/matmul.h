// One panel of weights times a block of tokens. Each weight that is loaded serves several tokens.
#pragma once

#include "kernels/lanes.h"

namespace baton {
namespace {

// 16 bits with one scale a token: on AVX2 as fast as 8 bits, and it keeps 8 more.
void prepare_words(const float* x, int groups, char* prepared) {
  auto* values = reinterpret_cast<int16_t*>(prepared);
  auto* sums = reinterpret_cast<float*>(values + groups * kGroup);
  Lanes peak = 0.0f, poison = 0.0f;
  for (int at = 0; at < groups * kGroup; at += kLanes) {
    peak = max(peak, abs(load(x + at)));
    poison = poison + load(x + at) * 0.0f;
  }
  const float top = most(max_of(peak), 1e-30f), inverse = 32767 / top;
  for (int g = 0; g < groups; g++, x += kGroup, values += kGroup) {
    const Lanes low = load(x) * inverse, high = load(x + kLanes) * inverse;
    store_nearest(values, low);
    store_nearest(values + kLanes, high);
    sums[g] = sum_of(nearest(low) + nearest(high));
  }
  sums[groups] = top / 32767 + sum_of(poison);  // a NaN in the input must reach the output
}

// 8 bits with one scale a group, so that products with 4-bit weights can be summed in 16 bits.
void prepare_bytes(const float* x, int groups, char* prepared) {
  auto* out = reinterpret_cast<ByteGroup*>(prepared);
  for (int g = 0; g < groups; g++, x += kGroup) {
    const float top = most(max_of(max(abs(load(x)), abs(load(x + kLanes)))), 1e-30f), inverse = 127 / top;
    const Lanes low = load(x) * inverse, high = load(x + kLanes) * inverse;
    store_nearest(out[g].values, low);
    store_nearest(out[g].values + kLanes, high);
    out[g].scale = top / 127;
    out[g].sum = sum_of(nearest(low) + nearest(high)) * out[g].scale;
  }
}

void prepare(Format format, const float* x, int groups, char* prepared) {
  if (is_float(format)) {
    __builtin_memcpy(prepared, x, groups * kGroup * sizeof(float));
  } else if (format == Format::kInt4) {
    prepare_bytes(x, groups, prepared);
  } else {
    prepare_words(x, groups, prepared);
  }
}

// With each group, asks for a few of the weights that come later, so that memory and arithmetic overlap.
struct Prefetch {
  size_t ahead, bytes;

  INLINE void after(const char* group) const {
    for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(group + ahead + line);
  }
};

template <Format kFormat>
INLINE Lanes float_column(const char* group, int column) {
  if constexpr (kFormat == Format::kFloat32) return load(reinterpret_cast<const float*>(group) + column * kLanes);
  if constexpr (kFormat == Format::kFloat16) return load(reinterpret_cast<const Half*>(group) + column * kLanes);
  const char* pair = group + column / 2 * kLanes * 4;
  return LANEWISE(
      Floats(column % 2 ? read<Ints>(pair + i * sizeof(Ints)) & -65536 : read<Ints>(pair + i * sizeof(Ints)) << 16));
}

template <Format kFormat, int kRows>
INLINE void add_float_group(const char* group, const char* x, size_t stride, Lanes (&sums)[kRows]) {
#pragma GCC unroll 1
  for (int first = 0; first < kGroup; first += 4) {
    UNROLLED for (int column = 0; column < 4; column++) {
      asm("" : "+r"(group));  // reload a bfloat16 pair rather than hold it: all registers are taken
      const Lanes weights = float_column<kFormat>(group, column);
      UNROLLED for (int r = 0; r < kRows; r++) {
        sums[r] = fma(weights, reinterpret_cast<const float*>(x + r * stride)[column], sums[r]);
      }
    }
    group += value_bytes(kFormat) / kGroup * 4;
    x += 4 * sizeof(float);
  }
}

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

template <Format kFormat, int kRows>
INLINE void add_int8_group(const char* group, const char* x, const char* x_sum, size_t stride, Lanes (&sums)[kRows]) {
  Ints dots[kRows][kParts] = {};
  UNROLLED for (int pair = 0; pair < kGroup / 2; pair++) {
    Pairs weights[kParts];
    EACH_PART weights[i] = load_pairs(reinterpret_cast<const int8_t*>(group) + (pair * kLanes + i * kWidth) * 2);
    UNROLLED for (int r = 0; r < kRows; r++) {
      const int16_t* two = reinterpret_cast<const int16_t*>(x + r * stride) + pair * 2;
      EACH_PART dots[r][i] = dot_pairs(dots[r][i], weights[i], two);
    }
  }
  const Half* scales = reinterpret_cast<const Half*>(group + value_bytes(kFormat));
  const Lanes scale = load(scales);
  UNROLLED for (int r = 0; r < kRows; r++) {
    Lanes dot = LANEWISE(to_floats(dots[r][i]));
    if constexpr (kFormat == Format::kInt8Zeros)
      dot = fma(load(scales + kLanes), -read<float>(x_sum + r * stride), dot);
    sums[r] = fma(dot, scale, sums[r]);
  }
}

template <int kRows>
INLINE void add_int4_group(const char* group, const char* x, size_t stride, Lanes (&sums)[kRows]) {
  const auto row = [&](int r) -> const ByteGroup& { return *reinterpret_cast<const ByteGroup*>(x + r * stride); };
  Ints dots[kRows][kParts] = {};
  UNROLLED for (int quad = 0; quad < kGroup / 4; quad++) {
    Ints weights[kParts];
    EACH_PART weights[i] = read<Ints>(group + (quad / 2 * kLanes + i * kWidth) * 4) >> quad % 2 * 4 & 0x0f0f0f0f;
    UNROLLED for (int r = 0; r < kRows; r++) {
      EACH_PART dots[r][i] = dot_quads(dots[r][i], weights[i], row(r).values + quad * 4);
    }
  }
  const Half* scales = reinterpret_cast<const Half*>(group + value_bytes(Format::kInt4));
  const Lanes scale = load(scales), minus_zero = 0.0f - load(scales + kLanes);
  UNROLLED for (int r = 0; r < kRows; r++) {
    const Lanes dot = LANEWISE(to_floats(finish_quads(dots[r][i])));
    sums[r] = fma(fma(dot, row(r).scale, minus_zero * row(r).sum), scale, sums[r]);
  }
}

template <Format kFormat, int kRows>
__attribute__((noinline)) void multiply_rows(const PanelProduct& job, int first, Prefetch prefetch) {
  const size_t stride = prepared_bytes(kFormat, job.groups);
  const char* x = job.prepared + first * stride;
  const char* word_sums = x + job.groups * kGroup * sizeof(int16_t);
  Lanes sums[kRows];
  UNROLLED for (int r = 0; r < kRows; r++) sums[r] = 0.0f;
  for (int g = 0; g < job.groups; g++) {
    const char* group = job.panel + group_offset(kFormat, job.plane_bytes, g);
    prefetch.after(group);
    if constexpr (is_float(kFormat)) {
      add_float_group<kFormat>(group, x + g * kGroup * sizeof(float), stride, sums);
    } else if constexpr (kFormat == Format::kInt4) {
      add_int4_group(group, x + g * sizeof(ByteGroup), stride, sums);
    } else {
      add_int8_group<kFormat>(group, x + g * kGroup * sizeof(int16_t), word_sums + g * sizeof(float), stride, sums);
    }
  }
  float results[kRows][kLanes];
  UNROLLED for (int r = 0; r < kRows; r++) store(results[r], sums[r]);
  for (int r = 0; r < kRows; r++) {
    Lanes result = load(results[r]);
    if constexpr (kFormat == Format::kInt8 || kFormat == Format::kInt8Zeros) {
      result = result * read<float>(word_sums + r * stride + job.groups * sizeof(float));
    }
    const size_t at = (first + r) * job.stride;
    if (job.bias) result = result + load(job.bias, job.lanes);
    if (job.residual) result = result + load(job.residual + at, job.lanes);
    store(job.out + at, result, job.lanes);
  }
}

template <Format kFormat>
void multiply_as(const PanelProduct& job) {
  constexpr int kRows = is_float(kFormat) ? kFloatRows : kIntegerRows;
  const int passes = (job.tokens + kRows - 1) / kRows;
  // One pass reads just ahead of itself. Several passes share the fetching of the next panel.
  Prefetch prefetch{passes == 1 ? 768 : panel_bytes_in_plane(kFormat, job.groups),
                    (group_bytes(kFormat) + passes - 1) / passes};
  for (int pass = 0, first = 0; pass < passes; pass++) {
    const int rows = (job.tokens - first) / (passes - pass);
    with_count<kRows>(rows, [&](auto count) { multiply_rows<kFormat, count.value>(job, first, prefetch); });
    prefetch.ahead += prefetch.bytes;
    first += rows;
  }
}

void multiply(const PanelProduct& job) {
  switch (job.format) {
    case Format::kFloat32:
      return multiply_as<Format::kFloat32>(job);
    case Format::kFloat16:
      return multiply_as<Format::kFloat16>(job);
    case Format::kBfloat16:
      return multiply_as<Format::kBfloat16>(job);
    case Format::kInt8:
      return multiply_as<Format::kInt8>(job);
    case Format::kInt8Zeros:
      return multiply_as<Format::kInt8Zeros>(job);
    case Format::kInt4:
      return multiply_as<Format::kInt4>(job);
  }
}

}  // namespace
}  // namespace baton
