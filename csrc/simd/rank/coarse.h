// Sorts float32 rewards by 32-bit keys, which fill twice the lanes that packed ones do.
//
// A key is a coarse copy of the reward above its place in the tile. The rewards are then fetched in
// the keys' order, and the few that the copy could not tell apart are put right. That work has a
// budget, beyond which packed keys take over: a tight cluster costs time and changes no result.
#pragma once

#include "../network.h"
#include "input.h"

namespace tailrl::TAILRL_ISA {

// Beyond this, a key has too few bits left for the reward. SSE2 has no minimum of such keys.
constexpr int kCoarseGroup = kWords > 4 ? 16384 : 0;

// Rewards in a stable order, and the place that each had before. Those that are left out come last.
struct SortedTile {
  F32* rewards;
  const BareRow<Words>* places;
  F32* spare;  // Scratch of the same size.
  int32_t height;
  Words kept;  // In each lane's group.
};

// Calls visit(i, place) for the i-th word in memory. Scalar loads and stores are faster here than
// gather and scatter instructions. Places are read ahead of the stores, for counting.h's reason.
// These loops are long and touch only the first-level cache, so they also fetch what comes next.
template <class Visit>
TAILRL_INLINE void for_each_place(const SortedTile& tile, Prefetcher<float>& shared, Visit visit) {
  Prefetcher<float> prefetcher = shared;
  const auto* const places = reinterpret_cast<const int32_t*>(tile.places);
  for (int64_t first = 0, end = tile.height * kWords; first < end; first += 16) {
    if (first & 16) prefetcher.advance(16);
    uint64_t pairs[8];
    unroll<8>([&](auto i) { pairs[i] = load<uint64_t>(places + first + 2 * i); });
    unroll<8>([&](auto i) {
      visit(first + 2 * i, static_cast<uint32_t>(pairs[i]));
      visit(first + 2 * i + 1, static_cast<uint32_t>(pairs[i] >> 32));
    });
  }
  shared = prefetcher;
}

struct NextLane {
  static constexpr int source(int lane) { return lane + 1 < kWords ? lane + 1 : kWords + lane; }
};

// Sorts one tile at a time. A result holds until the next call.
class CoarseSorter {
 public:
  // Sorts one group of more than 4 * kWords, in an order that runs down lane 0, then lane 1, and so
  // on. Places count from `begin`, and those that are not below `size` are padding.
  template <Fill F>
  SortedTile sort_group(Input& shared, int64_t begin, int32_t size, Prefetcher<float>& prefetcher) {
    start(size / kWords + (size % kWords != 0), 4);
    Input input{shared.values, shared.keep};
    F32* const rewards = rewards_;
    Extent extent;
    Words counts = {};
    for (int32_t first = 0, used = used_; first < used; first += 4) {
      unroll<4>([&](auto i) {
        const int32_t at =
            F == Fill::kFull ? (first + i) * kWords : min((first + i) * kWords, size);
        extent.add(rewards[first + i] = input.row<F>(begin + at, size - at, counts));
      });
    }
    shared.largest = max(shared.largest, input.largest);
    if (rest_ == 0) make_keys<F == Fill::kFull>(extent, input.largest);
    return sort<true>(Words{} + (F == Fill::kMasked ? sum_words(counts) : size), prefetcher);
  }

  // Sorts each lane on its own. A place is row * kWords + lane, and the height is a multiple of 8.
  // A row's number is short, so the leading bits of the reward are copy enough. -0 comes before 0.
  SortedTile sort_each(const float* codes, GroupPerLane groups, bool is_masked,
                       Prefetcher<float>& prefetcher) {
    start(groups.tallest, 8);
    F32* const rewards = rewards_;
    BareRow<Words>* const keys = keys_;
    const Words leading = Words{} - height_;
    const int32_t used = used_;
    Words number = {};
    groups.load_all(codes, used, [&](int32_t first, const F32* rows) {
      unroll<4>([&](auto i) {
        const auto bits = bit_cast<Words>(rewards[first + i] = rows[i]);
        const Words rising = bits ^ bit_cast<Words>(bit_cast<Unsigned>(bits >> 31) >> 1);
        keys[first + i].key = (rising & leading) | number;
        number += 1;
      });
    });
    Words kept = is_masked ? Words{} : groups.sizes;
    for (int32_t r = 0; is_masked && r < used; ++r) kept -= rewards[r] != PackedRow::kLeftOut;
    return sort<false>(kept, prefetcher);
  }

 private:
  static constexpr int kRest = 16;
  static constexpr int kRewardsPerSweep = 4096;
  using Unsigned = Vector<uint32_t, kWords>;

