// Advantages of the float32 groups that CoarseSorter sorts: it tells where each result goes.
#pragma once

#include "coarse.h"
#include "sums.h"
#include "weights.h"

namespace tailrl::TAILRL_ISA {

class ScatterRanker {
 public:
  ScatterRanker(const RankOptions& options, Float32Weights& weights)
      : center_(options.center), weights_(weights) {}

  // Ranks one group in each lane.
  __attribute__((noinline)) void run(const float* codes, GroupPerLane groups, bool is_masked,
                                     Prefetcher<float>& prefetcher, float* results) {
    const SortedTile tile = sorter_.sort_each(codes, groups, is_masked, prefetcher);
    F32* const sums = tile.rewards;
    const F32 start = sum_gaps<false, 8>(sums, weights_.in_lanes(tile.kept, tile.height),
                                         tile.height, tile.kept, center_, sums);
    scatter<true>(tile, start, tile.kept, prefetcher, reinterpret_cast<float*>(tile.spare));
    groups.store_all(tile.spare, results);
  }

  // Ranks one group over all lanes.
  template <Fill F>
  __attribute__((noinline)) void run(Float32Chunk& chunk, GroupSlots group) {
    const SortedTile tile =
        sorter_.sort_group<F>(chunk.input, group.begin, group.size, chunk.prefetcher);
    const int32_t height = tile.height;
    F32* const sums = tile.rewards;
    const F32* const weights = weights_.across(tile.kept[0], height);
    const F32 first = sum_gaps<true, 16>(sums, weights, height, tile.kept, center_, sums);
    // A lane starts on the very bits that the lane before ends on, so ties survive the boundary.
    F32 start = first;
    unroll<kWords - 1>([&](auto) { start = raise<1>(start + sums[height - 1], first); });

    const bool is_whole = group.size == height * kWords;
    float* const results = chunk.results + group.begin;
    float* const to = is_whole ? results : reinterpret_cast<float*>(tile.spare);
    scatter<F == Fill::kMasked>(tile, start, tile.kept - word_indices() * height, chunk.prefetcher,
                                to);
    if (!is_whole) __builtin_memcpy(results, to, group.size * sizeof(float));
  }

 private:
  // Adds each lane's start to its sums, and stores each at the place that its reward had.
  template <bool Masked>
  static TAILRL_INLINE void scatter(const SortedTile& tile, F32 start, Words kept_rows,
                                    Prefetcher<float>& prefetcher, float* to) {
    F32* const sums = tile.rewards;
    for (int32_t r = 0, height = tile.height; r < height; ++r) {
      sums[r] = !Masked ? start + sums[r] : kept_rows > r ? start + sums[r] : 0;
    }
    for_each_place(tile, prefetcher, [=](int64_t i, uint32_t place) {
      to[place] = reinterpret_cast<const float*>(sums)[i];
    });
  }

  const bool center_;
  Float32Weights& weights_;
  CoarseSorter sorter_;
};

}  // namespace tailrl::TAILRL_ISA
