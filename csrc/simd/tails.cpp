// The share of each group above each threshold.
//
// With few thresholds, a chunk is compared with each as a whole, whatever its groups. That leaves
// a bit for each reward, and a group's count is the difference of two running totals of those. With
// many thresholds, each reward finds its place among them.
#include "access.h"
#include "intrinsics.h"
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

// A flag for each of up to kChunk slots, and their running totals.
struct Flags {
  static constexpr int kWordsOfFlags = kChunk / 64 + 1;
  uint64_t words[kWordsOfFlags];
  int32_t totals[kWordsOfFlags];  // Up to the end of each word.

  // Sets the words to word_at(first slot), and those of the slots that are left to flag_at(slot).
  template <class WordAt, class FlagAt>
  TAILRL_INLINE void fill(int64_t size, const Flags* kept, WordAt word_at, FlagAt flag_at) {
    int32_t total = 0;
    auto put = [&](int64_t w, uint64_t word) {
      totals[w] = total += __builtin_popcountll(words[w] = kept ? word & kept->words[w] : word);
    };
    const int64_t whole = size / 64;
    for (int64_t w = 0; w < whole; ++w) put(w, word_at(64 * w));
    uint64_t last = 0;
    for (int64_t i = size - 1; i >= 64 * whole; --i) last = 2 * last + flag_at(i);
    put(whole, last);
  }

  TAILRL_INLINE int32_t before(int64_t i) const {
    return totals[i >> 6] - __builtin_popcountll(words[i >> 6] >> (i & 63));
  }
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
  static constexpr int kWidth = TAILRL_VECTOR_BYTES / sizeof(T);
  using Rewards = Vector<T, kWidth>;
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

  // Reads at most kChunk slots.
  void load_slots(const Slots& slots) {
    size_ = slots.size;
    values_ = read(rewards_, slots, value_buffer_);
    next_ = Lookahead(rewards_, slots);
    const uint8_t* const keep = keep_ = read(mask_, slots, mask_buffer_);
    if (!keep) return;
    auto word_at = [=](int64_t first) {
      uint64_t word = 0;
      unroll<8>([&](auto i) {  // The product's top byte has a bit for each of eight flags.
        word |= (load<uint64_t>(keep + first + 8 * i) * 0x0102040810204080 >> 56) << 8 * i;
      });
      return word;
    };
    kept_.fill(size_, nullptr, word_at, [=](int64_t i) { return keep[i] != 0; });
  }

  // Flags the kept rewards that pass a test, which takes a vector or one reward.
  template <class Test>
  TAILRL_INLINE void flag(Test test) {
    const T* const values = values_;
    Lookahead next = next_;
    auto word_at = [&](int64_t first) {
      next.advance(32);
      uint64_t word = 0;
      unroll<64 / kWidth>([&](auto i) {
        word |= uint64_t{bits_of(test(load<Rewards>(values + first + i * kWidth)))} << i * kWidth;
      });
      return word;
    };
    flags_.fill(size_, keep_ ? &kept_ : nullptr, word_at,
                [=](int64_t i) { return test(values[i]); });
    next_ = {};
  }

  // Returns whether a kept reward is bad, and if so flags those that are. This pass and the next
  // each fetch half of the next chunk, so that memory is never idle for long.
  TAILRL_INLINE bool flag_bad() {
    if constexpr (std::is_integral_v<T>) {
      return false;
    } else {
      using Magnitudes = Vector<Bits, kWidth>;  // Bits order as magnitudes do, with NaN above all.
      auto magnitude = [](auto x) {
        using Integers = std::conditional_t<sizeof x == sizeof(T), Bits, Magnitudes>;
        return bit_cast<Integers>(x) & ~bit_cast<Bits>(T(-0.0));
      };
      const auto limit = bit_cast<Bits>(kLargestValue<T>);
      const T* const values = values_;
      const int64_t size = size_;
      Lookahead next = next_;
      Magnitudes over = {};
      int64_t i = 0;
      for (; i + 64 <= size; i += 64) {
        next.advance(32);
        unroll<64 / kWidth>(
            [&](auto j) { over |= limit - magnitude(load<Rewards>(values + i + j * kWidth)); });
      }
      for (; i < size; ++i) over |= limit - magnitude(values[i]);
      next_ = next;
      if (!bits_of(over < 0)) return false;
      flag([=](auto x) { return magnitude(x) > limit; });
      return flags_.before(size) > 0;
    }
  }

  TAILRL_INLINE void flag_above(const Level<T>& level) {
    if (level.is_below_all) return flag([](auto x) { return x == x; });
    flag([value = level.value](auto x) { return x > value; });
  }

  // Writes how many flags each group has.
  static TAILRL_INLINE void count(const Flags& flags, const Chunk& chunk,
                                  int32_t* __restrict counts) {
    const int64_t* const bounds = chunk.bounds;
    int32_t before = 0;
#pragma GCC unroll 4
    for (int64_t g = 0, groups = chunk.groups; g < groups; ++g) {
      const int32_t next = flags.before(bounds[g + 1]);
      counts[g] = next - before;
      before = next;
    }
  }

  // Does `run`'s work for a small chunk and few thresholds.
  bool by_totals(const Chunk& chunk) {
    load_slots(chunk);
    const bool bad = flag_bad();
    const int64_t groups = chunk.groups;
    const int64_t* const bounds = chunk.bounds;
    int32_t counts[kChunk];
    float sizes[kChunk];
    if (keep_) {
      count(kept_, chunk, counts);
    } else {
      for (int64_t g = 0; g < groups; ++g) counts[g] = int32_t(bounds[g + 1] - bounds[g]);
    }
    for (int64_t g = 0; g < groups; ++g) sizes[g] = static_cast<float>(max(counts[g], 1));
    if (bad) {
      count(flags_, chunk, counts);
      for (int64_t g = 0; g < groups; ++g) sizes[g] = counts[g] ? float(kNaN) : sizes[g];
    }
    for (int64_t t = 0; t < given_.count; ++t) {
      flag_above(levels_[t]);
      count(flags_, chunk, counts);
      put(chunk.first_group, groups, t,
          [&](int64_t g, auto zero) { return (zero + counts[g]) / sizes[g]; });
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
      load_slots({begin, size, chunk.order});
      bad |= flag_bad();
      kept += keep_ ? kept_.before(size) : size;
      if (given_.order) {
        add_to_buckets(size, above);
        continue;
      }
      for (int64_t t = 0; t < width; ++t) {
        flag_above(levels_[t]);
        above[t] += flags_.before(size);
      }
    }
    const double size = bad ? kNaN : static_cast<double>(max<int64_t>(kept, 1));
    for (int64_t t = width - 1, total = 0; t >= 0; --t) {
      total = above[t] + (given_.order ? total : 0);
      put(chunk.first_group + g, 1, given_.order ? given_.order[t] : t,
          [&](int64_t, auto) { return static_cast<double>(total) / size; });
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

  // Writes share(g, zero) to one column of the results, for `groups` groups from `first`. `zero`
  // has the results' type.
  template <class Share>
  TAILRL_INLINE void put(int64_t first, int64_t groups, int64_t column, Share share) {
    auto into = [&, step = given_.count](auto* __restrict out) {
      out += first * step + column;
      const std::decay_t<decltype(*out)> zero = 0;
      if (step == 1) {
        for (int64_t g = 0; g < groups; ++g) out[g] = share(g, zero);
      } else {
        for (int64_t g = 0; g < groups; ++g) out[g * step] = share(g, zero);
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
  int64_t size_ = 0;
  Flags kept_, flags_;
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
