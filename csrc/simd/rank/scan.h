// What happens after the sort: rank weights, and the scans that turn sorted rewards into
// advantages, gradients and Best-of-k. All arithmetic is float64.
#pragma once

#include "../access.h"

namespace tailrl::TAILRL_ISA {

// A tall tile is scanned this many rows at a time, so that only its keys grow with its group.
constexpr int64_t kWindow = 4096;

// Sorted rows. Each lane is a group of its own or, when `Shared`, a stretch of the one group. The
// scans are written for lanes; the members below add what has to cross them.
template <class Row, bool Shared>
struct Tile {
  const Row* rows;
  int64_t size;
  F64 n;  // Kept rollouts in the lane's group.

  // The rows at a time. It divides `size`.
  TAILRL_INLINE int64_t window() const { return Shared ? min(size, kWindow) : size; }
  TAILRL_INLINE bool is_tall() const { return Shared && size > kWindow; }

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

  // Returns the reward of a rank, from 0, in each lane's group.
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

// The least s >= 1 for which s / n < floor is false. The product is only a guess at it.
TAILRL_INLINE F64 fewest_survivors(F64 n, double floor) {
  if (floor == 0) return splat(1);
  const F64 guess = (floor * n + 0x1p52) - 0x1p52;
  return max(guess / n < floor ? guess + 1 : guess, splat(1));
}

// The weight c of each row, times N where asked, and zero from rank N on. Tiles mostly have the
// sizes of the tile before, and then the table is reused.
class Weights {
 public:
  // Makes the weights for a tile, unless they are the last tile's.
  template <class Row, bool Shared>
  TAILRL_INLINE void update(const Tile<Row, Shared>& tile, const RankOptions& options, int64_t k) {
    const int64_t shape = Shared ? -tile.size : tile.size;
    if (shape == shape_ && k == k_ && same_bits(tile.n, n_)) return;
    shape_ = shape;
    k_ = k;
    n_ = tile.n;
    options_ = &options;
    rows_ = buffer_.reserve(tile.window());
    const F64 n = max(tile.n, splat(1));
    scale_ = options.scale_by_group_size ? n : splat(1);
    if (options.kind == WeightKind::kBinomial) {
      start_binomial(tile, scale_ / n);
    } else {
      fill(tile, 0);
    }
    first_row = rows_[0];
    has_bad_size = false;
    for (int l = 0; l < kLanes; ++l) {
      has_bad_size |= is_bad_size(options, k, static_cast<int64_t>(tile.n[l]));
    }
  }

  // Returns the weights of the window that starts at row `first`.
  template <class Row, bool Shared>
  TAILRL_INLINE const F64* from(const Tile<Row, Shared>& tile, int64_t first) {
    if (Shared && first != first_) fill(tile, first);
    return rows_;
  }

  F64 first_row = {};
  bool has_bad_size = false;

 private:
  template <class Row, bool Shared>
  void fill(const Tile<Row, Shared>& tile, int64_t first) {
    first_ = first;
    const int64_t count = tile.window();
    const F64 rank = tile.first_rank() + static_cast<double>(first);
    switch (options_->kind) {
      case WeightKind::kHarmonic:
        return fill_tail(count, n_ - rank);
      case WeightKind::kBinomial:
        multiply_down(count, rank, products_[first / kWindow]);
        return scale_rows(count);
      case WeightKind::kTable:
        return fill_from_table(count, n_ - rank, options_->table);
    }
  }

  // Fills in TailRL's weights: 1 / survivors, or 0 below the least tail probability.
  void fill_tail(int64_t count, F64 survivors) {
    const F64 scale = scale_;
    const F64 fewest = fewest_survivors(max(n_, splat(1)), options_->min_tail_probability);
    F64* const rows = rows_;
    for (int64_t r = 0; r < count; ++r, survivors -= 1) {
      rows[r] = survivors >= fewest ? scale / survivors : 0;
    }
  }

  void fill_from_table(int64_t count, F64 most, const WeightTable& table) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto n = static_cast<int64_t>(n_[lane]);
      int64_t survivors = has_row(table, n) ? static_cast<int64_t>(most[lane]) : 0;
      for (int64_t r = 0; r < count; ++r, --survivors) {
        rows_[r][lane] =
            survivors > 0 ? table.values[table.starts[n] + survivors - 1] * scale_[lane] : 0;
      }
    }
  }

