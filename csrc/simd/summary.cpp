// The totals behind the diagnostics: one read of the advantages, and one number kept per group.
#include "access.h"
#include "kernels.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Effective rollouts are added up in fixed point, so that the order of the threads does not show.
// What is left of a unit has a sum of its own, which gives float64 results their digits.
constexpr double kUnitsPerRollout = 0x1p20, kPartsPerUnit = 0x1p26;

TAILRL_INLINE F64 load_wide(const double* from) { return load<F64>(from); }

TAILRL_INLINE F64 load_wide(const float* from) {
#ifdef __AVX512F__  // GCC would convert each half apart.
  return _mm512_maskz_cvtps_pd(0xFF, _mm256_loadu_ps(from));
#else
  return __builtin_convertvector(load<Vector<float> >(from), F64);
#endif
}

struct Totals {
  F64 magnitudes = {}, squares = {};

  TAILRL_INLINE void add(F64 values) {
    magnitudes += bit_cast<F64>(bit_cast<I64>(values) & INT64_MAX);
    squares += values * values;
  }
};

// The totals of `Count` groups, from `first` on. Lane i has a part of group i % Count, so kLanes
// groups share one reduction. The order of a group's additions is the same in any lane.
template <int Count, class T>
TAILRL_INLINE Totals add_up(const T* x, const Chunk& chunk, int64_t first) {
  if constexpr (Count > 1) {
    constexpr int kHalf = Count / 2;
    const auto merge = [](F64 low, F64 high) {
      const auto is_high = lanes_with<kHalf>();
      return (is_high ? high : low) + swap_lanes<kHalf>(is_high ? low : high);
    };
    const Totals low = add_up<kHalf>(x, chunk, first),
                 high = add_up<kHalf>(x, chunk, first + kHalf);
    return {merge(low.magnitudes, high.magnitudes), merge(low.squares, high.squares)};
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

template <class T>
class Summarizer {
 public:
  void run(const Array& values, const Groups& groups, const Chunk& chunk, double* squares) {
    const T* x = read(values, chunk, value_buffer_);
    const int64_t *bounds = chunk.bounds, count = chunk.groups;
    int64_t kept_rollouts = 0, kept_groups = 0;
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

    I64 signals = {}, fixed = {}, rest = {};
    Lookahead lookahead(values, chunk);
    for (int64_t g = 0; g < count; g += kLanes) {
      lookahead.advance(bounds[min(g + kLanes, count)] - bounds[g]);
      const Totals totals = add_up<kLanes>(x, chunk, g);
      const F64 effective = totals.magnitudes * totals.magnitudes / totals.squares;
      signals -= totals.squares > 0;
      const F64 scaled = (effective < 0x1p42 ? effective : F64{}) * kUnitsPerRollout;
      const I64 whole = __builtin_convertvector(scaled, I64);
      const F64 left = scaled - __builtin_convertvector(whole, F64);
      fixed += whole, rest += __builtin_convertvector(left * kPartsPerUnit, I64);
      if (g + kLanes <= count) {
        store(squares + g, totals.squares);
      } else {
        for (int lane = 0; g + lane < count; ++lane) squares[g + lane] = totals.squares[lane];
      }
    }
    rollouts += kept_rollouts, present += kept_groups;
    for (int lane = 0; lane < kLanes; ++lane)
      with_signal += signals[lane], units += fixed[lane], parts += rest[lane];
  }

  int64_t rollouts = 0, present = 0, with_signal = 0, units = 0, parts = 0;

 private:
  Buffer<T> value_buffer_, kept_buffer_;
  Buffer<uint8_t> mask_buffer_;
};

}  // namespace

Summary summarize(const Array& values, const Groups& groups, int threads) {
  Buffer<double> square_buffer;
  double* const squares = square_buffer.reserve(groups.count);
  int64_t rollouts = 0, present = 0, with_signal = 0, units = 0, parts = 0;
  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    auto drain = [&](auto&& own) {
      for_each_chunk(groups, spans, [&](const Chunk& chunk) {
        own.run(values, groups, chunk, squares + chunk.first_group);
      });
      add_to(rollouts, own.rollouts), add_to(present, own.present);
      add_to(with_signal, own.with_signal), add_to(units, own.units), add_to(parts, own.parts);
    };
    fits_float32(values.dtype) ? drain(Summarizer<float>()) : drain(Summarizer<double>());
  });
  F64 lanes = {};
  int64_t g = 0;
  for (; g + kLanes <= groups.count; g += kLanes) lanes += load<F64>(squares + g);
  double total = sum_lanes(lanes)[0];
  for (; g < groups.count; ++g) total += squares[g];
  const double effective = static_cast<double>(units) + static_cast<double>(parts) / kPartsPerUnit;
  return {rollouts, present, with_signal, effective / kUnitsPerRollout, total};
}

}  // namespace tailrl::TAILRL_ISA
