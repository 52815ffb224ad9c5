// The general way to rank: sort keys that carry their slots, scan in float64, and scatter. It
// serves every type and every pass.
//
// Small groups take one SIMD lane each, so that sorting them needs no shuffle. A larger group is
// spread over all lanes.
#pragma once

#include "chunk.h"
#include "coarse.h"
#include "scan.h"

namespace tailrl::TAILRL_ISA {

enum class Pass { kAdvantages, kGradients, kBestOfK, kShares };

// Ragged groups are too few to fill the tiles of the largest.
constexpr int64_t kLargestRaggedInLane = kLargestInLane / 2;
static_assert(kLargestRaggedInLane >= 8 * kLanes, "a shared tile needs at least 8 rows");

template <class Row, Pass P>
class KeyedRanker {
  using Value = typename Row::Value;
  static constexpr bool kStable = P == Pass::kGradients;
  static constexpr int64_t kCachedWeights = P == Pass::kBestOfK ? 16 : 1;

 public:
  KeyedRanker(const RankJob& job, RankChunk<Row>& chunk)
      : job_(job), options_(job.options), chunk_(chunk) {
    for (int64_t i = 0; i < options_.k_count; ++i) largest_k_ = max(largest_k_, options_.ks[i]);
  }

  // Ranks all of the chunk's groups.
  void run() {
    chunk_.encode();
    P == Pass::kBestOfK ? chunk_.write_nothing() : chunk_.write_to_scratch();
    if constexpr (P == Pass::kGradients) load_grad();
    if (job_.groups.offsets) {
      run_from(BySize(chunk_), 0);
    } else if (job_.groups.width <= kLargestInLane) {
      run_in_lanes(chunk_.groups, [](int64_t g) { return g; });
    } else {
      for (int64_t g = 0; g < chunk_.groups; ++g) run_shared(g);
    }
    if (chunk_.size > kHugeGroup) row_buffer_.release();
  }

  // Ranks ragged groups, but for the `first` that are smallest.
  void run_from(const BySize& order, int64_t first) {
    const int64_t in_lanes = order.up_to(kLargestRaggedInLane);
    run_in_lanes(in_lanes - first, [&](int64_t i) { return order[in_lanes - 1 - i]; });
    for (int64_t i = in_lanes; i < chunk_.groups; ++i) run_shared(order[i]);
  }

  // Ranks `count` groups, one in each lane. The groups come tallest first, so that the tile with
  // lanes to spare is the cheapest. Those lanes repeat the last group, and write the same results
  // again.
  template <class GroupAt>
  void run_in_lanes(int64_t count, GroupAt group_at) {
    for (int64_t first = 0; first < count; first += kLanes) {
      int64_t group[kLanes];
      unroll<kLanes>([&](auto lane) { group[lane] = group_at(min(first + lane, count - 1)); });
      run_tile(group);
    }
  }

  // Ranks one group over all lanes.
  void run_shared(int64_t g) {
    const int64_t begin = chunk_.bounds[g];
    const int64_t count = chunk_.size_of(g);
    const int64_t used = round_up(count, 4 * kLanes) / kLanes;
    const int64_t size = power_of_two_from(used);
    Row* const rows = row_buffer_.reserve(size);
    if (!sort_float32(begin, count, rows)) {
      Row::template load_group<kStable>(chunk_.values, begin, begin + count, rows, used);
      complete(rows, size, used);
      sort_across(rows, size, used);
    }
    int64_t group[kLanes];
    for (int64_t& lane : group) lane = g;
    finish(Tile<Row, true>{rows, size, splat(static_cast<double>(count))}, group);
  }

  // Gives NaN to the bad groups, and returns whether it found one. This rare path keeps bad values
  // out of the loops.
  bool poison_bad_groups() {
    bool any = false;
    for (int64_t g = 0; g < chunk_.groups; ++g) {
      int64_t n = 0;
      bool bad = false;
      for (int64_t i = chunk_.bounds[g]; i < chunk_.bounds[g + 1]; ++i) {
        const bool kept = !chunk_.keep || chunk_.keep[i];
        n += kept;
        bad |= kept && chunk_.is_bad(i);
      }
      if (!bad && !has_negative_ && !is_bad_size(options_, largest_k_, n)) continue;
      any = true;
      if constexpr (P == Pass::kBestOfK) {
        for (int64_t i = 0; i < options_.k_count; ++i) put(g, i, kNaN);
      } else {
        poison(chunk_.results, chunk_, g, chunk_.keep);
      }
    }
    return any;
  }

  bool met_bad_group() const { return has_bad_size_ || has_negative_; }  // In any chunk so far.

 private:
  void load_grad() {
    const int64_t size = chunk_.size;
    grad_ = grad_buffer_.reserve(size + 1);
    grad_[0] = 0;
    if (size == 0) return;
    __builtin_memcpy(grad_ + 1, read(job_.grad, chunk_, read_buffer_), size * sizeof(Value));
    if (size > kHugeGroup) read_buffer_.release();
  }

