// Rank weights as float32, in the two orders that the float32 kernels need.
#pragma once

#include "keys.h"
#include "scan.h"

namespace tailrl::TAILRL_ISA {

// What can be wrong with a size of group, as bits.
enum SizeFault : int32_t { kHasNoWeights = 1, kMayOverflow = 2 };

// Returns the k of binomial weights, or 0.
inline int64_t k_of(const RankOptions& options) { return options.k_count ? options.ks[0] : 0; }

// Returns the SizeFault bits of a group of n kept rollouts.
inline int32_t faults_of_size(const RankOptions& options, int64_t n) {
  if (is_bad_size(options, k_of(options), n)) return kHasNoWeights;
  if (options.kind != WeightKind::kTable || n == 0) return 0;
  // The sums reach n times a weight times the range of the rewards, which is below 2^101.
  const double* const row = options.table.values + options.table.starts[n];
  const double limit = 0x1p25 / static_cast<double>(options.scale_by_group_size ? n * n : n);
  int32_t faults = 0;
  for (int64_t i = 0; i < n; ++i) faults |= __builtin_fabs(row[i]) > limit ? kMayOverflow : 0;
  return faults;
}

// For one group per lane: a row for each rank, with a column for each size from 1.
template <int Largest>
class WeightsBySize {
 public:
  explicit WeightsBySize(const RankOptions& options) : options_(options) {}

  // Makes sure that the table has all sizes up to this one.
  TAILRL_INLINE void reach(int size) {
    if (size > filled_) fill(size);
  }

  float weights[Largest][Largest] = {};
  int32_t faults[Largest] = {};

 private:
  __attribute__((noinline)) void fill(int size) {
    Weights exact;
    for (; filled_ < size; filled_ += kLanes) {
      const Tile<PackedRow, false> tile{nullptr, filled_ + kLanes,
                                        lane_numbers() + (filled_ + 1.0)};
      exact.update(tile, options_, k_of(options_));
      for (int r = 0; r < tile.size; ++r) {
        store(weights[r] + filled_, __builtin_convertvector(exact.from(tile, 0)[r], Vector<float>));
      }
      for (int i = filled_; i < filled_ + kLanes; ++i) faults[i] = faults_of_size(options_, i + 1);
    }
  }

  const RankOptions& options_;
  int filled_ = 0;
};

struct Zipped {
  static constexpr int source(int word) { return word / 2 + word % 2 * kLanes; }
};

// For larger groups: a row of weights for each row of a tile.
class Float32Weights {
 public:
  explicit Float32Weights(const RankOptions& options) : options_(options) {}

  // For a group of n in each lane.
  TAILRL_INLINE const F32* in_lanes(Words n, int32_t height) {
    if (height != lanes_height_ || !same_bits(n, lanes_n_)) fill_lanes(n, height);
    return lanes_buffer_.reserve(height);
  }

  // For one group over all lanes, whose rank is lane * height + row. `height` is a power of two.
  // Masks make n change from group to group, so the weights of several are kept.
  TAILRL_INLINE const F32* across(int32_t n, int32_t height) {
    const int level = __builtin_ctz(height);
    const int32_t way = n & ((kRowsPerLevel >> max(level, kLevelOfAllWays)) - 1);
    const F32* const rows = levels_[level].rows;
    return rows && levels_[level].sizes[way] == n + 1 ? rows + way * height
                                                      : fill_across(n, height, way);
  }

  int32_t faults = 0;  // Of all sizes so far.

 private:
  static constexpr int kRowsPerLevel = 1024;
  static constexpr int kLevelOfAllWays = 4;
  static constexpr int kLevels = 11;
  static constexpr int kWays = kRowsPerLevel >> kLevelOfAllWays;

  struct Level {
    Buffer<F32> buffer;
    F32* rows = nullptr;
    std::int16_t sizes[kWays] = {};  // Plus 1, so that 0 is none.
  };

  __attribute__((noinline)) void fill_lanes(Words n, int32_t height) {
    lanes_n_ = n;
    lanes_height_ = height;
    F32* const rows = lanes_buffer_.reserve(height);
    if (options_.kind == WeightKind::kHarmonic) return fill_harmonic(n, n, height, rows);
    for (int lane = 0; lane < kWords; ++lane) faults |= faults_of_size(options_, n[lane]);
    const F64* halves[2];
    for (int odd = 0; odd < 2; ++odd) {
      const Tile<PackedRow, false> tile{nullptr, height, alternate_lanes(n, odd)};
      exact_[odd].update(tile, options_, k_of(options_));
      halves[odd] = exact_[odd].from(tile, 0);
    }
    narrow(halves[0], halves[1], height, rows);
  }

  __attribute__((noinline)) const F32* fill_across(int32_t n, int32_t height, int32_t way) {
    Level& level = levels_[__builtin_ctz(height)];
    level.rows = level.buffer.reserve(min(kRowsPerLevel, height * kWays));
    level.sizes[way] = static_cast<std::int16_t>(n + 1);
    F32* const rows = level.rows + way * height;
    if (options_.kind == WeightKind::kHarmonic) {
      fill_harmonic(Words{} + n, n - word_indices() * height, height, rows);
      return rows;
    }
    faults |= faults_of_size(options_, n);
    // Each float64 lane has the ranks of two float32 lanes.
    const Tile<PackedRow, true> tile{nullptr, 2 * height, splat(n)};
    exact_[0].update(tile, options_, k_of(options_));
    const F64* const exact = exact_[0].from(tile, 0);
    narrow(exact, exact + height, height, rows);
    return rows;
  }

  // Fills in TailRL's weights directly in float32, which has twice the lanes and a quicker
  // division.
  void fill_harmonic(Words n, Words in_first_row, int32_t height, F32* rows) const {
    const F32 scale = options_.scale_by_group_size ? __builtin_convertvector(n, F32) : F32{} + 1;
    auto fewest_in = [&](int odd) {
      return fewest_survivors(max(alternate_lanes(n, odd), splat(1)),
                              options_.min_tail_probability);
    };
    const F32 fewest = zip(fewest_in(0), fewest_in(1));
    F32 survivors = __builtin_convertvector(in_first_row, F32);
    for (int32_t r = 0; r < height; ++r, survivors -= 1) {
      rows[r] = survivors >= fewest ? scale / survivors : 0;
    }
  }

  static TAILRL_INLINE F64 alternate_lanes(Words n, int odd) {
    return build<F64>([&](int lane) { return static_cast<double>(n[2 * lane + odd]); });
  }

  static TAILRL_INLINE F32 zip(F64 even, F64 odd) {
    return shuffle<Zipped, kWords>(__builtin_convertvector(even, Vector<float>),
                                   __builtin_convertvector(odd, Vector<float>));
  }

  static void narrow(const F64* even, const F64* odd, int32_t height, F32* rows) {
    for (int32_t r = 0; r < height; ++r) rows[r] = zip(even[r], odd[r]);
  }

  const RankOptions& options_;
  Weights exact_[2];
  Level levels_[kLevels];
  Buffer<F32> lanes_buffer_;
  Words lanes_n_ = {};
  int32_t lanes_height_ = 0;
};

}  // namespace tailrl::TAILRL_ISA