  // Fills in binomial weights from the top row down, and returns the product below the last.
  // C(j - 1, k - 1) / C(N, k) is k / N at the top, and each step down multiplies it by
  // (j - k) / (j - 1). No binomial is ever formed, so none can overflow.
  F64 multiply_down(int64_t count, F64 lowest_rank, F64 product) {
    const F64 n = n_;
    const F64 k = splat(static_cast<double>(k_));
    F64 j = lowest_rank + static_cast<double>(count);
    F64* const rows = rows_;
    for (int64_t r = count - 1; r >= 0; --r, j -= 1) {
      rows[r] = j <= n ? product : 0;
      product *= j <= n ? max(j - k, F64{}) / max(j - 1, splat(1)) : 1;
      product = product < 0x1p-1022 ? 0 : product;  // Subnormals are slow, and would stick.
    }
    return product;
  }

  // Goes down the whole tile, and keeps the product at the top of each window.
  template <class Row, bool Shared>
  void start_binomial(const Tile<Row, Shared>& tile, F64 scale) {
    const int64_t count = tile.window();
    products_ = product_buffer_.reserve(tile.size / kWindow + 1);
    F64 product = splat(1);
    for (int64_t first = tile.size - count; first >= 0; first -= count) {
      products_[first / kWindow] = product;
      product = multiply_down(count, tile.first_rank() + static_cast<double>(first), product);
    }
    const F64 top =
        tile.template carry<-1>(product, splat(1), [](auto a, auto b) { return a * b; });
    scale_ = top * (static_cast<double>(k_) * scale);
    first_ = 0;
    scale_rows(count);
  }

  void scale_rows(int64_t count) {
    const F64 scale = scale_;
    for (F64 *row = rows_, *const end = row + count; row < end; ++row) *row *= scale;
  }

  Buffer<F64> buffer_, product_buffer_;
  F64 *rows_ = nullptr, *products_ = nullptr;
  const RankOptions* options_ = nullptr;
  F64 n_ = {};
  F64 scale_ = {};
  int64_t shape_ = 0;
  int64_t k_ = 0;
  int64_t first_ = 0;
};

// A window's results in sorted order, row by row, and the step that sends them to their slots.
template <class Row>
class SortedResults {
  using Value = typename Row::Value;

 public:
  SortedResults(Value* scratch, Value* by_slot) : values_(scratch), by_slot_(by_slot) {}

  TAILRL_INLINE void set(int64_t r, F64 values) const {
    store(values_ + r * kLanes, __builtin_convertvector(values, Vector<Value>));
  }

  // Slots are read a batch ahead of the stores. Where speculative store bypass is off, as in most
  // virtual machines, a load waits for the address of every store before it.
  template <bool Stable>
  TAILRL_INLINE void scatter(const Row* rows, int64_t size) const {
    Value* const results = by_slot_;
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
  Value *values_, *by_slot_;
};

// The gaps between sorted rewards, row after row.
template <class Row>
class Gaps {
 public:
  template <bool Shared>
  TAILRL_INLINE explicit Gaps(const Tile<Row, Shared>& tile)
      : coarse_(tile.below_first_row([](const Row& row) { return row.coarse(); })),
        fine_(tile.below_first_row([](const Row& row) { return row.fine(); })) {}

  TAILRL_INLINE F64 up_to(const Row& row) {
    const F64 coarse = row.coarse();
    const F64 fine = row.fine();
    const F64 gap = Row::kWide ? (coarse - coarse_) + (fine - fine_) : coarse - coarse_;
    coarse_ = coarse;
    fine_ = fine;
    return gap;
  }

