// RLCPR's two passes over the batch: each group's extremes, then the gate and the penalty. Between
// them the caller selects the thresholds. Every comparison is on keys, so none is rounded.
#include "../counting.h"
#include "access.h"
#include "kernels.h"

namespace tailrl::TAILRL_ISA {
namespace {

struct Extremes {
  int64_t low, high;  // Both kNoKey when there are no keys.
};

// Returns the least and the largest of a group's keys.
TAILRL_INLINE Extremes extremes_of(const int64_t* keys, int64_t size) {
  // Without its sign bit, kNoKey is the largest key of all.
  I64 low = I64{} + INT64_MAX;
  I64 high = I64{} + kNoKey;
  auto take = [&](I64 v) {
    low = min(low, v & INT64_MAX);
    high = max(high, v);
  };
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) take(load<I64>(keys + i));
  const I64 lanes = lane_indices();
  if (i < size) take(load<I64>(keys + i) | (lanes >= size - i));
  const int64_t largest = across_lanes(high, [](I64 a, I64 b) { return max(a, b); })[0];
  return {min(across_lanes(low, [](I64 a, I64 b) { return min(a, b); })[0], largest), largest};
}

// The same for a group of at least kWords words. Its last vector overlaps the one before.
TAILRL_INLINE Extremes extremes_of(const int32_t* words, int64_t size) {
  Words low = load<Words>(words + size - kWords);
  Words high = low;
  for (int64_t i = 0; i + kWords < size; i += kWords) {
    low = min(low, load<Words>(words + i));
    high = max(high, load<Words>(words + i));
  }
  return {across_lanes(low, [](Words a, Words b) { return min(a, b); })[0],
          across_lanes(high, [](Words a, Words b) { return max(a, b); })[0]};
}

// The usual chunk, in words: float32 posteriors in [0, 1] order as their bits do, and lengths are
// short. That fills twice the lanes that keys do, and AVX2 has no minimum of 64 bits.
class NarrowReader {
 public:
  // Fills `words`. Returns false if the chunk does not fit them.
  bool read(const Array& posteriors, const Array& lengths, const Chunk& chunk) {
    if (posteriors.dtype != DType::kF32 || is_float(lengths.dtype)) return false;
    const float* __restrict p = TAILRL_ISA::read(posteriors, chunk, floats_);
    const int64_t* __restrict l = TAILRL_ISA::read(lengths, chunk, integers_);
    int32_t* __restrict to = words = word_buffer_.reserve(2 * chunk.size);
    const int64_t size = chunk.size;
    int64_t bits = 0;
    int64_t smallest = kWords;
    uint32_t largest = 0;
    for (int64_t i = 0; i < size; ++i)
      largest = max<uint32_t>(largest, to[i] = bit_cast<int32_t>(p[i]));
    for (int64_t i = 0; i < size; ++i) {
      bits |= l[i];
      to[size + i] = static_cast<int32_t>(l[i]);
    }
    for (int64_t g = 0; g < chunk.groups; ++g) {
      smallest = min(smallest, chunk.bounds[g + 1] - chunk.bounds[g]);
    }
    return smallest == kWords && largest <= bit_cast<uint32_t>(1.0f) && bits >> 31 == 0;
  }

  int32_t* words = nullptr;  // The posteriors, and then the lengths.

