// The sums of scan_advantages in float32, for the kernels that take more than 32 rewards.
#pragma once

#include "../vector.h"

namespace tailrl::TAILRL_ISA {

template <int Distance>
struct Raised {
  static constexpr int source(int lane) { return kWords + lane - Distance; }
};

// Lane l takes lane l - Distance of v, or where there is none, one of the last of `fill`.
template <int Distance>
TAILRL_INLINE F32 raise(F32 v, F32 fill = F32{}) {
  return shuffle<Raised<Distance>, kWords>(fill, v);
}

// Sums the weighted gaps down each lane, from 0, and returns where the group's sum starts. Each
// lane is a group of n or, when `Shared`, a stretch of the one group. The sum starts anew every
// `Block` rows, which keeps even the worst rounding within the stated accuracy.
template <bool Shared, int Block>
TAILRL_INLINE F32 sum_gaps(const F32* sorted, const F32* weights, int32_t height, Words n,
                           bool center, F32* sums) {
  const F32 lowest = Shared ? sorted[0][0] - F32{} : sorted[0];
  F32 below = Shared ? raise<1>(sorted[height - 1], lowest) : lowest;
  F32 moment = {};
  F32 total = {};
  F32 survivors = __builtin_convertvector(Shared ? n - word_indices() * height : n, F32);
  for (int32_t first = 0; first < height; first += Block) {
    F32 sum, part;
    unroll<Block>([&](auto i) {
      const F32 x = sorted[first + i];
      const F32 term = (x - below) * weights[first + i];
      sum = i ? sum + term : term;
      part = i ? part + term * survivors : term * survivors;
      sums[first + i] = Shared && height == Block ? sum : total + sum;
      below = x;
      survivors -= 1;
    });
    total += sum;
    moment = Shared && height == Block ? part : moment + part;
  }
  if (!center) return lowest * (Shared ? weights[0][0] - F32{} : weights[0]) + 0;
  if (Shared) moment = across_lanes(moment, [](F32 a, F32 b) { return a + b; });
  return (0 - moment) * (1 / __builtin_convertvector(max(n, Words{} + 1), F32));
}

}  // namespace tailrl::TAILRL_ISA