 private:
  F64 coarse_, fine_;
};

// Writes a tile's advantages: running sums of gap * weight.
//
// Each gap's term adds term * survivors / N to the mean of omega, so centring only moves the start
// of the sum. That start is made of gaps alone, which gives exact zeros for equal rewards at any
// offset. `scratch` has a vector per row of a window; a tall tile is summed a second time instead.
template <bool Masked, class Row, bool Shared>
TAILRL_INLINE void scan_advantages(const Tile<Row, Shared>& tile, Weights& weights, bool center,
                                   F64* scratch, SortedResults<Row> results) {
  const int64_t size = tile.size;
  const int64_t window = tile.window();
  Sum<Row::kWide> sum, mean;
  Gaps<Row> gaps(tile);
  const F64 per_rollout = 1 / max(tile.n, splat(1));
  F64 survivors = tile.n - tile.first_rank();
  for (int64_t first = 0; first < size; first += window) {
    const Row* const rows = tile.rows + first;
    const F64* const weight = weights.from(tile, first);
    for (int64_t r = 0; r < window; ++r, survivors -= 1) {
      const F64 term = gaps.up_to(rows[r]) * weight[r];
      sum.add(term);
      // In float64, term * survivors could overflow.
      mean.add(Row::kWide ? term * (survivors * per_rollout) : term * survivors);
      scratch[r] = sum.value();
    }
  }
  const F64 lowest = tile.n > 0 ? tile.lowest() : 0;
  F64 start = center ? 0 - tile.group_sum(mean.value()) * (Row::kWide ? splat(1) : per_rollout)
                     : lowest * (Shared ? splat(weights.first_row[0]) : weights.first_row);
  // A lane starts on the very bits that the lane before ends on, so ties survive the boundary.
  start = tile.template carry<1>(sum.value(), start, [](auto a, auto b) { return a + b; });

  if (tile.is_tall()) {
    sum = {};
    gaps = Gaps<Row>(tile);
  }
  for (int64_t first = 0; first < size; first += window) {
    const Row* const rows = tile.rows + first;
    if (tile.is_tall()) {
      const F64* const weight = weights.from(tile, first);
      for (int64_t r = 0; r < window; ++r) {
        sum.add(gaps.up_to(rows[r]) * weight[r]);
        scratch[r] = sum.value();
      }
    }
    for (int64_t r = 0; r < window; ++r) {
      const F64 result = start + scratch[r];
      results.set(r, Masked ? (rows[r].is_kept() ? result : 0) : result);
    }
    results.template scatter<false>(rows, window);
  }
}

// Writes a tile's gradients. With S(j) the sum of the incoming gradient from rank j up, the
// gradient at rank j is c(j) S(j) - c(j + 1) S(j + 1). `incoming` is scratch for one vector per row
// of a window.
template <class Row, bool Shared>
TAILRL_INLINE void scan_gradients(const Tile<Row, Shared>& tile, Weights& weights, bool center,
                                  const typename Row::Value* grad, F64* incoming,
                                  SortedResults<Row> results) {
  const int64_t window = tile.window();
  auto gather = [&](const Row& row) {
    const F64 g = build<F64>([&](int l) { return double{grad[row.template slot<true>(l)]}; });
    return row.is_kept() ? g : 0;
  };
  Sum<Row::kWide> total;
  for (int64_t first = 0; first < tile.size; first += window) {
    for (int64_t r = 0; r < window; ++r) total.add(incoming[r] = gather(tile.rows[first + r]));
  }
  const F64 mean = center ? tile.group_sum(total.value()) / max(tile.n, splat(1)) : F64{};
  const F64 kept = min(max(tile.n - tile.first_rank(), F64{}), splat(double(tile.size)));
  const F64 later = tile.template carry<-1>(total.value() - kept * mean, F64{},
                                            [](auto a, auto b) { return a + b; });
  F64 above = {};
  if constexpr (Shared) {
    above =
        later * build<F64>([&](int l) { return l + 1 < kLanes ? weights.first_row[l + 1] : 0; });
  }
  Sum<Row::kWide> suffix;
  for (int64_t first = tile.size - window; first >= 0; first -= window) {
    const Row* const rows = tile.rows + first;
    const F64* const weight = weights.from(tile, first);
    for (int64_t r = 0; first + window < tile.size && r < window; ++r)
      incoming[r] = gather(rows[r]);
    for (int64_t r = window - 1; r >= 0; --r) {
      const auto is_kept = rows[r].is_kept();
      suffix.add(is_kept ? incoming[r] - mean : 0);
      const F64 here = weight[r] * (later + suffix.value());
      results.set(r, is_kept ? here - above : 0);
      above = here;
    }
    results.template scatter<true>(rows, window);
  }
}

// The share of a group that is strictly below each reward: the rank at which its ties begin.
template <class Row, bool Shared>
TAILRL_INLINE void scan_shares(const Tile<Row, Shared>& tile, SortedResults<Row> results) {
  F64 below = {};
  auto climb = [&](auto visit) {
    Gaps<Row> gaps(tile);
    F64 rank = tile.first_rank();
    for (int64_t first = 0, window = tile.window(); first < tile.size; first += window) {
      for (int64_t r = 0; r < window; ++r, rank += 1) {
        below = gaps.up_to(tile.rows[first + r]) > 0 ? rank : below;
        if constexpr (visit) results.set(r, below / tile.n);
      }
      if constexpr (visit) results.template scatter<false>(tile.rows + first, window);
    }
  };
  climb(std::false_type{});
  below = tile.template carry<1>(below, F64{}, [](auto a, auto b) { return max(a, b); });
  climb(std::true_type{});
}

// Summed by parts, Best-of-k is the mean of the sorted rewards under the binomial weights. Holding
// it within their range makes it exact when they are all equal.
template <class Row, bool Shared>
TAILRL_INLINE F64 best_of_k(const Tile<Row, Shared>& tile, Weights& weights) {
  Sum<Row::kWide> sum;
  for (int64_t first = 0, window = tile.window(); first < tile.size; first += window) {
    const F64* const weight = weights.from(tile, first);
    for (int64_t r = 0; r < window; ++r) sum.add(tile.rows[first + r].value() * weight[r]);
  }
  return min(max(tile.group_sum(sum.value()), tile.lowest()),
             tile.value_at(max(tile.n - 1, F64{})));
}

}  // namespace tailrl::TAILRL_ISA