 private:
  Buffer<float> floats_;
  Buffer<int64_t> integers_;
  Buffer<int32_t> word_buffer_;
};

// The difference of the values behind two keys, high >= low.
TAILRL_INLINE double difference(int64_t high, int64_t low, bool floats) {
  return floats ? bit_cast<double>(high) - bit_cast<double>(low) : static_cast<double>(high - low);
}

// Writes the penalised rewards, and which rollouts' groups met the penalty's condition. Returns
// whether a base reward is bad.
template <class T>
bool penalize_as(const Array& base, const Array& lengths, const Groups& groups,
                 GroupExtremes extremes, Gate gate, Output out, uint8_t* gated, Spans& spans) {
  Buffer<T> base_buffer, reward_buffer;
  Buffer<uint8_t> mask_buffer, gated_buffer;
  KeyReader length_reader;
  const auto largest = static_cast<T>(largest_value(base.dtype));
  const bool floats = is_float(lengths.dtype);
  int32_t bad = 0;
  for_each_chunk(groups, spans, [&](const Chunk& chunk) {
    const uint8_t* keep = read(groups.mask, chunk, mask_buffer);
    const T* __restrict values = read(base, chunk, base_buffer);
    T* __restrict rewards = reward_buffer.reserve(chunk.size);
    uint8_t* open = gated_buffer.reserve(chunk.size);
    const int64_t size = chunk.size;

    // Start from the base rewards, and check them.
    if (keep) {
      for (int64_t i = 0; i < size; ++i) {
        const T value = values[i];
        rewards[i] = keep[i] ? value : 0;
      }
    } else {
      for (int64_t i = 0; i < size; ++i) rewards[i] = values[i];
    }
    int32_t chunk_bad = 0;
    for (int64_t i = 0; i < size; ++i) chunk_bad |= !(max(rewards[i], -rewards[i]) <= largest);
    bad |= chunk_bad;
    __builtin_memset(open, 0, size);

    // Subtract the penalty in the groups that meet its condition.
    Lookahead next_base(base, chunk), next_rewards(out, chunk, true);
    for (int64_t g = 0; g < chunk.groups; ++g) {
      const int64_t group = chunk.first_group + g;
      const int64_t shortest = extremes.shortest[group];
      next_base.advance(chunk.bounds[g + 1] - chunk.bounds[g]);
      next_rewards.advance(chunk.bounds[g + 1] - chunk.bounds[g]);
      if (shortest <= gate.length_key || extremes.range[group] >= gate.range_key) continue;
      const int64_t begin = chunk.bounds[g];
      const int64_t count = chunk.bounds[g + 1] - begin;
      const int64_t* keys =
          length_reader.read(lengths, {chunk.begin + begin, count, chunk.order},
                             keep ? keep + begin : nullptr, largest_value(lengths.dtype));
      const double span = max(difference(extremes.longest[group], shortest, floats), 1.0);
      if (!keep && !floats && extremes.longest[group] <= INT32_MAX) {  // This becomes SIMD code.
        T* __restrict group_rewards = rewards + begin;
        for (int64_t i = 0; i < count; ++i) {
          const double share = static_cast<int32_t>(keys[i] - shortest) / span;
          group_rewards[i] = static_cast<T>(group_rewards[i] - gate.strength * share);
        }
        __builtin_memset(open + begin, 1, count);
        continue;
      }
      for (int64_t i = 0; i < count; ++i) {
        if (keys[i] == kNoKey) continue;
        const double share = difference(keys[i], shortest, floats) / span;
        rewards[begin + i] = static_cast<T>(rewards[begin + i] - gate.strength * share);
        open[begin + i] = 1;
      }
    }

    // Give NaN to the groups with a bad base reward, posterior or length.
    for (int64_t g = 0; chunk_bad && g < chunk.groups; ++g) {
      bool group_bad = false;
      for (int64_t i = chunk.bounds[g]; i < chunk.bounds[g + 1]; ++i) {
        group_bad |= (!keep || keep[i]) && !(max(values[i], -values[i]) <= largest);
      }
      if (group_bad) poison(rewards, chunk, g, keep);
    }
    for (int64_t g = 0; g < chunk.groups; ++g) {
      if (extremes.range[chunk.first_group + g] != kBadKey) continue;
      poison(rewards, chunk, g, keep);
    }
    write(rewards, chunk, out);
    write(open, chunk, gated);
  });
  return bad != 0;
}

}  // namespace

