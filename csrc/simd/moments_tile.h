// The mean-based estimators on small dense groups of float32, with one group in each lane.
//
// A group's sums are short, and its largest deviation is at least half its range, so float32 is
// accurate enough. The unit is a power of two near that range, which keeps squares in range.
#pragma once

#include "access.h"
#include "transpose.h"

namespace tailrl::TAILRL_ISA {

// Writes the advantages of one tile. Returns which lanes have a bad group.
template <int Rows>
TAILRL_INLINE Words normalize_tile(const float* from, float* to, const MomentOptions& options) {
  F32 x[Rows];
  unroll<Rows>([&](auto r) { x[r] = load<F32>(from + place_in_tile<Rows>(r)); });
  transpose_tile(x);

  // Find each group's range. Two of each accumulator halve the chains of operations.
  F32 lows[2] = {x[0], x[1]};
  F32 highs[2] = {x[0], x[1]};
  F32 sums[2] = {};
  F32 squares[2] = {};
  unroll<Rows>([&](auto r) {
    lows[r % 2] = min(lows[r % 2], x[r]);
    highs[r % 2] = max(highs[r % 2], x[r]);
  });
  const F32 low = min(lows[0], lows[1]);
  const F32 high = max(highs[0], highs[1]);

  // Centre the rewards, in units near that range.
  const Words exponent = max(bit_cast<Words>(high - low) & 0x7F800000, Words{} + 0x00800000);
  const F32 unit = bit_cast<F32>(exponent);
  const F32 per_unit = bit_cast<F32>(0x7F000000 - exponent);
  unroll<Rows>([&](auto r) { sums[r % 2] += x[r] = (x[r] - low) * per_unit; });
  const F32 mean = (sums[0] + sums[1]) * (1.0f / Rows);
  unroll<Rows>([&](auto r) { x[r] -= mean; });

  // Choose the estimator's factor.
  F32 gain = options.estimator == Estimator::kRloo ? unit * (Rows / (Rows - 1.0f)) : unit;
  float least = -kLargestValue<float>;
  if (options.estimator == Estimator::kGrpo) {
    unroll<Rows>([&](auto r) { squares[r % 2] += x[r] * x[r]; });
    const double freedom = Rows - options.correction;
    const F32 variance = (squares[0] + squares[1]) * static_cast<float>(1 / freedom);
    const F32 spread = build<F32>([&](int lane) { return __builtin_sqrtf(variance[lane]); });
    gain = 1 / (spread + static_cast<float>(options.eps) * per_unit);
    gain = freedom > 0 ? gain : F32{};
  } else if (options.estimator == Estimator::kMaxrl) {
    gain = 1 / (low * per_unit + mean);
    least = 0;
  }

  // Scale, and store in the order of memory.
  const Words good = (low >= least) & (high <= kLargestValue<float>)&(mean == mean);
  gain = good ? (high > low ? gain : F32{}) : F32{} + static_cast<float>(kNaN);
  unroll<Rows>([&](auto r) { x[r] = x[r] * gain + 0.0f; });  // -0 becomes 0.
  transpose_tile(x);
  unroll<Rows>([&](auto r) { store(to + place_in_tile<Rows>(r), x[r]); });
  return ~good;
}

// Writes the advantages of this thread's groups. Returns whether one is bad.
template <int Rows>
bool normalize_tiles(const Array& rewards, const Groups& groups, const MomentOptions& options,
                     Output out, Spans& spans) {
  constexpr int64_t kTile = Rows * kWords;
  Buffer<float> buffer;
  Words bad = {};
  for_each_chunk(groups, spans, [&](const Chunk& chunk) {
    const float* from = read(rewards, chunk, buffer);
    float* to = static_cast<float*>(out.data) + chunk.begin;
    Lookahead next_rewards(rewards, chunk), next_results(out, chunk, true);
    for (int64_t first = 0; first < chunk.size; first += kTile) {
      next_rewards.advance(kTile);
      next_results.advance(kTile);
      const int64_t bytes = (chunk.size - first) * sizeof(float);
      float last[kTile];
      const bool is_whole = first + kTile <= chunk.size;
      if (!is_whole) __builtin_memcpy(__builtin_memset(last, 0, sizeof last), from + first, bytes);
      bad |= normalize_tile<Rows>(is_whole ? from + first : last, is_whole ? to + first : last,
                                  options);
      if (!is_whole) __builtin_memcpy(to + first, last, bytes);
    }
  });
  return !same_bits(bad, Words{});
}

}  // namespace tailrl::TAILRL_ISA
