// The share of each group above each threshold.
//
// With few thresholds, a chunk is compared with each as a whole, whatever its groups, and a group's
// count is the difference of two running totals. With many, each reward finds its place among them.
#include "access.h"
#include "kernels.h"

namespace tailrl::TAILRL_ISA {
namespace {

// A threshold in the rewards' own type, rounded down, so that comparing with it is exact.
template <class T>
struct Level {
  T value;
  bool is_below_all;  // No int64 is low enough to stand for it.

  static Level of(double exact) {
    if constexpr (std::is_integral_v<T>) {
      if (!(exact >= -0x1p63)) return {INT64_MIN, true};
      return {exact < 0x1p63 ? static_cast<T>(__builtin_floor(exact)) : INT64_MAX, false};
    } else if constexpr (std::is_same_v<T, float>) {
      const auto near = static_cast<float>(min(max(exact, -1e38), 1e38));
      return {near > exact ? __builtin_nextafterf(near, -__builtin_inff()) : near, false};
    } else {
      return {exact, false};
    }
  }

  // A double does not hold every int64, so the rounding is judged among integers.
  static Level of(int64_t exact) {
    if constexpr (std::is_integral_v<T>) {
      return {exact, false};
    } else {
      const auto near = static_cast<double>(exact);
      const bool is_above = near == 0x1p63 || static_cast<int64_t>(near) > exact;
      return of(is_above ? __builtin_nextafter(near, -__builtin_inf()) : near);
    }
  }

  TAILRL_INLINE bool is_below(T reward) const { return (reward > value) | is_below_all; }
};

// Calls step(i) for each slot. Each pass over a chunk fetches a share of the next, so that memory
// is never idle for long.
template <class Step>
TAILRL_INLINE void for_each_slot(int64_t size, Lookahead& next, Step step) {
  int64_t i = 0;
  for (; i + 128 <= size; i += 128) {
    next.advance(32);
    for (int j = 0; j < 128; ++j) step(i + j);
  }
  for (; i < size; ++i) step(i);
}

// Running totals of up to kChunk flags. One multiplication adds up the eight bytes of a word.
class Totals {
 public:
  template <class Flag>
  TAILRL_INLINE void add_up(int64_t size, Lookahead& next, Flag flag) {
    alignas(64) uint8_t flags[kChunk + 8];
    for_each_slot(size, next, [&](int64_t i) { flags[i] = flag(i); });
    store(flags + size, uint64_t{0});
    for (int64_t w = 0, total = 0; w <= size / 8; ++w) {
      if (w % 4 == 0) next.advance(16);
      const uint64_t sums = load<uint64_t>(flags + 8 * w) * 0x0101010101010101;
      store(within_ + 8 * w, sums << 8);
      before_[w] = static_cast<int32_t>(total);
      total += sums >> 56;
    }
  }
  TAILRL_INLINE int32_t before(int64_t i) const { return before_[i >> 3] + within_[i]; }

 private:
  uint8_t within_[kChunk + 8];
  int32_t before_[kChunk / 8 + 1];
};

// Counts the rewards above each threshold, a chunk at a time.
template <class T>
class Counter {
 public:
  Counter(const Array& rewards, const Array& mask, const Level<T>* levels, const Thresholds& given,
          Output out)
      : rewards_(rewards), mask_(mask), levels_(levels), given_(given), out_(out) {}

  // Writes the chunk's shares. Returns whether it has a bad group.
  bool run(const Chunk& chunk) {
    if (!given_.order && chunk.size <= kChunk) return by_totals(chunk);
    bool bad = false;
    for (int64_t g = 0; g < chunk.groups; ++g) bad |= by_group(chunk, g);
    return bad;
  }

 private:
  static TAILRL_INLINE bool is_bad(T reward) {
    constexpr auto kLargest = kLargestValue<std::conditional_t<sizeof(T) == 4, float, double>>;
    return !std::is_integral_v<T> && !((reward <= kLargest) & (reward >= -kLargest));
  }

  // Reads at most kChunk slots, and returns whether one is bad.
  bool load_slots(const Slots& slots) {
    const T* __restrict values = values_ = read(rewards_, slots, value_buffer_);
    const uint8_t* __restrict keep = keep_ = read(mask_, slots, mask_buffer_);
    std::conditional_t<sizeof(T) == 4, int32_t, int64_t> bad = 0;
    Lookahead next(rewards_, slots);
    if (keep) {
      for_each_slot(slots.size, next,
                    [&](int64_t i) { bad |= is_bad(values[i]) & (keep[i] != 0); });
    } else {
      for_each_slot(slots.size, next, [&](int64_t i) { bad |= is_bad(values[i]); });
    }
    next_ = next;
    return bad != 0;
  }

  // Makes running totals of the kept rewards that pass a test.
  template <class Test>
  TAILRL_INLINE void add_up(int64_t size, Test test) {
    const T* const values = values_;
    Lookahead next = next_;
    if (const uint8_t* const keep = keep_) {
      totals_.add_up(size, next, [=](int64_t i) { return test(values[i]) & (keep[i] != 0); });
    } else {
      totals_.add_up(size, next, [=](int64_t i) { return test(values[i]); });
    }
    next_ = {};
  }

  // Writes how many of each group's kept rewards pass a test.
  template <class Test>
  TAILRL_INLINE void count(const Chunk& chunk, int32_t* __restrict counts, Test test) {
    add_up(chunk.size, test);
    for (int64_t g = 0, before = 0; g < chunk.groups; ++g) {
      const int32_t next = totals_.before(chunk.bounds[g + 1]);
      counts[g] = static_cast<int32_t>(next - before);
      before = next;
    }
  }

