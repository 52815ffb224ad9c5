// What happens after the sort: rank weights, and the scans that turn sorted rewards into
// advantages, gradients and Best-of-k. All arithmetic is float64.
#pragma once

#include "access.h"

namespace tailrl::TAILRL_ISA {

// Sorted rows. Each lane is a group of its own or, when `Shared`, a stretch of the one group. The
// scans are written for lanes; the members below add what has to cross them.
template <class Row, bool Shared>
struct Tile {
  const Row* rows;
  int64_t size;
  F64 n;  // Kept rollouts in the lane's group.

  // The rank, from 0, in row 0.
  TAILRL_INLINE F64 first_rank() const {
    return Shared ? lane_numbers() * static_cast<double>(size) : F64{};
  }

  TAILRL_INLINE F64 group_sum(F64 v) const { return Shared ? sum_lanes(v) : v; }

  // Folds the lanes that come before each lane (Step = 1) or after it (Step = -1), in order.
  template <int Step, class Op>
  TAILRL_INLINE F64 carry(F64 totals, F64 start, Op op) const {
    if constexpr (Shared) {
      for (int lane = Step > 0 ? 0 : kLanes - 1, i = 1; i < kLanes; ++i, lane += Step) {
        start[lane + Step] = op(start[lane], totals[lane]);
      }
    }
    return start;
  }

  TAILRL_INLINE F64 value_at(F64 ranks) const {
    if constexpr (Shared) {
      const auto rank = static_cast<int64_t>(ranks[0]);
      return splat(rows[rank & (size - 1)].value(static_cast<int>(rank >> __builtin_ctzll(size))));
    } else {
      return build<F64>([&](int l) { return rows[static_cast<int32_t>(ranks[l])].value(l); });
    }
  }

  TAILRL_INLINE F64 lowest() const { return Shared ? splat(rows[0].value(0)) : rows[0].value(); }

  // A part of the reward that is ranked just below row 0, or of row 0's own where there is none.
  template <class Part>
  TAILRL_INLINE F64 below_first_row(Part part) const {
    const F64 first = part(rows[0]);
    if constexpr (!Shared) return first;
    const F64 last = part(rows[size - 1]);
    return build<F64>([&](int l) { return l ? last[l - 1] : first[0]; });
  }
};

inline bool has_row(const WeightTable& table, int64_t n) {
  return n < table.size && table.starts[n] >= 0;
}

// Whether a group of n kept rollouts has no weights. `k` is the largest, or 0.
inline bool is_bad_size(const RankOptions& options, int64_t k, int64_t n) {
  if (n == 0) return options.best_of_k;
  return options.kind == WeightKind::kTable ? !has_row(options.table, n) : n < k;
}

// The weight c of every row, times N where asked, and zero from rank N on. Tiles mostly have the
// sizes of the tile before, and then the table is reused.
class Weights {
 public:
  template <class Row, bool Shared>
  TAILRL_INLINE void update(const Tile<Row, Shared>& tile, const RankOptions& options, int64_t k) {
    const int64_t shape = Shared ? -tile.size : tile.size;
    if (shape == shape_ && k == k_ && same_bits(tile.n, n_)) return;
    shape_ = shape, k_ = k, n_ = tile.n;
    rows = buffer_.reserve(tile.size);
    const F64 n = max(tile.n, splat(1)), scale = options.scale_by_group_size ? n : splat(1);
    switch (options.kind) {
      case WeightKind::kHarmonic:
        fill_tail(tile, scale, fewest_survivors(n, options.min_tail_probability));
        break;
      case WeightKind::kBinomial:
        fill_binomial(tile, scale / n, static_cast<double>(k));
        break;
      case WeightKind::kTable:
        fill_from_table(tile, scale, options.table);
    }
    lowest = Shared ? splat(rows[0][0]) : rows[0];
    has_bad_size = false;
    for (int l = 0; l < kLanes; ++l) {
      has_bad_size |= is_bad_size(options, k, static_cast<int64_t>(tile.n[l]));
    }
  }

