// Advantages of a float32 group that AVX-512 can hold in its registers. It is sorted bare, across
// the lanes, and each reward then finds its result by a binary search whose probes are permutes.
#pragma once

#include "../network.h"
#include "input.h"
#include "sums.h"
#include "weights.h"

namespace tailrl::TAILRL_ISA {

// With narrower vectors, the search costs more than a scatter.
constexpr int kSearchGroup = kWords == 16 ? kRegisterRows * kWords : 0;

class SearchRanker {
 public:
  SearchRanker(const RankOptions& options, Float32Weights& weights)
      : center_(options.center), weights_(weights) {}

  // Ranks `count` groups, each of more than half of `room`, which is 4, 8 or 16 rows.
  template <Fill F, class GroupAt>
  void run(Float32Chunk& chunk, int64_t count, int64_t room, GroupAt group_at) {
    unroll<3>([&](auto level) {
      constexpr int kRows = 4 << level;
      constexpr int kGroups = kRows == 4 ? 2 : 1;
      for (int64_t first = 0; room == kRows * kWords && first < count; first += kGroups) {
        GroupSlots groups[kGroups];  // The last one is repeated, and writes the same results again.
        unroll<kGroups>([&](auto i) { groups[i] = group_at(min(first + i, count - 1)); });
        sort_and_search<kRows, kGroups, F>(chunk, groups);
      }
    });
  }

 private:
  // In blocks of 2 * Half lanes, the upper half takes the lower half's last lane. The lower gets 0.
  template <int Half>
  struct Carried {
    static constexpr int source(int lane) { return lane & Half ? (lane & -Half) - 1 : kWords; }
  };

  // Several groups at once, so that one's latencies hide behind another's work.
  template <int Rows, int Groups, Fill F>
  TAILRL_FLATTEN __attribute__((noinline)) void sort_and_search(Float32Chunk& chunk,
                                                                const GroupSlots* groups) {
    BareRow<F32> keys[Groups * Rows];
    F32 rewards[Groups][Rows], sorted[Groups][Rows], results[Groups][Rows];
    int32_t kept[Groups];

    // Load the rewards.
    Input input = chunk.input;
    unroll<Groups>([&](auto g) {
      const auto begin = groups[g].begin;
      const auto size = groups[g].size;
      chunk.prefetcher.advance(Rows * kWords, size);
      Words counts = {};
      unroll<Rows>([&](auto r) {
        const int32_t at = F == Fill::kFull || 2 * r < Rows ? r * kWords : min(r * kWords, size);
        keys[g * Rows + r].key = rewards[g][r] = input.row<F>(begin + at, size - at, counts);
      });
      kept[g] = F == Fill::kMasked ? sum_words(counts) : size;
    });
    chunk.input.largest = input.largest;

    // Sort them, and compute the result of each rank.
    sort_in_registers<Rows, Groups>(keys);
    unroll<Groups>([&](auto g) {
      unroll<Rows>([&](auto r) { sorted[g][r] = keys[g * Rows + r].key; });
      const F32 first = sum_gaps<true, Rows>(sorted[g], weights_.across(kept[g], Rows), Rows,
                                             Words{} + kept[g], center_, results[g]);
      // Every row takes every step of the scan over lanes. Adding one finished prefix would round
      // neighbouring lanes differently, and could put a higher reward's result below a lower one's.
      unroll<__builtin_ctz(kWords)>([&](auto k) {
        const F32 carry = shuffle<Carried<(1 << k)>, kWords>(results[g][Rows - 1], F32{});
        unroll<Rows>([&](auto r) { results[g][r] += carry; });
      });
      unroll<Rows>([&](auto r) { results[g][r] += first; });
    });
    unroll<Groups>([&](auto g) {
      // Each reward finds its result, which is stored in the reward's place.
      const int32_t size = F == Fill::kFull ? Rows * kWords : groups[g].size;
      float* const to = chunk.results + groups[g].begin;
      search<Rows>(sorted[g], results[g], rewards[g], size, [&](int r, F32 result) {
        if (F == Fill::kMasked) result = rewards[g][r] == PackedRow::kLeftOut ? 0 : result;
        if (F == Fill::kFull) return store(to + r * kWords, result);
        store_first(to, r * kWords, size, result);
      });
    });
  }

  // The entry of a table in the lane and row that the first `Known` bits of a row's number select.
  // The highest of those is a bit of `at`, since one permute can choose between two rows.
  template <int Rows, int Known>
  static TAILRL_INLINE F32 pick(const F32* table, Words at, const Words* is_upper) {
    if constexpr (Known == 0) {
      return permute(table[0], at);
    } else if constexpr (Known == 1) {
      return permute(table[0], table[Rows / 2], at);
    } else {
      const F32 lower = pick<Rows, Known - 1>(table, at, is_upper);
      const F32 upper = pick<Rows, Known - 1>(table + (Rows >> Known), at, is_upper);
      return is_upper[Known - 1] ? upper : lower;
    }
  }

  // The lanes that step `Step` of the search would probe, by the lane that it has reached.
  template <int Step>
  struct Probed {
    static constexpr int source(int lane) {
      return (lane & -(kWords >> Step)) + (kWords / 2 >> Step);
    }
  };

  // Each reward takes the result of the last rank that is not above it, so ties get the same bits.
  // The search finds that rank's lane, and then its row. Four rows of rewards go in step.
  template <int Rows, class Emit>
  static TAILRL_INLINE void search(const F32* sorted, const F32* results, const F32* rewards,
                                   int32_t size, Emit emit) {
    constexpr int kLaneBits = __builtin_ctz(kWords);
    constexpr int kRowBits = __builtin_ctz(Rows);
    F32 probes[kLaneBits];
    unroll<kLaneBits>(
        [&](auto k) { probes[k] = shuffle<Probed<k>, kWords>(sorted[0], sorted[0]); });
    for (int first = 0; first < Rows && (Rows == 4 || first * kWords < size); first += 4) {
      const F32* const x = rewards + first;
      Words at[4] = {}, is_upper[4][kRowBits];
      unroll<kLaneBits>([&](auto k) {
        unroll<4>([&](auto i) {
          const F32 probe = k ? permute(probes[k], at[i]) : probes[0];
          at[i] = probe <= x[i] ? at[i] | (kWords / 2 >> k) : at[i];
        });
      });
      unroll<kRowBits>([&](auto step) {
        constexpr int k = step;
        unroll<4>([&](auto i) {
          is_upper[i][k] = pick<Rows, k>(sorted + (Rows / 2 >> k), at[i], is_upper[i]) <= x[i];
          if (k == 0) at[i] = is_upper[i][0] ? at[i] | kWords : at[i];
        });
      });
      unroll<4>(
          [&](auto i) { emit(first + i, pick<Rows, kRowBits>(results, at[i], is_upper[i])); });
    }
  }

  const bool center_;
  Float32Weights& weights_;
};

}  // namespace tailrl::TAILRL_ISA
