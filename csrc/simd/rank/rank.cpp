// Rank estimators, Best-of-k and the CDF: sort, scan with rank weights, and return each result to
// its slot. This file picks the ranker, and walks the chunks.
#include "../kernels.h"
#include "float32.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Runs a ranker on every chunk. Returns whether there is a bad group.
template <class Row, class Ranker>
bool rank_with(const RankJob& job, int threads) {
  bool bad = false;
  in_parallel(job.groups.rollouts, threads, [&](Spans& spans) {
    RankChunk<Row> chunk(job);
    Ranker ranker(job, chunk);
    for_each_chunk<kRankChunk>(job.groups, spans, [&](const Chunk& next) {
      chunk.load(next);
      ranker.run();
      if (chunk.has_bad_value || ranker.met_bad_group()) raise_to(bad, ranker.poison_bad_groups());
      chunk.deliver();
    });
  });
  return bad;
}

template <class Row, Pass P>
bool rank_by_keys(const RankJob& job, int threads) {
  return rank_with<Row, KeyedRanker<Row, P>>(job, threads);
}

// Picks the pass and the ranker, for one kind of key.
template <class Row>
bool rank_rows(const RankJob& job, int threads) {
  if (job.options.best_of_k) return rank_by_keys<Row, Pass::kBestOfK>(job, threads);
  if (job.grad.data) return rank_by_keys<Row, Pass::kGradients>(job, threads);
  if constexpr (Row::kWide) {
    return rank_by_keys<Row, Pass::kAdvantages>(job, threads);
  } else {
    return rank_with<Row, Float32Ranker>(job, threads);
  }
}

// Returns whether every group is small enough for packed keys. Packed keys have 31 bits for a slot.
bool slots_fit(const Groups& groups) {
  constexpr int64_t kMost = INT32_MAX - kRankChunk;
  if (groups.rollouts <= kMost) return true;
  for (int64_t g = 0; g < (groups.offsets ? groups.count : 1); ++g) {
    if (group_start(groups, g + 1) - group_start(groups, g) > kMost) return false;
  }
  return true;
}

bool can_pack(const Array& values, const Groups& groups) {
  return fits_float32(values.dtype) && slots_fit(groups);
}

}  // namespace

// Writes the share of all values that is strictly below each. Returns whether one is bad.
bool cdf(const Array& values, int64_t size, Output out, int threads) {
  const Array none{};
  const Groups whole{size, 1, size, nullptr, nullptr, none};
  const RankOptions options{};
  const RankJob job{values, none, whole, options, out};
  return can_pack(values, whole) ? rank_by_keys<PackedRow, Pass::kShares>(job, threads)
                                 : rank_by_keys<WideRow, Pass::kShares>(job, threads);
}

bool rank(const Array& rewards, const Array& grad, const Groups& groups, const RankOptions& options,
          Output out, int threads) {
  const RankJob job{rewards, grad, groups, options, out};
  return can_pack(rewards, groups) ? rank_rows<PackedRow>(job, threads)
                                   : rank_rows<WideRow>(job, threads);
}

}  // namespace tailrl::TAILRL_ISA