  F64* rows = nullptr;
  F64 lowest = {};  // The weight of the lowest rank.
  bool has_bad_size = false;

 private:
  // The least s >= 1 for which s / n < floor is false. The product is only a guess at it.
  static TAILRL_INLINE F64 fewest_survivors(F64 n, double floor) {
    if (floor == 0) return splat(1);
    const F64 guess = (floor * n + 0x1p52) - 0x1p52;
    return max(guess / n < floor ? guess + 1 : guess, splat(1));
  }

  template <class Row, bool Shared>
  void fill_tail(const Tile<Row, Shared>& tile, F64 scale, F64 fewest) {
    F64 survivors = tile.n - tile.first_rank();
    for (int64_t r = 0; r < tile.size; ++r, survivors -= 1) {
      rows[r] = survivors >= fewest ? scale / survivors : 0;
    }
  }

  template <class Row, bool Shared>
  void fill_from_table(const Tile<Row, Shared>& tile, F64 scale, const WeightTable& table) {
    const F64 first_rank = tile.first_rank();
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto n = static_cast<int64_t>(tile.n[lane]);
      int64_t survivors = has_row(table, n) ? n - static_cast<int64_t>(first_rank[lane]) : 0;
      for (int64_t r = 0; r < tile.size; ++r, --survivors) {
        rows[r][lane] =
            survivors > 0 ? table.values[table.starts[n] + survivors - 1] * scale[lane] : 0;
      }
    }
  }

  // C(j - 1, k - 1) / C(N, k) is k / N at the top, and each step down multiplies it by
  // (j - k) / (j - 1). No binomial is ever formed, so none can overflow.
  template <class Row, bool Shared>
  void fill_binomial(const Tile<Row, Shared>& tile, F64 scale, double k) {
    F64 j = tile.first_rank() + static_cast<double>(tile.size), product = splat(1);
    for (int64_t r = tile.size - 1; r >= 0; --r, j -= 1) {
      rows[r] = j <= tile.n ? product : 0;
      product *= j <= tile.n ? max(j - k, F64{}) / max(j - 1, splat(1)) : 1;
      product = product < 0x1p-1022 ? 0 : product;  // Subnormals are slow, and would stick.
    }
    const F64 top =
        tile.template carry<-1>(product, splat(1), [](auto a, auto b) { return a * b; });
    for (int64_t r = 0; r < tile.size; ++r) rows[r] *= top * (k * scale);
  }

  Buffer<F64> buffer_;
  F64 n_ = {};
  int64_t shape_ = 0, k_ = 0;
};

// Results in sorted order, row by row, and the step that sends them to their slots.
template <class Row>
class SortedResults {
  using Value = typename Row::Value;

 public:
  explicit SortedResults(Value* scratch) : values_(scratch) {}

  TAILRL_INLINE void set(int64_t r, F64 values) const {
    store(values_ + r * kLanes, __builtin_convertvector(values, Vector<Value>));
  }

  // Slots are read a batch ahead of the stores. Where speculative store bypass is off, as in most
  // virtual machines, a load waits for the address of every store before it.
  template <bool Stable>
  TAILRL_INLINE void scatter(const Row* rows, int64_t size, Value* results) const {
    constexpr int kBatch = 8;
    static_assert(kBatch <= 4 * kLanes, "tiles come in multiples of 4 rows");
    for (const Value *values = values_, *end = values + size * kLanes; values < end;
         values += kBatch, rows += kBatch / kLanes) {
      int64_t slots[kBatch];
      unroll<kBatch>(
          [&](auto i) { slots[i] = rows[i / kLanes].template slot<Stable>(i % kLanes); });
      unroll<kBatch>([&](auto i) { results[slots[i]] = values[i]; });
    }
  }

 private:
  Value* values_;
};

