// Adds up the lanes of kLanes vectors at once, which takes a third of the work of doing so for
// each.
#pragma once

#include "vector.h"

namespace tailrl::TAILRL_ISA {

// Given partial sums of Half groups in each argument, returns those of all 2 * Half. Lane i has a
// part of group i % (2 * Half).
template <int Half, class V>
TAILRL_INLINE V join_sums(V low, V high) {
  const auto is_high = build<decltype(low < high)>([](int lane) { return lane & Half; }) != 0;
  return (is_high ? high : low) + swap_lanes<Half>(is_high ? low : high);
}

// Lane i gets the sum of the lanes of vectors[i]. Its order of additions is the same in any lane.
template <int Count = kLanes>
TAILRL_INLINE F64 sum_each(const F64* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    constexpr int kHalf = Count / 2;
    return join_sums<kHalf>(sum_each<kHalf>(vectors), sum_each<kHalf>(vectors + kHalf));
  }
}

}  // namespace tailrl::TAILRL_ISA
