// The totals behind the diagnostics: one read of the advantages, and one number kept per group.
#include "access.h"
#include "kernels.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Effective rollouts are added up in fixed point, so that the order of the threads does not show.
constexpr double kUnitsPerRollout = 0x1p20;

template <class T>
class Summarizer {
 public:
  void run(const Array& values, const Groups& groups, const Chunk& chunk, double* squares) {
    const T* x = read(values, chunk, value_buffer_);
    int64_t* __restrict sizes = size_buffer_.reserve(chunk.groups);
    const int64_t* bounds = chunk.bounds;
    if (const uint8_t* keep = read(groups.mask, chunk, mask_buffer_)) {
      T* __restrict kept = kept_buffer_.reserve(chunk.size);
      for (int64_t i = 0; i < chunk.size; ++i) kept[i] = keep[i] ? x[i] : 0;
      x = kept;
      for (int64_t g = 0; g < chunk.groups; ++g) {
        sizes[g] = 0;
        for (int64_t i = bounds[g]; i < bounds[g + 1]; ++i) sizes[g] += keep[i];
      }
    } else {
      for (int64_t g = 0; g < chunk.groups; ++g) sizes[g] = bounds[g + 1] - bounds[g];
    }

    double* __restrict magnitudes = magnitude_buffer_.reserve(chunk.groups);
    Lookahead lookahead(values, chunk);
    for (int64_t g = 0; g < chunk.groups; ++g) {
      lookahead.advance(bounds[g + 1] - bounds[g]);
      add_up(x + bounds[g], bounds[g + 1] - bounds[g], magnitudes[g], squares[g]);
    }
    for (int64_t g = 0; g < chunk.groups; ++g) {
      const double effective = magnitudes[g] * magnitudes[g] / squares[g];
      rollouts += sizes[g];
      present += sizes[g] > 0;
      with_signal += squares[g] > 0;
      units += static_cast<int64_t>((effective < 0x1p42 ? effective : 0) * kUnitsPerRollout + 0.5);
    }
  }

  int64_t rollouts = 0, present = 0, with_signal = 0, units = 0;

 private:
  static TAILRL_INLINE void add_up(const T* x, int64_t size, double& magnitude, double& square) {
    F64 magnitudes = {}, squares = {};
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes) {
      const F64 v = build<F64>([&](int lane) { return static_cast<double>(x[i + lane]); });
      magnitudes += bit_cast<F64>(bit_cast<I64>(v) & INT64_MAX);
      squares += v * v;
    }
    // One reduction serves both: even lanes add up the magnitudes, and odd ones the squares.
    const auto is_odd = build<I64>([](int lane) { return int64_t{lane & 1}; }) != 0;
    F64 both = (is_odd ? squares : magnitudes) + swap_lanes<1>(is_odd ? magnitudes : squares);
    unroll<2>([&](auto step) {
      if constexpr ((2 << step) < kLanes) both += swap_lanes<(2 << step)>(both);
    });
    magnitude = both[0], square = both[1];
    for (; i < size; ++i) {
      const double v = x[i];
      magnitude += __builtin_fabs(v), square += v * v;
    }
  }

  Buffer<T> value_buffer_, kept_buffer_;
  Buffer<uint8_t> mask_buffer_;
  Buffer<int64_t> size_buffer_;
  Buffer<double> magnitude_buffer_;
};

}  // namespace

Summary summarize(const Array& values, const Groups& groups, int threads) {
  Buffer<double> square_buffer;
  double* const squares = square_buffer.reserve(groups.count);
  int64_t rollouts = 0, present = 0, with_signal = 0, units = 0;
  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    auto drain = [&](auto&& own) {
      for_each_chunk(groups, spans, [&](const Chunk& chunk) {
        own.run(values, groups, chunk, squares + chunk.first_group);
      });
      add_to(rollouts, own.rollouts), add_to(present, own.present);
      add_to(with_signal, own.with_signal), add_to(units, own.units);
    };
    fits_float32(values.dtype) ? drain(Summarizer<float>()) : drain(Summarizer<double>());
  });
  F64 lanes = {};
  int64_t g = 0;
  for (; g + kLanes <= groups.count; g += kLanes) lanes += load<F64>(squares + g);
  double total = sum_lanes(lanes)[0];
  for (; g < groups.count; ++g) total += squares[g];
  return {rollouts, present, with_signal, static_cast<double>(units) / kUnitsPerRollout, total};
}

}  // namespace tailrl::TAILRL_ISA
