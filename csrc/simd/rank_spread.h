// Sorts a large group in nearly linear time, where a network takes n log^2 n.
//
// A sample of the rewards gives a piecewise linear estimate of each one's rank. A counting sort by
// that estimate leaves every reward a few places from its own, and merges of neighbouring blocks
// do the rest. The order is checked, so a poor estimate costs time and changes no result.
#pragma once

#include "../counting.h"
#include "network.h"
#include "rank_keys.h"

namespace tailrl::TAILRL_ISA {

class Spreader {
 public:
  // Below, the network is as fast. Above, its tasks bring in idle threads, and it needs no scratch.
  static bool suits(int64_t rollouts) { return rollouts > 4096 && rollouts <= 1 << 19; }

  // Puts the keys of codes[begin, end) into `size` rows, and returns whether they are sorted as
  // sort_across would leave them.
  template <bool Stable>
  bool sort(const float* codes, int64_t begin, int64_t end, PackedRow* rows, int64_t size) {
    const int64_t count = end - begin;
    uint32_t* const places = place_buffer_.reserve(count);
    const int64_t buckets = estimate(codes + begin, count, places);
    counting_places(places, count, buckets, start_buffer_.reserve(buckets + 1), places);
    const uint32_t row_bits = __builtin_ctzll(size), row_mask = size - 1;
    for (int64_t i = 0; i < count; ++i) {  // From a rank to a byte of the rows.
      places[i] = ((places[i] & row_mask) * kLanes + (places[i] >> row_bits)) * sizeof(double);
    }

    for (int64_t r = 0; count < size * kLanes && r < size; ++r) rows[r] = PackedRow::padding();
    char* const keys = reinterpret_cast<char*>(rows);
    for_each_index(places, count, [=](int64_t i, int64_t place) {
      store(keys + place, PackedRow::bits<Stable>(codes[begin + i], begin + i + 1));
    });
    return settle(rows, size);
  }

 private:
  static constexpr int kCellBits = 10;
  static constexpr int kSampleStep = 3;
  static constexpr int kBlock = kRegisterRows / 2;
  static constexpr int kMostRounds = 16;

  // Rises with the reward.
  template <class Bits, class Floats>
  static TAILRL_INLINE Bits ordinal(Floats codes) {
    const auto bits = bit_cast<Bits>(codes + 0.0f);
    return bits ^ ((bits >> 31) & INT32_MAX);
  }

  // Writes each reward's bucket, and returns how many there are. The range of the rewards' bits is
  // cut into equal cells, and a cell has a bucket for each sample in it, and one more. Rollouts
  // that are left out have the last cell to themselves.
  static int64_t estimate(const float* __restrict codes, int64_t count,
                          uint32_t* __restrict buckets) {
    Words lows = Words{} + INT32_MAX, highs = Words{} + INT32_MIN;
    for (int64_t i = 0; i < count; i += kWords) {
      const Words ordinals = ordinal<Words>(load<F32>(codes + min(i, count - kWords)));
      lows = min(lows, ordinals);
      highs = ordinals == ordinal<int32_t>(PackedRow::kLeftOut) ? highs : max(highs, ordinals);
    }
    int32_t low = lows[0], high = highs[0];
    for (int w = 1; w < kWords; ++w) low = min(low, lows[w]), high = max(high, highs[w]);
    const uint32_t base = low, span = max(low, high) - base;
    const int shift = max(32 - __builtin_clz(span | 1) - kCellBits, 0);
    const uint32_t last = (span >> shift) + 1;
    for (int64_t i = 0; i < count; ++i)
      buckets[i] = min(ordinal<int32_t>(codes[i]) - base, last << shift);

    struct {
      uint32_t first, width;
    } cells[(1 << kCellBits) + 1];
    for (uint32_t c = 0; c <= last; ++c) cells[c].width = 1;
    constexpr int kBatch = 8;
    for (int64_t i = 0; i + kBatch * kSampleStep <= count; i += kBatch * kSampleStep) {
      uint32_t sampled[kBatch];
      unroll<kBatch>([&](auto j) { sampled[j] = buckets[i + j * kSampleStep] >> shift; });
      unroll<kBatch>([&](auto j) { ++cells[sampled[j]].width; });
    }
    uint32_t total = 0;
    for (uint32_t c = 0; c <= last; ++c) cells[c].first = total, total += cells[c].width;
    const uint64_t to_fraction = uint64_t{1} << (32 - shift);
    for_each_index(buckets, count, [&](int64_t i, uint64_t offset) {
      const uint64_t at = offset * to_fraction;
      const auto [first, width] = cells[at >> 32];
      buckets[i] = first + static_cast<uint32_t>((at & UINT32_MAX) * width >> 32);
    });
    return total;
  }

  // Merges two sorted blocks, if any lane needs it. Ties need nothing: they came in order.
  static TAILRL_INLINE bool mend(PackedRow* blocks) {
    const F64 below = blocks[kBlock - 1].value();
    if (same_bits(min(below, blocks[kBlock].value()), below)) return false;
    run_pass<Bitonic<2 * kBlock, true>>(blocks);
    return true;
  }

  // The same for the last block of each lane and the first of the next.
  static bool mend_across_lanes(PackedRow* rows, int64_t size) {
    PackedRow blocks[2 * kBlock];
    const double padding = PackedRow::padding().key[0];
    for (int r = 0; r < kBlock; ++r) {
      blocks[r] = rows[size - kBlock + r];
      blocks[kBlock + r].key =
          build<F64>([&](int l) { return l + 1 < kLanes ? rows[r].key[l + 1] : padding; });
    }
    if (!mend(blocks)) return false;
    for (int r = 0; r < kBlock; ++r) {
      rows[size - kBlock + r] = blocks[r];
      rows[r].key =
          build<F64>([&](int l) { return l ? blocks[kBlock + r].key[l - 1] : rows[r].key[0]; });
    }
    return true;
  }

  // An odd-even transposition sort of blocks, which gives up when it is not nearly done.
  static bool settle(PackedRow* rows, int64_t size) {
    run_pass<OddEven<2 * kBlock>>(rows, size);
    int64_t merges_left = 3 * size / kBlock;
    for (int round = 1; round <= kMostRounds && merges_left > 0; ++round) {
      int64_t merges = round % 2 && mend_across_lanes(rows, size);
      for (int64_t r = round % 2 * kBlock; r + 2 * kBlock <= size; r += 2 * kBlock) {
        merges += mend(rows + r);
      }
      if (merges == 0) return true;
      merges_left -= merges;
    }
    return false;
  }

  Buffer<uint32_t> place_buffer_, start_buffer_;
};

}  // namespace tailrl::TAILRL_ISA