  // The bits of the least magnitude but 0, less 1, and any sign.
  struct Extent {
    Unsigned below = ~Unsigned{};
    Words signs = {};

    TAILRL_INLINE void add(F32 rewards) {
      const auto bits = bit_cast<Words>(rewards);
      below = min(below, bit_cast<Unsigned>(bits & INT32_MAX) - 1);
      signs |= bits;
    }
  };

  // Makes room for a tile of `rows` rows, rounded up to a multiple of `step`.
  TAILRL_INLINE void start(int32_t rows, int32_t step) {
    used_ = static_cast<int32_t>(round_up(rows, step));
    height_ = static_cast<int32_t>(power_of_two_from(used_));
    keys_ = key_buffer_.reserve(height_);
    sorted_ = sorted_buffer_.reserve(height_);
    rewards_ = reward_buffer_.reserve(height_);
  }

  // Sorts by coarse keys or, where those fail, by packed ones.
  template <bool Shared>
  TAILRL_INLINE SortedTile sort(Words kept, Prefetcher<float>& prefetcher) {
    const SortedTile tile{sorted_, keys_, rewards_, Shared ? height_ : used_, kept};
    // A batch's groups tend to be alike, so after a failure the next few do not try.
    if (rest_ == 0) {
      if (sort_keys<Shared>(tile, prefetcher)) return tile;
      rest_ = kRest;
    }
    --rest_;
    prefetcher.advance(tile.height * kWords / 2);
    sort_packed<Shared>(tile);
    return tile;
  }

  // Makes the keys of one group. The copy is the float's own bits, counted from the least
  // magnitude. So it spends its levels evenly on the powers of two that the tile spans, whatever
  // the tail. Level 0 is for a reward of 0, and the last is for those that are left out.
  template <bool Full>
  TAILRL_INLINE void make_keys(const Extent& extent, Words largest) {
    const int32_t most = min(across_lanes(largest, [](auto a, auto b) { return max(a, b); })[0],
                             bit_cast<int32_t>(kLargestValue<float>));
    const uint32_t below = across_lanes(extent.below, [](auto a, auto b) { return min(a, b); })[0];
    const int32_t least = static_cast<int32_t>(min<uint32_t>(below, most)) + 1;
    const bool is_signed = across_lanes(extent.signs, [](auto a, auto b) { return a | b; })[0] < 0;
    const int place_bits = __builtin_ctz(height_ * kWords);
    const int32_t last = (1 << (32 - place_bits - is_signed)) - 1;
    const int32_t span = max(most - least, 1);
    int shift = max(__builtin_clz(last) - __builtin_clz(span), 0);
    shift += (span >> shift) + 1 >= last;
    const auto base = static_cast<uint32_t>(least - (1 << shift));
    Unsigned places = bit_cast<Unsigned>(word_indices()) + (is_signed ? 0 : 1u << 31);
    BareRow<Words>* const keys = keys_;
    const F32* const rewards = rewards_;
    for (int32_t r = 0, used = used_; r < used; ++r, places += kWords) {
      const Words bits = bit_cast<Words>(rewards[r]);
      const auto above = bit_cast<Words>(bit_cast<Unsigned>(bits & INT32_MAX) - base);
      Words level = max(above >> shift, Words{});
      if constexpr (!Full) level = min(level, Words{} + last);
      keys[r].key =
          bit_cast<Words>((bit_cast<Unsigned>(bits < 0 ? -level : level) << place_bits) + places);
    }
  }

  // Sorts the keys, fetches the rewards in their order, and repairs it. Returns false if it gave
  // up.
  template <bool Shared>
  bool sort_keys(const SortedTile& tile, Prefetcher<float>& prefetcher) {
    BareRow<Words>* const keys = keys_;
    const int32_t height = height_;
    const int32_t rows = tile.height;
    // These keys name the very last place.
    for (int32_t r = used_; r < height; ++r) keys[r].key = Words{} + INT32_MAX;
    if (used_ < height) rewards_[height - 1] = F32{} + PackedRow::kLeftOut;
    Shared ? sort_across(keys, height, used_) : sort_lanes(keys, height, used_);
    for (int32_t r = 0; r < rows; ++r) {
      keys[r].key = (Shared ? keys[r].key : keys[r].key << __builtin_ctz(kWords) | word_indices()) &
                    (height * kWords - 1);
    }
    for_each_place(
        tile, prefetcher,
        [to = reinterpret_cast<float*>(sorted_), from = reinterpret_cast<const float*>(rewards_)](
            int64_t i, uint32_t place) { to[i] = from[place]; });

    // The longer a group, the more rewards share a level. Sweeps put most of those right.
    const int32_t sweeps = Shared ? rows * kWords / kRewardsPerSweep : 0;
    for (int32_t i = 0; sweeps > 1 && i < sweeps; ++i) sweep(rows);

    // An insertion sort, first within the lanes and then where they meet. It keeps ties in order.
    budget_ = used_ * kWords / 8;
    const F32* const sorted = sorted_;
    for (int32_t r = 1; r < rows; ++r) {
      uint32_t lanes = lanes_below(sorted[r], sorted[r - 1]);
      for (; __builtin_expect(lanes, 0); lanes &= lanes - 1) {
        const int32_t first = __builtin_ctz(lanes) * height;
        if (sink(first + r, first); budget_ < 0) return false;
      }
    }
    if (Shared &&
        lanes_below(shuffle<NextLane, kWords>(sorted[0], sorted[rows - 1]), sorted[rows - 1])) {
      for (int32_t first = height; first < kWords * height; first += height) {
        for (int32_t rank = first; rank < first + height && sink(rank, 0);) ++rank;
      }
    }
    return budget_ >= 0;
  }

