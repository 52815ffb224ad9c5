// REINFORCE, RLOO, GRPO and MaxRL, which are all (reward - mean) * scale.
//
// A chunk is widened to float64, with NaN for the rollouts that are left out, and each group is
// then summed in cache. Rewards are taken relative to one of the group's own, which gives exact
// zeros for equal rewards and loses nothing to a large offset.
#include "access.h"
#include "kernels.h"
#include "moments_tile.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Up to here, the squares around the anchor give a float32 result its digits: the error is N^2 /
// 2^53.
constexpr double kLargestInOnePass = 1 << 14;

// The vectors of one group. visit(i, x, kept) may write a whole vector at i: groups go in order, so
// the next one overwrites the excess.
struct Group {
  const double* values;
  int64_t begin, end;

  template <class Visit>
  TAILRL_INLINE void for_each(Visit visit) const {
    int64_t i = begin;
    for (; i + kLanes <= end; i += kLanes) {
      const F64 x = load<F64>(values + i);
      visit(i, x, x == x);
    }
    if (i < end) {
      const F64 x = load<F64>(values + i);
      visit(i, x, (x == x) & (lane_numbers() < static_cast<double>(end - i)));
    }
  }

  template <bool Compensated, class Term>
  TAILRL_INLINE double sum(Term term) const {
    Sum<Compensated> total;
    for_each([&](int64_t i, F64 x, auto kept) { total.add(kept ? term(i, x) : 0); });
    return sum_lanes(total.value())[0];
  }
};

// The result is deviation / divisor; the divisor is infinite where the result is defined as 0.
struct Moments {
  double n, anchor, shift;  // The mean is anchor + shift.
  double unit, squares;     // The sum of (deviation / unit)^2.
  double std, divisor, inverse;

  TAILRL_INLINE F64 deviation(F64 x) const { return (x - anchor) - shift; }
};

// Computes advantages or their gradients, a chunk at a time. `Wide` is for float64 results, whose
// sums need compensating and whose squares can overflow.
template <bool Wide>
class Normalizer {
 public:
  Normalizer(const Array& rewards, const Array& grad, const Groups& groups,
             const MomentOptions& options)
      : rewards_(rewards), grad_array_(grad), groups_(groups), options_(options) {}

