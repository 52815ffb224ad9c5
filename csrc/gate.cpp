#include "gate.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "runtime.h"

namespace tailrl {
namespace {

constexpr int64_t kKeyOfOne = 0x3FF0000000000000;

// Returns the neighbours of a quantile. select(ranks, keys) writes the keys of two ranks.
template <class Select>
Neighbours neighbours_of(Quantile quantile, int64_t count, Select select) {
  if (count == 0) return {0, 0, 0};
  // The product is below 10^37, so no larger power of ten gives other ranks.
  __extension__ using Wide = unsigned __int128;
  const Wide position = Wide{quantile.first} * static_cast<uint64_t>(count - 1);
  Wide whole = 1;
  for (int place = 0; place < std::min(quantile.second, 38); ++place) whole *= 10;
  const auto rank = static_cast<int64_t>(position / whole);
  const int64_t ranks[2] = {rank, rank + (position != whole * rank)};
  int64_t keys[2];
  select(ranks, keys);
  return {count, keys[0], keys[1]};
}

// Writes the keys of two ranks, given how often each key up to `largest` occurs.
void select_by_counts(std::vector<int64_t>& counts, int64_t largest, const int64_t* ranks,
                      int64_t* keys) {
  const auto begin = counts.begin();
  const auto end = std::partial_sum(begin, begin + largest + 1, begin);
  for (int i = 0; i < 2; ++i) keys[i] = std::upper_bound(begin, end, ranks[i]) - begin;
}

}  // namespace

GateOutcome apply_gate(const Kernels& kernels, const GateInputs& given, const Groups& groups,
                       Output out, uint8_t* gated, int threads) {
  const auto* const length_quantile = std::get_if<Quantile>(&given.length);
  const auto* const range_quantile = std::get_if<Quantile>(&given.range);

  // Find each group's extremes. In a large batch, that pass also counts the lengths.
  const bool are_integers = given.lengths.dtype > DType::kBF16;
  const bool counts_lengths = length_quantile && are_integers && groups.rollouts > kShortLengths;
  std::vector<int64_t> counts(counts_lengths ? kShortLengths : 0);
  Scratch storage;
  auto* const keys = static_cast<int64_t*>(storage.reserve(3 * groups.count * sizeof(int64_t)));
  const GroupExtremes extremes{keys, keys + groups.count, keys + 2 * groups.count,
                               counts_lengths ? counts.data() : nullptr};
  const KeyStats stats =
      kernels.group_extremes(given.posteriors, given.lengths, groups, extremes, out.wide, threads);
  GateOutcome outcome{false, stats.bad, {}, {}};
  if (stats.bad && (length_quantile || range_quantile)) return outcome;

  // Find the thresholds.
  Gate gate{0, 0, given.strength};
  if (length_quantile) {
    auto select = [&](const int64_t* ranks, int64_t* found) {
      if (counts_lengths && stats.largest < kShortLengths) {
        return select_by_counts(counts, stats.largest, ranks, found);
      }
      kernels.select(given.lengths, groups.mask, groups.rollouts, stats.largest, ranks, 2, found,
                     threads);
    };
    outcome.lengths = neighbours_of(*length_quantile, stats.count, select);
    gate.length_key = outcome.lengths.below;
  } else {
    gate.length_key = std::get<int64_t>(given.length);
  }
  if (range_quantile) {
    const Array ranges{extremes.range, DType::kI64, 1, 1, 1};
    auto select = [&](const int64_t* ranks, int64_t* found) {
      kernels.select(ranges, Array{}, groups.count, kKeyOfOne, ranks, 2, found, threads);
    };
    const int64_t filled = kernels.key_stats(ranges, groups.count, threads).count;
    outcome.ranges = neighbours_of(*range_quantile, filled, select);
    gate.range_key = outcome.ranges.above;
  } else {
    gate.range_key = std::get<int64_t>(given.range);
  }

  const Array& base = given.base.data ? given.base : given.posteriors;
  outcome.bad |= kernels.penalize(base, given.lengths, groups, extremes, gate, out, gated, threads);
  outcome.is_written = true;
  return outcome;
}

}  // namespace tailrl