// Writes each group's extremes, and returns the statistics of the lengths, whose `bad` covers the
// posteriors too. Ranges are rounded to the result's type.
KeyStats group_extremes(const Array& posteriors, const Array& lengths, const Groups& groups,
                        GroupExtremes extremes, bool wide, int threads) {
  KeyStats stats{0, kNoKey, false};
  const bool floats = is_float(posteriors.dtype);
  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    KeyReader posterior_reader, length_reader;
    Buffer<uint8_t> mask_buffer;
    NarrowReader narrow;
    Buffer<uint32_t> count_buffer;  // A spare one takes what is left out or too long.
    uint32_t* const counts =
        extremes.length_counts ? count_buffer.reserve(kShortLengths + 1) : nullptr;
    if (counts) __builtin_memset(counts, 0, (kShortLengths + 1) * sizeof *counts);
    auto count = [&](const auto* keys, int64_t size) {
      for_each_index(keys, counts ? size : 0,
                     [=](int64_t, uint64_t key) { ++counts[min<uint64_t>(key, kShortLengths)]; });
    };
    int64_t kept = 0;
    int64_t longest = kNoKey;
    for_each_chunk(groups, spans, [&](const Chunk& chunk) {
      const uint8_t* keep = read(groups.mask, chunk, mask_buffer);
      Lookahead next_posteriors(posteriors, chunk), next_lengths(lengths, chunk);

      // The usual chunk, in 32-bit words.
      if (!keep && narrow.read(posteriors, lengths, chunk)) {
        for (int64_t g = 0; g < chunk.groups; ++g) {
          const int64_t begin = chunk.bounds[g];
          const int64_t size = chunk.bounds[g + 1] - begin;
          next_posteriors.advance(size);
          next_lengths.advance(size);
          const Extremes p = extremes_of(narrow.words + begin, size);
          const Extremes l = extremes_of(narrow.words + chunk.size + begin, size);
          count(narrow.words + chunk.size + begin, size);
          auto value = [](int64_t bits) { return double{bit_cast<float>(int32_t(bits))}; };
          const double exact = value(p.high) - value(p.low);
          const int64_t group = chunk.first_group + g;
          extremes.shortest[group] = l.low;
          extremes.longest[group] = l.high;
          extremes.range[group] = bit_cast<int64_t>(wide ? exact : static_cast<float>(exact));
          longest = max(longest, l.high);
        }
        kept += chunk.size;
        return;
      }

      // Any other chunk, in 64-bit keys.
      const int64_t* p = posterior_reader.read(posteriors, chunk, keep, 1);
      const int64_t* l = length_reader.read(lengths, chunk, keep, largest_value(lengths.dtype));
      count(l, chunk.size);
      int64_t left_out = 0;
      for (int64_t i = 0; keep && i < chunk.size; ++i) left_out += keep[i] == 0;
      kept += chunk.size - left_out;
      for (int64_t g = 0; g < chunk.groups; ++g) {
        const int64_t begin = chunk.bounds[g];
        const int64_t size = chunk.bounds[g + 1] - begin;
        next_posteriors.advance(size);
        next_lengths.advance(size);
        const Extremes length = extremes_of(l + begin, size);
        const Extremes posterior = extremes_of(p + begin, size);
        const double exact = difference(posterior.high, posterior.low, floats);
        const double range = wide ? exact : static_cast<float>(exact);
        const int64_t group = chunk.first_group + g;
        extremes.shortest[group] = length.low;
        extremes.longest[group] = length.high;
        extremes.range[group] = posterior.high == kNoKey ? kNoKey : bit_cast<int64_t>(range);
        longest = max(longest, length.high);
        if (!posterior_reader.bad && !length_reader.bad) continue;
        for (int64_t i = begin; i < begin + size; ++i) {
          if ((!keep || keep[i]) && (p[i] | l[i]) < 0) extremes.range[group] = kBadKey;
        }
      }
    });

    // Add this thread's totals to the batch's.
    for (int64_t length = 0; counts && length <= min(longest, kShortLengths - 1); ++length) {
      add_to(extremes.length_counts[length], counts[length]);
    }
    add_to(stats.count, kept);
    raise_to(stats.largest, longest);
    raise_to(stats.bad, posterior_reader.bad || length_reader.bad);
  });
  return stats;
}

bool penalize(const Array& base, const Array& lengths, const Groups& groups, GroupExtremes extremes,
              Gate gate, Output out, uint8_t* gated, int threads) {
  bool bad = false;
  const auto run = fits_float32(base.dtype) && !out.wide ? penalize_as<float> : penalize_as<double>;
  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    raise_to(bad, run(base, lengths, groups, extremes, gate, out, gated, spans));
  });
  return bad;
}

}  // namespace tailrl::TAILRL_ISA
