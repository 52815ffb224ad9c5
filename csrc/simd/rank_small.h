// Advantages for the sizes that trainers use most: float32 groups of up to 16, one per lane.
//
// Bare 32-bit keys fill twice the lanes that packed ones do. The network remembers which pairs it
// swapped and, run backwards, returns the results to their slots without a scatter. Sixteen terms
// are few enough to sum in float32.
#pragma once

#include "network.h"
#include "rank_keys.h"
#include "rank_scan.h"
#include "transpose.h"

namespace tailrl::TAILRL_ISA {

constexpr int kSmallGroup = 16;

class SmallRanker {
  using F32 = Vector<float, kWords>;

 public:
  SmallRanker(const RankOptions& options, bool masked)
      : options_(options), masked_(masked), k_(options.k_count ? options.ks[0] : 0) {}

  // Lane l has the `sizes[l]` codes from from[l], and writes `Rows` results from to[l].
  template <int Rows>
  __attribute__((flatten, noinline)) void run(const int32_t* codes, const int32_t* from,
                                              Words sizes, const int32_t* to, float* results) {
    Words rows[Rows];
    load_transposed<Rows>(codes, from, rows);
    unroll<Rows>([&](auto r) { rows[r] = sizes > int{r} ? rows[r] : PackedRow::kPadding; });
    Words n = sizes;
    if (masked_) {
      n = Words{};
      unroll<Rows>([&](auto r) { n -= rows[r] < PackedRow::kLeftOut; });
    }
    if (!same_bits(n, n_) || Rows > weight_rows_) load_weights<Rows>(n);

    static constexpr OddEvenNetwork<Rows> kNetwork;
    F32 x[Rows];
    Words stayed[kNetwork.size];
    unroll<Rows>([&](auto r) { x[r] = bit_cast<F32>(rows[r]); });
    unroll<kNetwork.size>([&](auto i) {
      const F32 a = x[kNetwork.low[i]], b = x[kNetwork.high[i]];
      x[kNetwork.low[i]] = min(b, a);
      x[kNetwork.high[i]] = other_than(x[kNetwork.low[i]], b, a);
      stayed[i] = bit_cast<Words>(x[kNetwork.low[i]]) == bit_cast<Words>(a);
    });

    // The same sum as scan_advantages.
    unroll<Rows>([&](auto r) { x[r] = bit_cast<F32>(bit_cast<Words>(x[r]) - PackedRow::kBias); });
    const F32 size = __builtin_convertvector(n, F32);
    F32 sums[Rows] = {}, moment = {};
    unroll<Rows - 1>([&](auto below) {
      constexpr int r = below + 1;
      const F32 term = (x[r] - x[below]) * bit_cast<F32>(weights_[r]);
      sums[r] = sums[below] + term;
      moment += term * (size - float{r});
    });
    const F32 start =
        options_.center ? (0 - moment) * per_rollout_ : x[0] * bit_cast<F32>(weights_[0]);
    unroll<Rows>([&](auto r) { rows[r] = bit_cast<Words>(start + sums[r]) & (n > int{r}); });

    unroll<kNetwork.size>([&](auto step) {
      constexpr int i = kNetwork.size - 1 - step;
      const Words a = rows[kNetwork.low[i]], b = rows[kNetwork.high[i]];
      if constexpr (kWords == 16) {  // AVX-512 blends in one cheap instruction.
        rows[kNetwork.low[i]] = stayed[i] ? a : b;
        rows[kNetwork.high[i]] = stayed[i] ? b : a;
      } else {
        const Words change = (a ^ b) & ~stayed[i];
        rows[kNetwork.low[i]] = a ^ change;
        rows[kNetwork.high[i]] = b ^ change;
      }
    });
    store_transposed<Rows>(rows, to, results);
  }

  // Whether any group so far had a size without weights.
  bool met_bad_size() const { return met_bad_size_; }

 private:
  template <int Rows>
  TAILRL_INLINE void load_weights(Words n) {
    int32_t at[kWords];
    store(at, n * kSmallGroup);
    uint32_t needed = 0;
    for (int lane = 0; lane < kWords; ++lane) needed |= 1u << (at[lane] / kSmallGroup);
    if (needed & ~tabulated_) tabulate(needed & ~tabulated_);
    load_transposed<Rows>(table_, at, weights_);
    n_ = n, weight_rows_ = Rows;
    per_rollout_ = 1 / __builtin_convertvector(max(n, Words{} + 1), F32);
  }

  __attribute__((noinline)) void tabulate(uint32_t sizes) {
    Weights weights;
    for (int n = 0; n <= kSmallGroup; ++n) {
      if (!(sizes >> n & 1)) continue;
      const Tile<PackedRow, false> tile{nullptr, kSmallGroup, splat(n)};
      weights.update(tile, options_, k_);
      for (int r = 0; r < kSmallGroup; ++r) {
        table_[n * kSmallGroup + r] = static_cast<float>(weights.from(tile, 0)[r][0]);
      }
      met_bad_size_ |= weights.has_bad_size;
    }
    tabulated_ |= sizes;
  }

  const RankOptions& options_;
  const bool masked_;
  const int64_t k_;
  bool met_bad_size_ = false;

  float table_[(kSmallGroup + 1) * kSmallGroup];  // The weights for each size, filled on demand.
  uint32_t tabulated_ = 0;
  Words weights_[kSmallGroup];  // The bits of the weights for the sizes n_.
  Words n_ = {};
  F32 per_rollout_ = {};
  int weight_rows_ = 0;
};

}  // namespace tailrl::TAILRL_ISA
