// Functions that decide bits, from +, -, * and / alone. The system's libm rounds differently from one machine to
// another. Each is good to about 1e-15, so its result is nearly always the nearest float.
#pragma once

#include <bit>
#include <cstdint>

namespace baton {

struct CosSin {
  double cos, sin;
};

// For angles up to 2^25 in size.
inline CosSin cos_sin(double angle) {
  constexpr double kRounder = 0x1.8p52;
  const double quarters = angle * 0x1.45f306dc9c883p-1 + kRounder - kRounder;
  // pi / 2 in three pieces. The first two are short, so their products are exact.
  const double x = angle - quarters * 0x1.921fb54p0 - quarters * 0x1.10b461p-30 - quarters * 0x1.a62633145c06ep-58;
  double cos = 1, sin = 1;
#pragma GCC unroll 8
  for (int n = 16; n > 0; n -= 2) {  // Taylor series, from the smallest term
    cos = 1 - cos * (x * x) * (1.0 / (n * (n - 1)));
    sin = 1 - sin * (x * x) * (1.0 / (n * (n + 1)));
  }
  sin *= x;
  const CosSin by_quarter[] = {{cos, sin}, {-sin, cos}, {-cos, -sin}, {sin, -cos}};
  return by_quarter[static_cast<int64_t>(quarters) & 3];
}

// For a positive normal number.
inline double natural_log(double x) {
  constexpr int64_t kRootOfHalf = 0x3fe6a09e667f3bcd;
  const int64_t bits = std::bit_cast<int64_t>(x), exponent = (bits - kRootOfHalf) >> 52;
  const double near_one = std::bit_cast<double>(bits - (exponent << 52)), z = (near_one - 1) / (near_one + 1);
  double series = 0;
  for (int n = 21; n > 0; n -= 2) series = series * (z * z) + 1.0 / n;  // of atanh(z) / z
  return exponent * 0x1.62e42fefa39efp-1 + 2 * z * series;
}

}  // namespace baton
