// REINFORCE, RLOO, GRPO and MaxRL, which are all (reward - mean) * scale.
//
// A chunk is copied, with NaN for the rollouts that are left out, and each group is then summed in
// cache, in float64. Rewards are taken relative to one of the group's own, which gives exact zeros
// for equal rewards and loses nothing to a large offset. A group's rollouts fill the lanes while it
// is read. Its sums then take one lane, so that kLanes groups share their divisions and roots.
#include "access.h"
#include "kernels.h"
#include "lane_sums.h"
#include "moments_tile.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Up to here, the squares around the anchor give a float32 result its digits: the error is N^2 /
// 2^53.
constexpr double kLargestInOnePass = 1 << 14;

// Up to kLanes groups that follow one another.
template <class T>
struct Bundle {
  const T* values;
  const int64_t* bounds;
  int count;

  // Calls visit(i, x, kept) for the vectors of one group. It may write a whole vector at i: groups
  // go in order, so the next one overwrites the excess.
  template <class Visit>
  TAILRL_INLINE void for_each(int group, Visit visit) const {
    int64_t i = bounds[group];
    const int64_t end = bounds[group + 1];
    for (; i + kLanes <= end; i += kLanes) {
      const F64 x = load_wide(values + i);
      visit(i, x, x == x);
    }
    if (i < end) {
      const F64 x = load_wide(values + i);
      visit(i, x, (x == x) & (lane_indices() < end - i));
    }
  }

  // Returns each group's sum of term(group, i, x), in its lane.
  template <bool Compensated, class Term>
  TAILRL_INLINE F64 sums(Term term) const {
    F64 parts[kLanes];
    for (int group = 0; group < kLanes; ++group) {
      Sum<Compensated> total;
      if (group < count) {
        for_each(group,
                 [&](int64_t i, F64 x, auto kept) { total.add(kept ? term(group, i, x) : 0); });
      }
      parts[group] = total.value();
    }
    return sum_each(parts);
  }
};

// Of a Bundle, with a group in each lane. The result is deviation / divisor; the divisor is
// infinite where the result is defined as 0.
struct Moments {
  F64 n, anchor, shift;  // The mean is anchor + shift.
  F64 std, divisor, inverse;

  TAILRL_INLINE F64 deviation(int group, F64 x) const { return (x - anchor[group]) - shift[group]; }
};

// Computes advantages or their gradients, a chunk at a time. T holds the rewards. `Wide` is for
// float64 results, whose sums need compensating and whose squares can overflow.
template <class T, bool Wide>
class Normalizer {
 public:
  Normalizer(const Array& rewards, const Array& grad, const Groups& groups,
             const MomentOptions& options)
      : rewards_(rewards), grad_array_(grad), groups_(groups), options_(options) {}

  // Writes the chunk's results. Returns whether it has a bad group.
  bool run(const Chunk& chunk, Output out) {
    const uint8_t* keep = read(groups_.mask, chunk, mask_buffer_);
    const T* values = value_buffer_.reserve(chunk.size);
    const bool suspect = copy_rewards(chunk, keep);
    results_ = result_buffer_.reserve(chunk.size);
    if (grad_array_.data) {
      grad_ = grad_buffer_.reserve(chunk.size);
      __builtin_memcpy(grad_, read(grad_array_, chunk, raw_grad_), chunk.size * sizeof(T));
    }

    // In stages, so that one bundle's divisions and square root overlap with the next one's sums.
    const int64_t bundles = round_up(chunk.groups, kLanes) / kLanes;
    Moments* moments = moment_buffer_.reserve(bundles);
    auto bundle = [&](int64_t b) {
      const auto count = static_cast<int>(min<int64_t>(chunk.groups - b * kLanes, kLanes));
      return Bundle<T>{values, chunk.bounds + b * kLanes, count};
    };
    Lookahead next_rewards(rewards_, chunk);
    for (int64_t b = 0; b < bundles; ++b) {
      const Bundle<T> groups = bundle(b);
      next_rewards.advance(groups.bounds[groups.count] - groups.bounds[0]);
      measure(groups, b * kLanes, keep != nullptr, moments[b]);
    }
    for (int64_t b = 0; b < bundles; ++b) {
      grad_ ? write_gradients(bundle(b), moments[b]) : write_advantages(bundle(b), moments[b]);
    }

    for (int64_t g = 0; suspect && g < chunk.groups; ++g) {
      bool bad = false;
      for (int64_t i = chunk.bounds[g]; i < chunk.bounds[g + 1]; ++i) {
        bad |= (!keep || keep[i]) && values[i] != values[i];
      }
      if (bad) poison(results_, chunk, g, keep);
    }
    write(results_, chunk, out);
    return suspect;
  }

 private:
  static constexpr bool kIsSingle = std::is_same_v<T, float>;

