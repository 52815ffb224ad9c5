// The totals behind the diagnostics: one read of the advantages.
#include "access.h"
#include "kernels.h"
#include "lane_sums.h"
#include "squares.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Effective rollouts are added up in fixed point, so that the order of the threads does not show.
// What is left of a unit has a sum of its own, which gives float64 results their digits.
constexpr double kUnitsPerRollout = 0x1p20;
constexpr double kPartsPerUnit = 0x1p26;

struct Totals {
  F64 magnitudes = {};
  F64 squares = {};

  TAILRL_INLINE void add(F64 values) {
    magnitudes += bit_cast<F64>(bit_cast<I64>(values) & INT64_MAX);
    squares += values * values;
  }
};

// A power of two that keeps the squares of float64 values of this size from overflow and underflow.
TAILRL_INLINE double scale_for(double size) {
  return size > 0x1p400 ? 0x1p-600 : size > 0 && size < 0x1p-400 ? 0x1p600 : 1;
}

TAILRL_INLINE F64 roots_of(F64 x) {
  return build<F64>([&](int lane) { return __builtin_sqrt(x[lane]); });
}

// The totals of `Count` groups, from `first` on. Lane i has a part of group i % Count, so kLanes
// groups share one reduction. The order of a group's additions is the same in any lane.
template <int Count, class T>
TAILRL_INLINE Totals add_up(const T* x, const Chunk& chunk, int64_t first) {
  if constexpr (Count > 1) {
    constexpr int kHalf = Count / 2;
    const Totals low = add_up<kHalf>(x, chunk, first);
    const Totals high = add_up<kHalf>(x, chunk, first + kHalf);
    return {join_sums<kHalf>(low.magnitudes, high.magnitudes),
            join_sums<kHalf>(low.squares, high.squares)};
  } else {
    Totals totals;
    if (first >= chunk.groups) return totals;
    int64_t i = chunk.bounds[first];
    const int64_t end = chunk.bounds[first + 1];
    for (; i + kLanes <= end; i += kLanes) totals.add(load_wide(x + i));
    if (i == end) return totals;
    if (i + kLanes <= chunk.size) {
      totals.add(lane_indices() < end - i ? load_wide(x + i) : F64{});
    } else {
      T last[kLanes] = {};
      __builtin_memcpy(last, x + i, (end - i) * sizeof(T));
      totals.add(load_wide(last));
    }
    return totals;
  }
}

// Adds up one thread's totals, a chunk at a time.
template <class T>
class Summarizer {
 public:
  void run(const Array& values, const Groups& groups, const Chunk& chunk) {
    const T* x = read(values, chunk, value_buffer_);
    const int64_t* bounds = chunk.bounds;
    const int64_t count = chunk.groups;

    // Count the kept rollouts and the groups that have any, and zero the other values.
    int64_t kept_rollouts = 0;
    int64_t kept_groups = 0;
    if (const uint8_t* keep = read(groups.mask, chunk, mask_buffer_)) {
      T* __restrict kept = kept_buffer_.reserve(chunk.size);
      for (int64_t i = 0; i < chunk.size; ++i) kept[i] = keep[i] ? x[i] : 0;
      x = kept;
      for (int64_t i = 0; i < chunk.size; ++i) kept_rollouts += keep[i];
      for (int64_t g = 0; g < count; ++g) {
        int64_t i = bounds[g];
        while (i < bounds[g + 1] && !keep[i]) ++i;
        kept_groups += i < bounds[g + 1];
      }
    } else {
      kept_rollouts = chunk.size;
      for (int64_t g = 0; g < count; ++g) kept_groups += bounds[g + 1] > bounds[g];
    }

    // Find each group's norm and effective rollouts, kLanes groups at a time.
    I64 signals = {};
    I64 fixed = {};
    I64 rest = {};
    double* const sizes = size_buffer_.reserve(count + kLanes);
    Lookahead lookahead(values, chunk);
    for (int64_t g = 0; g < count; g += kLanes) {
      lookahead.advance(bounds[min(g + kLanes, count)] - bounds[g]);
      Totals totals = add_up<kLanes>(x, chunk, g);
      if constexpr (std::is_same_v<T, double>) {
        store(sizes + g, norms(x, bounds + g, totals));
      } else {
        store(sizes + g, roots_of(totals.squares));
      }
      const F64 effective = totals.magnitudes * totals.magnitudes / totals.squares;
      signals -= totals.squares > 0;
      const F64 scaled = (effective < 0x1p42 ? effective : F64{}) * kUnitsPerRollout;
      const I64 whole = __builtin_convertvector(scaled, I64);
      const F64 left = scaled - __builtin_convertvector(whole, F64);
      fixed += whole;
      rest += __builtin_convertvector(left * kPartsPerUnit, I64);
    }

    // Add the chunk to the totals.
    const double largest = largest_of(sizes, count);
    squares.bad |= !(largest < __builtin_inf());
    if (!squares.bad) add_squares<4>(sizes, count, largest, squares);
    rollouts += kept_rollouts;
    present += kept_groups;
    for (int lane = 0; lane < kLanes; ++lane) {
      with_signal += signals[lane];
      units += fixed[lane];
      parts += rest[lane];
    }
  }

