// Sixteen floats in however many registers they take, and the arithmetic that all kernels share.
#pragma once

#include BATON_ISA_HEADER

#define UNROLLED _Pragma("GCC unroll 24")
#define INLINE inline __attribute__((always_inline))
#define EACH_PART UNROLLED for (int i = 0; i < kParts; i++)

namespace baton {
namespace {

using Bits = uint32_t __attribute__((vector_size(sizeof(Floats))));

constexpr int kParts = kLanes / kWidth;
constexpr float kInfinity = __builtin_inff();

template <class T>
INLINE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
INLINE constexpr T most(T a, T b) {
  return b > a ? b : a;
}

template <class Register>
INLINE Register read(const void* p) {
  Register value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls work(Count<count>{}), for a count from 1 to Max.
template <int Max, class Work>
INLINE void with_count(int count, Work work) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, work);
  }
  work(Count<Max>{});
}

struct Lanes {
  Floats part[kParts];

  Lanes() = default;
  INLINE Lanes(float value) { EACH_PART part[i] = value - Floats{}; }
};

// Lanes made of each(0), each(1), ..., one a register.
template <class Each>
INLINE Lanes by_part(Each each) {
  Lanes out;
  EACH_PART out.part[i] = each(i);
  return out;
}

#define LANEWISE(expression) by_part([&](int i) __attribute__((always_inline)) { return expression; })

INLINE Lanes operator+(Lanes a, Lanes b) { return LANEWISE(a.part[i] + b.part[i]); }
INLINE Lanes operator-(Lanes a, Lanes b) { return LANEWISE(a.part[i] - b.part[i]); }
INLINE Lanes operator*(Lanes a, Lanes b) { return LANEWISE(a.part[i] * b.part[i]); }
INLINE Lanes operator/(Lanes a, Lanes b) { return LANEWISE(a.part[i] / b.part[i]); }
INLINE Lanes fma(Lanes a, Lanes b, Lanes c) { return LANEWISE(multiply_add(a.part[i], b.part[i], c.part[i])); }
INLINE Lanes max(Lanes a, Lanes b) { return LANEWISE(larger(a.part[i], b.part[i])); }
INLINE Lanes min(Lanes a, Lanes b) { return LANEWISE(smaller(a.part[i], b.part[i])); }
INLINE Lanes abs(Lanes a) { return LANEWISE(Floats(Ints(a.part[i]) & 0x7fffffff)); }
INLINE Lanes clamp(Lanes x, float low, float high) { return min(high, max(low, x)); }  // NaN stays NaN

INLINE Lanes if_less(Lanes a, Lanes b, Lanes then, Lanes otherwise) {
  return LANEWISE(a.part[i] < b.part[i] ? then.part[i] : otherwise.part[i]);
}

INLINE Lanes load(const float* p) { return LANEWISE(read<Floats>(p + i * kWidth)); }
INLINE Lanes load(const Half* p) { return LANEWISE(load_halves(p + i * kWidth)); }
INLINE void store(float* p, Lanes x) { EACH_PART __builtin_memcpy(p + i * kWidth, &x.part[i], sizeof(Floats)); }
INLINE void store(Half* p, Lanes x) { EACH_PART store_halves(p + i * kWidth, x.part[i]); }

// A row's tail goes through the same vector arithmetic as its body: only its loads and stores differ.
INLINE Lanes load(const float* p, int count, float fill = 0) {
  if (count >= kLanes) return load(p);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; i++) lanes[i] = i < count ? p[i] : fill;
  return load(lanes);
}

template <class T>
INLINE void store(T* p, Lanes x, int count) {
  if (count >= kLanes) return store(p, x);
  T lanes[kLanes];
  store(lanes, x);
  for (int i = 0; i < count; i++) p[i] = lanes[i];
}

INLINE Lanes lane_numbers() {
  static constexpr float numbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}

// Folds lane i with lane i + 8, then + 4, + 2 and + 1, at any register width.
template <class Combine>
INLINE float fold(Lanes x, Combine combine) {
  using Four = float __attribute__((vector_size(16)));
  Four four[4];
  __builtin_memcpy(four, &x, sizeof four);
  const Four all = combine(combine(four[0], four[2]), combine(four[1], four[3]));
  return combine(combine(all[0], all[2]), combine(all[1], all[3]));
}

INLINE float sum_of(Lanes x) {
  return fold(x, [](auto a, auto b) { return a + b; });
}

INLINE float max_of(Lanes x) {
  return fold(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Adding this leaves the nearest integer in a float's low bits.
constexpr float kRounder = 0x1.8p23f;

INLINE Lanes nearest(Lanes x) { return x + kRounder - kRounder; }

// NaN gives 0: its bits differ between processors.
INLINE Ints nearest_integers(Floats x) { return ((Ints(x + kRounder) & 0x7fffff) - 0x400000) & (x == x); }

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

INLINE void store_nearest(int32_t* p, Lanes x) {
  EACH_PART {
    const Ints whole = nearest_integers(x.part[i]);
    __builtin_memcpy(p + i * kWidth, &whole, sizeof whole);
  }
}

constexpr float kLog2E = 1.44269504089f;

// 2^x for x up to 127, to 3e-7. Exactly 1 at 0, and exactly 0 from -127 down.
INLINE Lanes exp2(Lanes x) {
  x = max(-127.0f, x);
  const Lanes shifted = x + (kRounder + 127), rest = x - (shifted - (kRounder + 127));
  Lanes power = fma(rest, 1.3264727e-3f, 9.6715129e-3f);
  power = fma(rest, power, 5.5507336e-2f);
  power = fma(rest, power, 2.4022242e-1f);
  power = fma(rest, power, 6.9314698e-1f);
  return fma(rest, power, 1.0f) * LANEWISE(Floats(Bits(shifted.part[i]) << 23));
}

}  // namespace
}  // namespace baton