  const T* read_rewards(const Chunk& chunk, const uint8_t* keep) {
    if constexpr (kIsSingle) {
      return read(rewards_, chunk, raw_rewards_);
    } else {
      return reader_.read(rewards_, chunk, keep);
    }
  }

  // Copies the chunk's rewards, with NaN for those that are left out or bad. Returns whether one is
  // bad.
  bool copy_rewards(const Chunk& chunk, const uint8_t* __restrict keep) {
    using Bits = std::conditional_t<kIsSingle, int32_t, int64_t>;
    const T* __restrict raw = read_rewards(chunk, keep);
    T* __restrict values = value_buffer_.reserve(chunk.size);
    // int64 rewards are relative to their pivots, and only the integers have the exact sign.
    const bool is_maxrl = options_.estimator == Estimator::kMaxrl;
    const bool has_pivots = rewards_.dtype == DType::kI64;
    const auto high = static_cast<T>(largest_value(rewards_.dtype));
    const T low = is_maxrl && !has_pivots ? 0 : -high;
    Bits bad = 0;
    auto copy = [&, size = chunk.size](auto is_kept) {
      for (int64_t i = 0; i < size; ++i) {
        const Bits good = -Bits{(raw[i] >= low) & (raw[i] <= high)};
        const Bits kept = -Bits{is_kept(i)};
        bad |= kept & ~good;
        values[i] = bit_cast<T>(bit_cast<Bits>(raw[i]) | ~(kept & good));
      }
    };
    if (keep) {
      copy([&](int64_t i) { return keep[i] != 0; });
    } else {
      copy([](int64_t) { return true; });
    }
    if (is_maxrl && has_pivots) {
      const int64_t* integers = read(rewards_, chunk, integer_buffer_);
      for (int64_t i = 0; i < chunk.size; ++i) {
        if (integers[i] < 0 && (!keep || keep[i])) {
          values[i] = kNaN;
          bad = 1;
        }
      }
    }
    return bad != 0;
  }

  // Finds the groups' sizes and means, and the divisors that make their deviations this estimator's
  // advantages. `first` is the number of the first group in its chunk.
  TAILRL_INLINE void measure(const Bundle<T>& groups, int64_t first, bool masked,
                             Moments& m) const {
    m.anchor = m.n = m.std = F64{};
    for (int g = 0; g < groups.count; ++g) {
      int64_t i = groups.bounds[g];
      const int64_t end = groups.bounds[g + 1];
      m.n[g] = static_cast<double>(end - i);
      while (i < end && groups.values[i] != groups.values[i]) ++i;
      m.anchor[g] = i < end ? groups.values[i] : 0;
    }
    auto from_anchor = [&](int g, int64_t, F64 x) { return x - m.anchor[g]; };
    const F64 total = groups.template sums<Wide>(from_anchor);
    if (masked) m.n = groups.template sums<false>([](int, int64_t, F64) { return splat(1); });
    const F64 n = max(m.n, splat(1));
    m.shift = total / n;

    F64 divisor = splat(1);
    if (options_.estimator == Estimator::kRloo) {
      divisor = (n - 1) / n;
    } else if (options_.estimator == Estimator::kGrpo) {
      const F64 freedom = m.n - options_.correction;
      m.std = freedom > 0 ? spread(groups, m, total, freedom) : 0;
      divisor = freedom > 0 ? m.std + options_.eps : 0;
    } else if (options_.estimator == Estimator::kMaxrl && kIsSingle) {
      divisor = m.anchor + m.shift;
    } else if (options_.estimator == Estimator::kMaxrl) {  // That sum could lose too many digits.
      auto whole = [&](int g, int64_t, F64 x) { return x + reader_.pivot(first + g); };
      divisor = groups.template sums<Wide>(whole) / n;
    }
    m.divisor = ((divisor > 0) & (m.n > 1)) ? divisor : __builtin_inf();
    m.inverse = 1 / m.divisor;
  }

  // Returns the standard deviations. `total` is the sum of the rewards less their anchor.
  static TAILRL_INLINE F64 spread(const Bundle<T>& groups, const Moments& m, F64 total,
                                  F64 freedom) {
    F64 unit = splat(1);
    for (int g = 0; Wide && g < groups.count; ++g) {
      F64 largest = splat(0x1p-1000);
      groups.for_each(g, [&](int64_t, F64 x, auto kept) {
        largest = max(largest, kept ? max(m.deviation(g, x), -m.deviation(g, x)) : 0);
      });
      unit[g] = max_lanes(largest)[0];
    }
    // Since the anchor is one of the rewards, squares around it cancel by a factor of N at most.
    const auto is_around_mean = m.n > (Wide ? 0 : kLargestInOnePass);
    const F64 shift = is_around_mean ? m.shift : 0;
    const F64 per_unit = Wide ? 1 / unit : unit;
    F64 squares = groups.template sums<Wide>([&](int g, int64_t, F64 x) {
      const F64 d = (x - m.anchor[g]) - shift[g];
      return Wide ? (d * per_unit[g]) * (d * per_unit[g]) : d * d;
    });
    squares = max(is_around_mean ? squares : squares - total * m.shift, F64{}) / freedom;
    return unit * build<F64>([&](int g) { return __builtin_sqrt(squares[g]); });
  }