  // Writes the chunk's results. Returns whether it has a bad group.
  bool run(const Chunk& chunk, Output out) {
    const uint8_t* keep = read(groups_.mask, chunk, mask_buffer_);
    const double* values = value_buffer_.reserve(chunk.size);
    const bool suspect = widen(chunk, keep);
    results_ = result_buffer_.reserve(chunk.size);
    if (grad_array_.data) {
      grad_ = grad_buffer_.reserve(chunk.size);
      __builtin_memcpy(grad_, read(grad_array_, chunk, raw_grad_), chunk.size * sizeof(double));
    }
    // In stages, so that one group's divisions and square root overlap with the next group's.
    Moments* moments = moment_buffer_.reserve(chunk.groups);
    auto group = [&](int64_t g) { return Group{values, chunk.bounds[g], chunk.bounds[g + 1]}; };
    Lookahead lookahead(rewards_, chunk);
    for (int64_t g = 0; g < chunk.groups; ++g) {
      lookahead.advance(chunk.bounds[g + 1] - chunk.bounds[g]);
      moments[g] = measure(group(g), reader_.pivot(g), keep != nullptr);
    }
    for (int64_t g = 0; g < chunk.groups; ++g) choose_divisor(moments[g]);
    if (grad_) {
      for (int64_t g = 0; g < chunk.groups; ++g) write_gradients(group(g), moments[g]);
    } else {
      for (int64_t g = 0; g < chunk.groups; ++g) {
        const Moments m = moments[g];
        emit(group(g), m, [&](int64_t, F64 x) { return m.deviation(x); });
      }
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
  // Copies the chunk's rewards to float64, with NaN for those that are left out or bad. Returns
  // whether one is bad.
  bool widen(const Chunk& chunk, const uint8_t* __restrict keep) {
    const double* __restrict raw = reader_.read(rewards_, chunk, keep);
    double* __restrict values = value_buffer_.reserve(chunk.size);
    const double high = largest_value(rewards_.dtype);
    int64_t bad = 0;
    auto copy = [&](int64_t begin, int64_t end, double low, auto is_kept) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t good = -int64_t{(raw[i] >= low) & (raw[i] <= high)};
        const int64_t kept = -int64_t{is_kept(i)};
        bad |= kept & ~good;
        values[i] = bit_cast<double>(bit_cast<int64_t>(raw[i]) | ~(kept & good));
      }
    };
    auto copy_range = [&](int64_t begin, int64_t end, double low) {
      if (keep) return copy(begin, end, low, [&](int64_t i) { return keep[i] != 0; });
      copy(begin, end, low, [](int64_t) { return true; });
    };
    if (options_.estimator != Estimator::kMaxrl) {
      copy_range(0, chunk.size, -high);
    } else if (rewards_.dtype != DType::kI64) {
      copy_range(0, chunk.size, 0);
    } else {  // These are relative to their pivots, and only the integers have the exact sign.
      copy_range(0, chunk.size, -high);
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

  // Returns a group's size, mean and, where the estimator needs it, sum of squared deviations.
  TAILRL_INLINE Moments measure(const Group& group, double pivot, bool masked) const {
    Moments m{};
    int64_t first = group.begin;
    while (first < group.end && group.values[first] != group.values[first]) ++first;
    m.anchor = first < group.end ? group.values[first] : 0;
    m.n = masked ? group.sum<false>([](int64_t, F64) { return splat(1); })
                 : static_cast<double>(group.end - group.begin);
    // Since the anchor is one of the rewards, the squares cancel by a factor of N at most.
    Sum<Wide> sum, squares;
    group.for_each([&](int64_t, F64 x, auto kept) {
      const F64 d = kept ? x - m.anchor : 0;
      sum.add(d);
      if constexpr (!Wide) squares.add(d * d);
    });
    const double total = sum_lanes(sum.value())[0];
    m.shift = total / max(m.n, 1.0);
    m.unit = 1;
    m.squares = sum_lanes(squares.value())[0] - total * m.shift;
    if (options_.estimator == Estimator::kMaxrl) {
      m.divisor = group.sum<Wide>([&](int64_t, F64 x) { return x + pivot; }) / max(m.n, 1.0);
    } else if (options_.estimator == Estimator::kGrpo && (Wide || m.n > kLargestInOnePass)) {
      if constexpr (Wide) {
        F64 largest = splat(0x1p-1000);
        group.for_each([&](int64_t, F64 x, auto kept) {
          largest = max(largest, kept ? max(m.deviation(x), -m.deviation(x)) : 0);
        });
        m.unit = max_lanes(largest)[0];
      }
      m.squares = group.sum<Wide>([&, per_unit = 1 / m.unit](int64_t, F64 x) {
        const F64 d = m.deviation(x) * per_unit;
        return d * d;
      });
    }
    return m;
  }

  // Sets the divisor that makes the deviations this estimator's advantages.
  TAILRL_INLINE void choose_divisor(Moments& m) const {
    const double freedom = m.n - options_.correction;
    if (options_.estimator == Estimator::kReinforce) {
      m.divisor = 1;
    } else if (options_.estimator == Estimator::kRloo) {
      m.divisor = (m.n - 1) / m.n;
    } else if (options_.estimator == Estimator::kGrpo && freedom > 0) {
      m.std = m.unit * __builtin_sqrt(max(m.squares, 0.0) / freedom);
      m.divisor = m.std + options_.eps;
    }
    if (!(m.divisor > 0 && m.n > 1)) m.divisor = __builtin_inf();
    m.inverse = 1 / m.divisor;
  }

  // Returns x / divisor. The inverse of a tiny float64 divisor can overflow.
  static TAILRL_INLINE F64 divided(F64 x, const Moments& m) {
    return Wide ? x / m.divisor : x * m.inverse;
  }

  // Writes numerator(i, x) / divisor for each kept rollout, and 0 for the others.
  template <class Numerator>
  TAILRL_INLINE void emit(const Group& group, const Moments& m, Numerator numerator) const {
    group.for_each([&, results = results_](int64_t i, F64 x, auto kept) {
      store(results + i, kept ? divided(numerator(i, x), m) + 0.0 : 0);  // -0 becomes 0.
    });
  }

  // Writes a group's gradients. The gradient has one term through the deviation and one through the
  // divisor.
  void write_gradients(const Group& group, const Moments m) const {
    auto grad = [&](int64_t i) { return load<F64>(grad_ + i); };
    const double mean = group.sum<Wide>([&](int64_t i, F64) { return grad(i); }) / m.n;
    const double pull = group.sum<Wide>(
        [&](int64_t i, F64 x) { return (grad(i) - mean) * divided(m.deviation(x), m); });
    const double flat = options_.estimator == Estimator::kMaxrl ? pull / m.n : 0;
    const double slope = pull / (m.n - options_.correction);
    emit(group, m, [&](int64_t i, F64 x) {
      const F64 centred = grad(i) - mean - flat;
      return m.std > 0 ? centred - m.deviation(x) / m.std * slope : centred;
    });
  }

  const Array &rewards_, &grad_array_;
  const Groups& groups_;
  const MomentOptions options_;
  double *grad_ = nullptr, *results_ = nullptr;
  WideReader reader_;
  Buffer<Moments> moment_buffer_;
  Buffer<uint8_t> mask_buffer_;
  Buffer<int64_t> integer_buffer_;
  Buffer<double> value_buffer_, raw_grad_, grad_buffer_, result_buffer_;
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
      drain(Normalizer<true>(rewards, grad, groups, options));
    } else {
      drain(Normalizer<false>(rewards, grad, groups, options));
    }
  });
  return bad;
}

}  // namespace tailrl::TAILRL_ISA
