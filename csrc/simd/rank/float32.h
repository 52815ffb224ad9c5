// Float32 advantages, which is what trainers ask for. Each group goes to the kernel that is
// quickest at its size. That choice looks at no other group, so no result depends on the chunks or
// threads.
#pragma once

#include "keyed.h"
#include "replay.h"
#include "scatter.h"
#include "search.h"

namespace tailrl::TAILRL_ISA {

class Float32Ranker {
 public:
  Float32Ranker(const RankJob& job, RankChunk<PackedRow>& chunk)
      : job_(job),
        chunk_(chunk),
        weights_(job.options),
        keyed_(job, chunk),
        replay_(job.options),
        search_(job.options, weights_),
        scatter_(job.options, weights_) {}

  // Ranks all of the chunk's groups.
  void run() {
    const int64_t width = job_.groups.width;
    if (chunk_.size == 0 || chunk_.size > kRankChunk) return keyed_.run();
    if (job_.groups.offsets) {
      run_ragged();
    } else if (width <= kInLane) {
      run_dense_in_lanes(static_cast<int32_t>(width));
    } else if constexpr (kCoarseGroup > 0) {
      aim(true);
      const int64_t room = power_of_two_from(width);
      run_across(chunk_.groups, room, width == room, [](int64_t g) { return g; });
    } else {
      keyed_.run();
    }
    if (faults() & kMayOverflow) redo_overflows();
  }

  bool met_bad_group() const { return keyed_.met_bad_group() || faults() & kHasNoWeights; }
  bool poison_bad_groups() { return keyed_.poison_bad_groups(); }

 private:
  static constexpr bool kScattersLanes = kCoarseGroup > 0 && kSearchGroup == 0;
  static constexpr int64_t kInLane = kScattersLanes ? kLargestInLane : kReplayGroup;

  int32_t faults() const { return replay_.faults() | weights_.faults; }

  // Sends the results straight to the output if the kernel stores nothing outside the chunk and the
  // output is plain float32, and otherwise to scratch.
  void aim(bool stays_in_chunk) {
    const bool is_plain = !chunk_.order && !job_.out.wide;
    if (stays_in_chunk && is_plain) {
      chunk_.write_in_place();
    } else {
      chunk_.write_to_scratch();
    }
  }

  // Calls a kernel on a view of the chunk, and takes back what it has changed.
  template <class Kernel>
  void run_on(Input input, Kernel kernel) {
    Float32Chunk view{input, chunk_.prefetcher, chunk_.results};
    kernel(view);
    chunk_.prefetcher = view.prefetcher;
    chunk_.has_bad_value |= view.input.met_bad_value();
  }

  // Ranks groups of one width, a group in each lane.
  void run_dense_in_lanes(int32_t width) {
    aim(width >= 4);
    const int64_t tiles = ReplayRanker::has_whole_tiles(width) ? chunk_.groups / kWords : 0;
    if (tiles > 0) {
      run_on({chunk_.values, chunk_.keep},
             [&](Float32Chunk& view) { replay_.run_whole_tiles(view, width, tiles); });
    }
    if (tiles * kWords == chunk_.groups) return;
    chunk_.encode();
    const auto size = static_cast<int32_t>(chunk_.size);
    const auto tile = kWords * width;
    for (auto first = static_cast<int32_t>(tiles) * tile; first < size; first += tile) {
      // Lanes to spare repeat the last group, and write the same results again.
      const Words begins = min(first + word_indices() * width, Words{} + (size - width));
      run_tile({begins, Words{} + width, width, width}, !chunk_.keep);
    }
  }

  // Ranks groups of any sizes, from the smallest up.
  void run_ragged() {
    const BySize order(chunk_);
    const int64_t count = chunk_.groups;
    const int64_t replayed = order.up_to(kReplayGroup);
    const int64_t in_lanes = order.up_to(kInLane);
    const bool has_keyed = kCoarseGroup == 0 && in_lanes < count;
    if (in_lanes > 0 || has_keyed) chunk_.encode();
    aim(!has_keyed && chunk_.size_of(count - 1) >= 4);
    run_ragged_in_lanes(order, order.up_to(0), replayed);
    run_ragged_in_lanes(order, replayed, in_lanes);
    if constexpr (kCoarseGroup == 0) return keyed_.run_from(order, in_lanes);
    for (int64_t room = 2 * kInLane, first = in_lanes, end; first < count; first = end, room *= 2) {
      end = room <= kSearchGroup ? order.up_to(room) : count;
      run_across(end - first, room, false, [&](int64_t i) { return order[first + i]; });
    }
  }

