// exp and log without a call or a branch, so that a loop over them becomes SIMD code.
#pragma once

#include "vector.h"

namespace tailrl::TAILRL_ISA {

constexpr double kLog2High = 0.693145751953125;
constexpr double kLog2Low = 1.4286068203094173e-06;

// Below this, exp is taken as 0.
template <class T>
constexpr T kLeastExponent = std::is_same_v<T, float> ? -87 : -708;

// Returns exp(x), as 2^k * exp(r) with |r| <= log(2) / 2. Degree 7 gives 8 digits, and 13 all of
// float64's.
template <int Degree, class T>
TAILRL_INLINE T exp_of(T x) {
  constexpr bool kSingle = std::is_same_v<T, float>;
  using Bits = std::conditional_t<kSingle, uint32_t, uint64_t>;
  // Adding this leaves k, with the exponent's bias, in the lowest bits.
  constexpr T kRounder = kSingle ? T(0x1.8p23 + 127) : T(0x1.8p52 + 1023);
  const T near = min(max(x, kLeastExponent<T>), -kLeastExponent<T>);
  const T rounded = near * T(1.4426950408889634) + kRounder;
  const T k = rounded - kRounder;
  const T r = (near - k * T(kLog2High)) - k * T(kLog2Low);
  double factorial = 1;
  unroll<Degree>([&](auto i) { factorial *= i + 1; });
  T series = T(1 / factorial);
  unroll<Degree>([&](auto i) { series = series * r + T(1 / (factorial /= Degree - i)); });
  const T power = bit_cast<T>(Bits(bit_cast<Bits>(rounded) << (kSingle ? 23 : 52)));
  return x < kLeastExponent<T> ? T(0) : series * power;
}

// Returns the log of a normal number above 0, as k * log(2) + 2 * atanh((m - 1) / (m + 1)) with m
// near 1.
TAILRL_INLINE double log_of(double x) {
  const uint64_t bits = bit_cast<uint64_t>(x);
  const uint64_t one = bit_cast<uint64_t>(1.0);
  const uint64_t exponent = (bits + (one - bit_cast<uint64_t>(0.7071067811865476))) >> 52;
  const double m = bit_cast<double>(bits + one - (exponent << 52));
  const double k = bit_cast<double>(exponent | bit_cast<uint64_t>(0x1p52)) - (0x1p52 + 1023);
  const double s = (m - 1) / (m + 1);
  const double square = s * s;
  double series = 0;
  unroll<10>([&](auto i) { series = series * square + 2.0 / (19 - 2 * i); });
  return k * kLog2High + (s * series + k * kLog2Low);
}

// Returns log(exp(a) + exp(b)).
inline double log_add(double a, double b) {
  const double high = max(a, b);
  const double low = min(a, b);
  return low < high - 50 || low == -__builtin_inf()
             ? high
             : high + __builtin_log1p(__builtin_exp(low - high));
}

}  // namespace tailrl::TAILRL_ISA