  // Goes down all lanes, and swaps the neighbours that are out of order. A 0 may change its
  // sign.
  void sweep(int32_t rows) {
    F32* const rewards = sorted_;
    BareRow<Words>* const places = keys_;
    F32 held = rewards[0];
    Words place = places[0].key;
    for (int32_t r = 1; r < rows; ++r) {
      const F32 next = rewards[r];
      const Words next_place = places[r].key;
      const Words change = (place ^ next_place) & (next < held);
      rewards[r - 1] = min(next, held);
      places[r - 1].key = place ^ change;
      held = max(next, held);
      place = next_place ^ change;
    }
    rewards[rows - 1] = held;
    places[rows - 1].key = place;
  }

  // Moves a reward down to its place, but not below rank `floor`. Returns whether it moved.
  __attribute__((noinline)) bool sink(int32_t rank, int32_t floor) {
    float* const rewards = reinterpret_cast<float*>(sorted_);
    int32_t* const places = reinterpret_cast<int32_t*>(keys_);
    auto word = [rows = height_ - 1, bits = __builtin_ctz(height_)](int32_t of) {
      return (of & rows) * kWords + (of >> bits);
    };
    const float reward = rewards[word(rank)];
    const int32_t place = places[word(rank)];
    const int32_t from = rank;
    for (floor = max(floor, rank - budget_ - 1); rank > floor && rewards[word(rank - 1)] > reward;
         --rank) {
      rewards[word(rank)] = rewards[word(rank - 1)];
      places[word(rank)] = places[word(rank - 1)];
    }
    rewards[word(rank)] = reward;
    places[word(rank)] = place;
    budget_ -= from - rank;
    return rank < from;
  }

  // Sorts the tile by exact keys. The even lanes' packed keys fill `height_` rows, and the odd
  // lanes' as many again.
  template <bool Shared>
  __attribute__((noinline)) void sort_packed(const SortedTile& tile) {
    const int32_t height = height_;
    const int32_t used = used_;
    PackedRow* const rows = row_buffer_.reserve(2 * height);
    PackedRow* const odd = rows + (Shared ? used : height);
    PackedRow* const end = odd + used;
    for (int32_t r = 0; r < used; ++r) {
      PackedRow::pack_alternately<true>(rewards_[r], word_indices() + (r * kWords + 1), Words{},
                                        rows[r], odd[r]);
    }
    for (PackedRow* row = rows + used; row < odd; ++row) *row = PackedRow::padding();
    for (PackedRow* row = end; row < rows + 2 * height; ++row) *row = PackedRow::padding();
    if constexpr (Shared) {
      sort_across(rows, 2 * height, 2 * used);
    } else {
      sort_lanes(rows, height, used);
      sort_lanes(odd, height, used);
    }
    for (int32_t r = 0; r < tile.height; ++r) {
      const Words slots = PackedRow::unpack_alternately(rows[r], rows[height + r], sorted_[r]);
      keys_[r].key = (slots - 1) & (height * kWords - 1);
    }
  }

  Buffer<BareRow<Words>> key_buffer_;
  Buffer<F32> reward_buffer_, sorted_buffer_;
  Buffer<PackedRow> row_buffer_;
  BareRow<Words>* keys_ = nullptr;
  F32 *rewards_ = nullptr, *sorted_ = nullptr;
  int32_t height_ = 0;
  int32_t used_ = 0;
  int32_t budget_ = 0;
  int32_t rest_ = 0;
};

}  // namespace tailrl::TAILRL_ISA