  // Ranks groups [begin, end) of the order, one in each lane. They go lowest first, and before all
  // others, as GroupPerLane needs. The first tile has the spare lanes.
  void run_ragged_in_lanes(const BySize& order, int64_t begin, int64_t end) {
    const int64_t* const bounds = chunk_.bounds;
    for (int64_t first = end - round_up(end - begin, kWords); first < end; first += kWords) {
      auto bound = [&](int lane, int side) {
        return static_cast<int32_t>(bounds[order[max(first + lane, begin)] + side]);
      };
      const Words begins = build<Words>([&](int lane) { return bound(lane, 0); });
      const Words sizes = build<Words>([&](int lane) { return bound(lane, 1); }) - begins;
      run_tile({begins, sizes, (sizes[0] - 1) & -4, (sizes[kWords - 1] + 3) & -4}, false);
    }
  }

  // Ranks one group in each lane, with the kernel that suits the tallest.
  TAILRL_INLINE void run_tile(const GroupPerLane& groups, bool is_uniform) {
    if constexpr (kScattersLanes) {
      if (groups.tallest > kReplayGroup) {
        return scatter_.run(chunk_.values, groups, chunk_.keep != nullptr, chunk_.prefetcher,
                            chunk_.results);
      }
    }
    chunk_.prefetcher.advance(kWords * groups.tallest);
    if (is_uniform) return replay_.run<true>(chunk_.values, groups, chunk_.results);
    replay_.run<false>(chunk_.values, groups, chunk_.results);
  }

  // Ranks `count` groups, each over all lanes. Where `room` is within kSearchGroup, the groups need
  // that many words. `are_full` if they fill it.
  template <class GroupAt>
  void run_across(int64_t count, int64_t room, bool are_full, GroupAt group_at) {
    auto slots_at = [&](int64_t i) {
      const int64_t g = group_at(i);
      return GroupSlots{static_cast<int32_t>(chunk_.bounds[g]),
                        static_cast<int32_t>(chunk_.size_of(g))};
    };
    auto run_as = [&](auto fill) {
      run_on(chunk_.padded_input(), [&](Float32Chunk& view) {
        if constexpr (kSearchGroup > 0) {
          if (room <= kSearchGroup) return search_.run<fill>(view, count, room, slots_at);
        }
        for (int64_t i = 0; i < count; ++i) scatter_.run<fill>(view, slots_at(i));
      });
    };
    if constexpr (kCoarseGroup > 0) {
      if (chunk_.keep) return run_as(std::integral_constant<Fill, Fill::kMasked>{});
      if (are_full) return run_as(std::integral_constant<Fill, Fill::kFull>{});
      run_as(std::integral_constant<Fill, Fill::kPartial>{});
    }
  }

  // Ranks again, in float64, the groups whose results are not finite. Under huge weights, a float32
  // sum can overflow on its way to a result that fits.
  __attribute__((noinline)) void redo_overflows() {
    chunk_.encode();
    float* const results = chunk_.results;
    chunk_.results = redone_buffer_.reserve(chunk_.size + 1) + 1;
    for (int64_t g = 0; g < chunk_.groups; ++g) {
      const int64_t begin = chunk_.bounds[g];
      const int64_t size = chunk_.size_of(g);
      bool is_finite = true;
      for (int64_t i = 0; i < size; ++i) is_finite &= __builtin_isfinite(results[begin + i]) != 0;
      if (is_finite) continue;
      if (size > kLargestInLane) {
        keyed_.run_shared(g);
      } else {
        keyed_.run_in_lanes(1, [=](int64_t) { return g; });
      }
      __builtin_memcpy(results + begin, chunk_.results + begin, size * sizeof(float));
    }
    chunk_.results = results;
  }

  const RankJob& job_;
  RankChunk<PackedRow>& chunk_;
  Float32Weights weights_;
  KeyedRanker<PackedRow, Pass::kAdvantages> keyed_;
  ReplayRanker replay_;
  SearchRanker search_;
  ScatterRanker scatter_;
  Buffer<float> redone_buffer_;
};

}  // namespace tailrl::TAILRL_ISA