  // Loads, sorts and scans one group in each lane.
  __attribute__((noinline)) void run_tile(const int64_t* group) {
    Row* const rows = row_buffer_.reserve(kLargestInLane);
    int32_t begin[kLanes], end[kLanes];
    unroll<kLanes>([&](auto lane) {
      begin[lane] = static_cast<int32_t>(chunk_.bounds[group[lane]]);
      end[lane] = static_cast<int32_t>(chunk_.bounds[group[lane] + 1]);
    });
    const int64_t used = round_up(max(end[0] - begin[0], 1), 4);
    const int64_t size = used <= kRegisterRows ? used : power_of_two_from(used);
    Row::template load_groups<kStable>(chunk_.values, begin, end, rows, used);
    complete(rows, size, used);
    sort_lanes(rows, size, used);
    const F64 sizes = build<F64>([&](int l) { return static_cast<double>(end[l] - begin[l]); });
    finish(Tile<Row, false>{rows, used, sizes}, group);
  }

  // A sort that is quicker than a network of these keys. Returns whether it did the work.
  bool sort_float32(int64_t begin, int64_t count, Row* rows) {
    if constexpr (!Row::kWide) {
      if (count <= kCoarseGroup) {
        Input input = chunk_.padded_input();
        const auto slots = static_cast<int32_t>(count);
        const SortedTile sorted =
            input.keep ? coarse_.sort_group<Fill::kMasked>(input, begin, slots, chunk_.prefetcher)
                       : coarse_.sort_group<Fill::kPartial>(input, begin, slots, chunk_.prefetcher);
        const auto first_slot = static_cast<int32_t>(begin + 1);
        for (int32_t r = 0; r < sorted.height; ++r) {
          const Words places = sorted.places[r].key;
          Row::template pack_alternately<kStable>(sorted.rewards[r], places + first_slot,
                                                  places >= slots, rows[r],
                                                  rows[sorted.height + r]);
        }
        chunk_.prefetcher.advance(count / 2);
        return true;
      }
    }
    return false;
  }

  // Adds the fine parts of int64 rewards, and pads the rows from `used` to `size`.
  TAILRL_INLINE void complete(Row* rows, int64_t size, int64_t used) {
    chunk_.prefetcher.advance(min(used * kLanes, kRankChunk));
    if constexpr (Row::kWide) {
      for (int64_t r = 0; chunk_.fine_parts && r < used; ++r)
        rows[r].add_fine_parts(chunk_.fine_parts);
    }
    for (int64_t r = used; r < size; ++r) rows[r] = Row::padding();
  }

  // Runs this pass's scan on a sorted tile, and writes the results.
  template <bool Shared>
  TAILRL_INLINE void finish(Tile<Row, Shared> tile, const int64_t* group) {
    if (chunk_.keep) {
      F64 kept = {};
      for (int64_t r = 0; r < tile.size; ++r) kept += tile.rows[r].is_kept() ? splat(1) : F64{};
      tile.n = tile.group_sum(kept);
    }
    if constexpr (P == Pass::kBestOfK) {
      for (int64_t i = 0; i < options_.k_count; ++i) {
        const F64 best = best_of_k(tile, weights(tile, i % kCachedWeights, options_.ks[i]));
        for (int lane = 0; lane < (Shared ? 1 : kLanes); ++lane) put(group[lane], i, best[lane]);
      }
    } else {
      const SortedResults<Row> sorted(sorted_buffer_.reserve(tile.window() * kLanes),
                                      chunk_.results - 1);
      if constexpr (P == Pass::kShares) {
        has_negative_ = tile.lowest()[0] < 0;
        scan_shares(tile, sorted);
      } else {
        Weights& by_rank = weights(tile, 0, largest_k_);
        F64* const scratch = scan_buffer_.reserve(tile.window());
        if constexpr (P == Pass::kGradients) {
          scan_gradients(tile, by_rank, options_.center, grad_, scratch, sorted);
        } else if (chunk_.keep) {
          scan_advantages<true>(tile, by_rank, options_.center, scratch, sorted);
        } else {
          scan_advantages<false>(tile, by_rank, options_.center, scratch, sorted);
        }
      }
    }
  }

  template <bool Shared>
  TAILRL_INLINE Weights& weights(const Tile<Row, Shared>& tile, int64_t cached, int64_t k) {
    weights_[cached].update(tile, options_, k);
    has_bad_size_ |= weights_[cached].has_bad_size;
    return weights_[cached];
  }

  // Writes one Best-of-k of group g.
  TAILRL_INLINE void put(int64_t g, int64_t column, double value) {
    const int64_t at = (chunk_.first_group + g) * options_.k_count + column;
    if (job_.out.wide) {
      static_cast<double*>(job_.out.data)[at] = value;
    } else {
      static_cast<float*>(job_.out.data)[at] = static_cast<float>(value);
    }
  }

  const RankJob& job_;
  const RankOptions options_;
  RankChunk<Row>& chunk_;
  int64_t largest_k_ = 0;
  bool has_bad_size_ = false;
  bool has_negative_ = false;
  Value* grad_ = nullptr;  // Indexed by slot, from 1.
  CoarseSorter coarse_;
  Weights weights_[kCachedWeights];
  Buffer<Value> read_buffer_, grad_buffer_, sorted_buffer_;
  Buffer<Row> row_buffer_;
  Buffer<F64> scan_buffer_;
};

}  // namespace tailrl::TAILRL_ISA
