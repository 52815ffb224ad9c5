// How the float32 rank kernels read a chunk: straight from the rewards and their mask, looking for
// bad values and fetching the next chunk on the way.
#pragma once

#include "../intrinsics.h"
#include "keys.h"

namespace tailrl::TAILRL_ISA {

// Which of a row's lanes count: all, those before the group's end, or those of them that are kept.
enum class Fill { kFull, kPartial, kMasked };

// A row may be read past the chunk's end, so both arrays need kWords of slack.
struct Input {
  const float* values;
  const uint8_t* keep;
  Words largest = {};  // The bits of the largest magnitude so far.

  // The row at slot `at`, of which `left` lanes are in the group. Adds the kept ones to `counts`.
  template <Fill F>
  TAILRL_INLINE F32 row(int64_t at, int32_t left, Words& counts) {
    const F32 x = load<F32>(values + at);
    const Words larger = max(largest, bit_cast<Words>(x) & INT32_MAX);
    if constexpr (F == Fill::kFull) {
      largest = larger;
      return x;
    }
    Words lanes = word_indices();
    if constexpr (F == Fill::kMasked) lanes = load_bytes(keep + at) != 0 ? lanes : INT32_MAX;
    largest = lanes < left ? larger : largest;
    if constexpr (F == Fill::kMasked) counts = lanes < left ? counts + 1 : counts;
    return lanes < left ? x : PackedRow::kLeftOut;
  }

  bool met_bad_value() const {
    return across_lanes(largest, [](Words a, Words b) { return max(a, b); })[0] >
           bit_cast<int32_t>(kLargestValue<float>);
  }
};

struct GroupSlots {
  int32_t begin, size;
};

// A group in each lane, whose codes are moved four rows at a time. Four that would pass a group's
// end move back to end with it. The ones that they repeat are left out, and results are stored from
// the last rows to the first, so that theirs are overwritten. A group of less than 4 reads and
// writes 4 all the same, so it must come before those that follow it.
struct GroupPerLane {
  Words begins, sizes;
  int32_t shortest, tallest;  // Bounds on the sizes, none of which is 0.

  // Where the four rows from `first` begin.
  TAILRL_INLINE Words slots_of(int32_t first) const {
    return begins + min(max(sizes - 4, Words{}), Words{} + first);
  }

  TAILRL_INLINE void load(const float* codes, const int32_t* slots, int32_t first,
                          F32* rows) const {
    load_transposed(codes, slots, rows);
    unroll<4>([&](auto r) {
      rows[r] = sizes > (first ? first + 3 - r : r) ? rows[r] : PackedRow::kLeftOut;
    });
  }

  // Calls visit(first, rows) for each four of `height` rows.
  template <class Visit>
  TAILRL_INLINE void load_all(const float* codes, int32_t height, Visit visit) const {
    int32_t first = 0, slots[kWords];
    F32 rows[4];
    for (spill(begins, slots); first + 4 <= shortest; first += 4) {
      load_transposed(codes + first, slots, rows);
      visit(first, rows);
    }
    for (; first < height; first += 4) {
      spill(slots_of(first), slots);
      load(codes, slots, first, rows);
      visit(first, rows);
    }
  }

  TAILRL_INLINE void store_all(const F32* rows, float* results) const {
    int32_t first = (tallest - 1) & -4, slots[kWords];
    for (; first >= 0 && first + 4 > shortest; first -= 4) {
      spill(slots_of(first), slots);
      store_transposed(rows + first, slots, results);
    }
    for (spill(begins, slots); first >= 0; first -= 4) {
      store_transposed(rows + first, slots, results + first);
    }
  }

 private:
  // GCC would extract each lane, where a load is cheaper.
  static TAILRL_INLINE void spill(Words v, int32_t (&to)[kWords]) {
    store(to, v);
    asm("" : "+m"(to));
  }
};

// Asks the cache for a chunk's worth of rewards, mask and results, a few lines at a time.
template <class Value>
class Prefetcher {
 public:
  Prefetcher() = default;

  // Where there is nothing to fetch, `idle` stands in: an address that is mapped costs less.
  Prefetcher(const Lookahead& rewards, const Lookahead& mask, const Lookahead& out,
             const void* idle)
      : rewards_(rewards.address_or(idle)),
        mask_(mask.address_or(nullptr)),
        out_(out.address_or(idle)) {}

  // Fetches `slots` slots, and moves on by `step`.
  TAILRL_INLINE void advance(int64_t slots, int64_t step) {
    for (int64_t byte = 0; byte < slots * kBytes; byte += 64) {
      touch(rewards_ + byte);
      touch(out_ + byte);
    }
    rewards_ += step * kBytes;
    out_ += step * kBytes;
    if (!mask_) return;
    for (int64_t byte = 0; byte < slots; byte += 64) touch(mask_ + byte);
    mask_ += step;
  }
  TAILRL_INLINE void advance(int64_t slots) { advance(slots, slots); }

 private:
  static constexpr int64_t kBytes = sizeof(Value);
  static TAILRL_INLINE void touch(std::uintptr_t at) {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
  }

  std::uintptr_t rewards_ = 0;
  std::uintptr_t mask_ = 0;
  std::uintptr_t out_ = 0;
};

// What the float32 kernels share while they work on a chunk.
struct Float32Chunk {
  Input input;
  Prefetcher<float> prefetcher;
  float* results;
};

}  // namespace tailrl::TAILRL_ISA