  // Returns x / divisor. The inverse of a tiny float64 divisor can overflow.
  static TAILRL_INLINE F64 divided(F64 x, double divisor, double inverse) {
    return Wide ? x / divisor : x * inverse;
  }

  // Writes numerator(i, x) / divisor for each kept rollout of group g, and 0 for the others.
  template <class Numerator>
  TAILRL_INLINE void emit(const Bundle<T>& groups, int g, const Moments& m,
                          Numerator numerator) const {
    const double divisor = m.divisor[g];
    const double inverse = m.inverse[g];
    groups.for_each(g, [&, results = results_](int64_t i, F64 x, auto kept) {
      const F64 result = kept ? divided(numerator(i, x), divisor, inverse) : 0;
      store(results + i, __builtin_convertvector(result, Vector<T>) + T(0));  // -0 becomes 0.
    });
  }

  TAILRL_INLINE void write_advantages(const Bundle<T>& groups, const Moments& m) const {
    for (int g = 0; g < groups.count; ++g) {
      emit(groups, g, m, [anchor = m.anchor[g], shift = m.shift[g]](int64_t, F64 x) {
        return (x - anchor) - shift;
      });
    }
  }

  // The gradient has one term through the deviation and one through the divisor.
  void write_gradients(const Bundle<T>& groups, const Moments& m) const {
    auto grad = [incoming = grad_](int64_t i) { return load_wide(incoming + i); };
    const F64 mean = groups.template sums<Wide>([&](int, int64_t i, F64) { return grad(i); }) / m.n;
    F64 pull = {};
    const bool is_maxrl = options_.estimator == Estimator::kMaxrl;
    if (is_maxrl || options_.estimator == Estimator::kGrpo) {
      pull = groups.template sums<Wide>([&](int g, int64_t i, F64 x) {
        return (grad(i) - mean[g]) * divided(m.deviation(g, x), m.divisor[g], m.inverse[g]);
      });
    }
    const F64 flat = is_maxrl ? pull / m.n : F64{};
    const F64 slope = pull / (m.n - options_.correction);
    const F64 per_std = 1 / m.std;
    for (int g = 0; g < groups.count; ++g) {
      emit(groups, g, m, [&, g](int64_t i, F64 x) {
        const F64 centred = grad(i) - mean[g] - flat[g];
        if (!(m.std[g] > 0)) return centred;
        return centred - divided(m.deviation(g, x), m.std[g], per_std[g]) * slope[g];
      });
    }
  }

  const Array &rewards_, &grad_array_;
  const Groups& groups_;
  const MomentOptions options_;
  T *grad_ = nullptr, *results_ = nullptr;
  WideReader reader_;
  Buffer<Moments> moment_buffer_;
  Buffer<uint8_t> mask_buffer_;
  Buffer<int64_t> integer_buffer_;
  Buffer<T> raw_rewards_, value_buffer_, raw_grad_, grad_buffer_, result_buffer_;
};

}  // namespace

bool moments(const Array& rewards, const Array& grad, const Groups& groups,
             const MomentOptions& options, Output out, int threads) {
  bool bad = false;
  const bool is_plain =
      !(groups.offsets || groups.mask.data || grad.data) && fits_float32(rewards.dtype);
  const int64_t width = is_plain ? groups.width : 0;
  const auto by_tiles = width == 4    ? normalize_tiles<4>
                        : width == 8  ? normalize_tiles<8>
                        : width == 16 ? normalize_tiles<16>
                        : width == 32 ? normalize_tiles<32>
                                      : nullptr;
  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    if (by_tiles) return raise_to(bad, by_tiles(rewards, groups, options, out, spans));
    auto drain = [&](auto&& normalizer) {
      for_each_chunk(groups, spans, [&](const Chunk& c) { raise_to(bad, normalizer.run(c, out)); });
    };
    if (out.wide) {
      drain(Normalizer<double, true>(rewards, grad, groups, options));
    } else if (fits_float32(rewards.dtype)) {
      drain(Normalizer<float, false>(rewards, grad, groups, options));
    } else {
      drain(Normalizer<double, false>(rewards, grad, groups, options));
    }
  });
  return bad;
}

}  // namespace tailrl::TAILRL_ISA