  // Does `run`'s work for a small chunk and few thresholds.
  bool by_totals(const Chunk& chunk) {
    const bool bad = load_slots(chunk);
    const int64_t groups = chunk.groups;
    const int64_t* const bounds = chunk.bounds;
    int32_t counts[kChunk];
    double sizes[kChunk];
    if (keep_) {
      count(chunk, counts, [](T) { return true; });
    } else {
      for (int64_t g = 0; g < groups; ++g) counts[g] = int32_t(bounds[g + 1] - bounds[g]);
    }
    for (int64_t g = 0; g < groups; ++g) sizes[g] = max(counts[g], 1);
    if (bad) {
      count(chunk, counts, is_bad);
      for (int64_t g = 0; g < groups; ++g) sizes[g] = counts[g] ? kNaN : sizes[g];
    }
    for (int64_t t = 0; t < given_.count; ++t) {
      count(chunk, counts, [level = levels_[t]](T reward) { return level.is_below(reward); });
      put(chunk.first_group, groups, t, [&](int64_t g) { return counts[g] / sizes[g]; });
    }
    return bad;
  }

  // Writes one group's shares, reading a piece at a time. With an order, above[t] at first counts
  // those that exceed t and no more.
  bool by_group(const Chunk& chunk, int64_t g) {
    const int64_t width = given_.count;
    const int64_t end = chunk.begin + chunk.bounds[g + 1];
    int64_t* const above = above_buffer_.reserve(width + 1) + 1;
    __builtin_memset(above - 1, 0, (width + 1) * sizeof(int64_t));
    int64_t kept = 0;
    bool bad = false;
    for (int64_t begin = chunk.begin + chunk.bounds[g]; begin < end; begin += kChunk) {
      const int64_t size = min(kChunk, end - begin);
      bad |= load_slots({begin, size, chunk.order});
      kept += size;
      for (int64_t i = 0; keep_ && i < size; ++i) kept -= !keep_[i];
      if (given_.order) {
        add_to_buckets(size, above);
        continue;
      }
      for (int64_t t = 0; t < width; ++t) {
        add_up(size, [level = levels_[t]](T reward) { return level.is_below(reward); });
        above[t] += totals_.before(size);
      }
    }
    const double size = bad ? kNaN : static_cast<double>(max<int64_t>(kept, 1));
    for (int64_t t = width - 1, total = 0; t >= 0; --t) {
      total = above[t] + (given_.order ? total : 0);
      put(chunk.first_group + g, 1, given_.order ? given_.order[t] : t,
          [&](int64_t) { return static_cast<double>(total) / size; });
    }
    return bad;
  }

  // Counts each reward under the highest threshold that it exceeds. A binary search, one step for
  // all rewards at a time so that the loads overlap.
  void add_to_buckets(int64_t size, int64_t* above) {
    int64_t below[kChunk];
    __builtin_memset(below, 0, size * sizeof(int64_t));
    for (int64_t left = given_.count + 1; left > 1; left -= left / 2) {
      for (int64_t i = 0, half = left / 2; i < size; ++i) {
        below[i] += half * levels_[below[i] + half - 1].is_below(values_[i]);
      }
    }
    for (int64_t i = 0; i < size; ++i) above[below[i] - 1] += !keep_ || keep_[i];
  }

  // Writes share(g) to one column of the results, for `groups` groups from `first`.
  template <class Share>
  TAILRL_INLINE void put(int64_t first, int64_t groups, int64_t column, Share share) {
    auto into = [&, step = given_.count](auto* __restrict out) {
      out += first * step + column;
      if (step == 1) {
        for (int64_t g = 0; g < groups; ++g) out[g] = share(g);
      } else {
        for (int64_t g = 0; g < groups; ++g) out[g * step] = share(g);
      }
    };
    out_.wide ? into(static_cast<double*>(out_.data)) : into(static_cast<float*>(out_.data));
  }

  const Array &rewards_, &mask_;
  const Level<T>* const levels_;
  const Thresholds given_;
  const Output out_;
  const T* values_ = nullptr;
  const uint8_t* keep_ = nullptr;
  Totals totals_;
  Lookahead next_;
  Buffer<T> value_buffer_;
  Buffer<uint8_t> mask_buffer_;
  Buffer<int64_t> above_buffer_;
};

template <class T>
bool count_tails(const Array& rewards, const Groups& groups, const Thresholds& given, Output out,
                 int threads) {
  bool bad = false;
  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    Buffer<Level<T>> level_buffer;
    Level<T>* const levels = level_buffer.reserve(given.count);
    for (int64_t t = 0; t < given.count; ++t) {
      const int64_t at = given.order ? given.order[t] : t;
      levels[t] = given.are_floats ? Level<T>::of(static_cast<const double*>(given.data)[at])
                                   : Level<T>::of(static_cast<const int64_t*>(given.data)[at]);
    }
    Counter<T> counter(rewards, groups.mask, levels, given, out);
    for_each_chunk(groups, spans, [&](const Chunk& chunk) { raise_to(bad, counter.run(chunk)); });
  });
  return bad;
}

}  // namespace

bool tails(const Array& rewards, const Groups& groups, const Thresholds& thresholds, Output out,
           int threads) {
  const auto count = fits_float32(rewards.dtype)    ? count_tails<float>
                     : rewards.dtype == DType::kF64 ? count_tails<double>
                                                    : count_tails<int64_t>;
  return count(rewards, groups, thresholds, out, threads);
}

}  // namespace tailrl::TAILRL_ISA
