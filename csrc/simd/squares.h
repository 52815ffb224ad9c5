// Adds to the totals that tailrl_kernels/_core/squares.py explains.
#pragma once

#include "access.h"

namespace tailrl::TAILRL_ISA {

// Returns the largest magnitude, or NaN. Bits order as magnitudes do, with NaN above all.
template <class T>
T largest_of(const T* x, int64_t size) {
  using Bits = std::conditional_t<std::is_same_v<T, float>, int32_t, int64_t>;
  Bits largest = 0;
  for (int64_t i = 0; i < size; ++i) {
    largest = max(largest, Bits(bit_cast<Bits>(x[i]) & ~bit_cast<Bits>(T(-0.0))));
  }
  return bit_cast<T>(largest);
}

// Rounds down numbers from 0 to 2^31.
TAILRL_INLINE F64 whole_part(F64 x) {
#ifdef __AVX512F__
  return _mm512_maskz_roundscale_pd(0xFF, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__) && TAILRL_VECTOR_BYTES == 32
  return _mm256_floor_pd(x);
#else
  return __builtin_convertvector(__builtin_convertvector(x, Vector<int32_t>), F64);
#endif
}

// Adds the values' squares to the totals. It takes up to 2^27 finite values, so that a limb's sum
// is exact.
template <int Limbs, class T>
void add_squares(const T* x, int64_t size, double largest, SquareTotals& totals,
                 Lookahead next = {}) {
  if (largest == 0) return;
  const int top = (__builtin_ilogb(largest) + 1300) / 13 - 100;
  const int half = 13 * top / 2;
  const double first = __builtin_ldexp(1, -half);
  const double second = __builtin_ldexp(1, half - 13 * top);
  F64 sums[Limbs] = {};
  auto take = [&](F64 v) __attribute__((always_inline)) {
    v = std::is_same_v<T, float> ? v * (first * second) : v * first * second;
    v *= v;
    unroll<Limbs>([&](auto limb) {
      const F64 whole = whole_part(v);
      sums[limb] += whole;
      v = (v - whole) * 0x1p26;
    });
  };
  int64_t i = 0;
  for (; i + 16 <= size; i += 16) {
    next.advance(16);
    unroll<16 / kLanes>([&](auto step) { take(load_wide(x + i + step * kLanes)); });
  }
  for (; i + kLanes <= size; i += kLanes) take(load_wide(x + i));
  take(build<F64>([&](int lane) { return i + lane < size ? double{x[i + lane]} : 0.0; }));
  for (int limb = 0; limb < Limbs; ++limb) {
    totals.limbs[SquareTotals::kLimbOfOne - 2 + top - limb] +=
        static_cast<int64_t>(sum_lanes(sums[limb])[0]);
  }
}

// Adds one thread's totals to the shared ones, atomically.
inline void merge(SquareTotals& shared, const SquareTotals& local) {
  add_to(shared.count, local.count);
  add_to(shared.bad, local.bad);
  for (int i = 0; i < int{std::extent_v<decltype(local.limbs)>}; ++i) {
    if (local.limbs[i]) add_to(shared.limbs[i], local.limbs[i]);
  }
}

}  // namespace tailrl::TAILRL_ISA