  int64_t rollouts = 0;
  int64_t present = 0;
  int64_t with_signal = 0;
  int64_t units = 0;
  int64_t parts = 0;
  SquareTotals squares{};

 private:
  // Returns the norm of each lane's group. Adds up again, scaled, the groups whose squares are out
  // of range.
  static TAILRL_INLINE F64 norms(const double* x, const int64_t* bounds, Totals& totals) {
    F64 scales = splat(1);
    const F64 sums = totals.magnitudes;
    const bool are_in_range =
        same_bits((sums > 0x1p400) | ((sums > 0) & (sums < 0x1p-400)), I64{} != 0);
    for (int lane = 0; !are_in_range && lane < kLanes; ++lane) {
      const double scale = scales[lane] = scale_for(sums[lane]);
      if (scale == 1) continue;
      double magnitudes = 0;
      double squares = 0;
      for (int64_t i = bounds[lane]; i < bounds[lane + 1]; ++i) {
        const double value = x[i] * scale;
        magnitudes += __builtin_fabs(value);
        squares += value * value;
      }
      totals.magnitudes[lane] = magnitudes;
      totals.squares[lane] = squares;
    }
    const F64 roots = roots_of(totals.squares);
    return are_in_range ? roots : roots / scales;
  }

  Buffer<T> value_buffer_, kept_buffer_;
  Buffer<uint8_t> mask_buffer_;
  Buffer<double> size_buffer_;
};

// Returns the square root of the totals' sum, from its four leading limbs.
double norm_of(const SquareTotals& totals) {
  int top = std::extent_v<decltype(totals.limbs)> - 1;
  while (top > 3 && !totals.limbs[top]) --top;
  double sum = 0;
  for (int i = 3; i >= 0; --i) sum = sum * 0x1p-26 + static_cast<double>(totals.limbs[top - i]);
  const int exponent = 13 * (top + 2 - SquareTotals::kLimbOfOne);
  return totals.bad ? kNaN : __builtin_ldexp(__builtin_sqrt(sum), exponent);
}

}  // namespace

Summary summarize(const Array& values, const Groups& groups, int threads) {
  SquareTotals squares{};
  int64_t rollouts = 0;
  int64_t present = 0;
  int64_t with_signal = 0;
  int64_t units = 0;
  int64_t parts = 0;
  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    auto drain = [&](auto&& summarizer) {
      for_each_chunk(groups, spans,
                     [&](const Chunk& chunk) { summarizer.run(values, groups, chunk); });
      add_to(rollouts, summarizer.rollouts);
      add_to(present, summarizer.present);
      add_to(with_signal, summarizer.with_signal);
      add_to(units, summarizer.units);
      add_to(parts, summarizer.parts);
      merge(squares, summarizer.squares);
    };
    fits_float32(values.dtype) ? drain(Summarizer<float>()) : drain(Summarizer<double>());
  });
  const double effective = static_cast<double>(units) + static_cast<double>(parts) / kPartsPerUnit;
  return {rollouts, present, with_signal, effective / kUnitsPerRollout, norm_of(squares)};
}

}  // namespace tailrl::TAILRL_ISA