// Each gap's term adds term * survivors / N to the mean of omega, so centring only moves the start
// of the sum. That start is made of gaps alone, which gives exact zeros for equal rewards at any
// offset. `scratch` has room for one vector per row.
template <bool Masked, class Row, bool Shared>
TAILRL_INLINE void scan_advantages(const Tile<Row, Shared>& tile, const Weights& weights,
                                   bool center, F64* scratch, SortedResults<Row> results) {
  const int64_t size = tile.size;
  const Row* const rows = tile.rows;
  const F64* const weight = weights.rows;
  Sum<Row::kWide> sum, mean;
  F64 below = tile.below_first_row([](const Row& row) { return row.coarse(); });
  F64 fine_below = tile.below_first_row([](const Row& row) { return row.fine(); });
  const F64 per_rollout = 1 / max(tile.n, splat(1));
  F64 survivors = tile.n - tile.first_rank();
  for (int64_t r = 0; r < size; ++r, survivors -= 1) {
    const F64 coarse = rows[r].coarse(), fine = rows[r].fine();
    const F64 gap = Row::kWide ? (coarse - below) + (fine - fine_below) : coarse - below;
    const F64 term = gap * weight[r];
    sum.add(term);
    // In float64, term * survivors could overflow.
    mean.add(Row::kWide ? term * (survivors * per_rollout) : term * survivors);
    scratch[r] = sum.value();
    below = coarse, fine_below = fine;
  }
  const F64 lowest = tile.n > 0 ? tile.lowest() : 0;
  F64 start = center ? 0 - tile.group_sum(mean.value()) * (Row::kWide ? splat(1) : per_rollout)
                     : lowest * weights.lowest;
  // A lane starts on the very bits that the lane before ends on, so ties survive the boundary.
  start = tile.template carry<1>(sum.value(), start, [](auto a, auto b) { return a + b; });
  for (int64_t r = 0; r < size; ++r) {
    const F64 result = start + scratch[r];
    results.set(r, Masked ? (rows[r].is_kept() ? result : 0) : result);
  }
}

// With S(j) the sum of the incoming gradient from rank j up, the gradient at rank j is
// c(j) S(j) - c(j + 1) S(j + 1). `incoming` is scratch for one vector per row.
template <class Row, bool Shared>
TAILRL_INLINE void scan_gradients(const Tile<Row, Shared>& tile, const Weights& weights,
                                  bool center, const typename Row::Value* grad, F64* incoming,
                                  SortedResults<Row> results) {
  Sum<Row::kWide> total;
  for (int64_t r = 0; r < tile.size; ++r) {
    const Row& row = tile.rows[r];
    const F64 g = build<F64>([&](int l) { return double{grad[row.template slot<true>(l)]}; });
    incoming[r] = row.is_kept() ? g : 0;
    total.add(incoming[r]);
  }
  const F64 mean = center ? tile.group_sum(total.value()) / max(tile.n, splat(1)) : F64{};
  const F64 kept = min(max(tile.n - tile.first_rank(), F64{}), splat(double(tile.size)));
  const F64 later = tile.template carry<-1>(total.value() - kept * mean, F64{},
                                            [](auto a, auto b) { return a + b; });
  F64 above = {};
  if constexpr (Shared) {
    above = later * build<F64>([&](int l) { return l + 1 < kLanes ? weights.rows[0][l + 1] : 0; });
  }
  Sum<Row::kWide> suffix;
  for (int64_t r = tile.size - 1; r >= 0; --r) {
    const auto is_kept = tile.rows[r].is_kept();
    suffix.add(is_kept ? incoming[r] - mean : 0);
    const F64 here = weights.rows[r] * (later + suffix.value());
    results.set(r, is_kept ? here - above : 0);
    above = here;
  }
}

// Summed by parts, Best-of-k is the mean of the sorted rewards under the binomial weights. Holding
// it within their range makes it exact when they are all equal.
template <class Row, bool Shared>
TAILRL_INLINE F64 best_of_k(const Tile<Row, Shared>& tile, const Weights& weights) {
  Sum<Row::kWide> sum;
  for (int64_t r = 0; r < tile.size; ++r) sum.add(tile.rows[r].value() * weights.rows[r]);
  return min(max(tile.group_sum(sum.value()), tile.lowest()),
             tile.value_at(max(tile.n - 1, F64{})));
}

}  // namespace tailrl::TAILRL_ISA
