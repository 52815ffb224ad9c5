// What the bindings hand to the kernels. Plain data only: this header is compiled once per
// instruction set, and an inline function here could be linked into the wrong one.
#pragma once

#include <cstdint>

namespace tailrl {

using std::int32_t;
using std::int64_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

// The order is that of _DTYPES in tailrl_kernels/_backends/cpu/extension.py.
enum class DType { kF32, kF64, kF16, kBF16, kU8, kI8, kI16, kI32, kI64 };

// A read-only matrix, addressed by flat row-major position. Absent when `data` is null.
struct Array {
  const void* data;
  DType dtype;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
};

// Group g covers slots [offsets[g], offsets[g + 1]), or [g * width, (g + 1) * width) without
// offsets. Slot s is the rollout at position order[s], or at s without an order.
struct Groups {
  int64_t rollouts;
  int64_t count;
  int64_t width;
  const int64_t* offsets;
  const int64_t* order;
  Array mask;
};

enum class WeightKind { kHarmonic, kBinomial, kTable };

// The row for groups of n holds the weights of 1 to n survivors, and begins at values[starts[n]].
// A size has no row if it is not below `size`, or if its start is negative.
struct WeightTable {
  const double* values;
  const int64_t* starts;
  int64_t size;
};

struct RankOptions {
  WeightKind kind;
  double min_tail_probability;  // For harmonic weights.
  const int64_t* ks;            // For binomial ones. Only Best-of-k has several.
  int64_t k_count;
  WeightTable table;
  bool center;
  bool scale_by_group_size;
  bool best_of_k;
};

// float64 or int64. Where there are many, `order` lists them from the lowest.
struct Thresholds {
  const void* data;
  bool are_floats;
  int64_t count;
  const int64_t* order;
};

enum class Estimator { kReinforce, kRloo, kGrpo, kMaxrl };

struct MomentOptions {
  Estimator estimator;
  double eps;
  double correction;
};

// A key is a non-negative int64 that orders like its value: an integer itself, or a float's
// float64 bits. These statistics cover the keys of the rollouts that are kept.
struct KeyStats {
  int64_t count;
  int64_t largest;
  bool bad;
};

// One key per group. An empty group has kNoKey in all three, and a bad one kBadKey for its range.
struct GroupExtremes {
  int64_t* shortest;
  int64_t* longest;
  int64_t* range;
  int64_t* length_counts;  // Null, or kShortLengths zeros. They are right if no length is longer.
};

constexpr int64_t kShortLengths = 1 << 16;

// The gate opens where shortest > length_key and range < range_key.
struct Gate {
  int64_t length_key;
  int64_t range_key;
  double strength;
};

// Totals over a batch of advantages. Groups are those that are not empty.
struct Summary {
  int64_t rollouts;
  int64_t groups;
  int64_t with_signal;
  double effective;
  double norm;
};

// A result: float64 when `wide`, else float32.
struct Output {
  void* data;
  bool wide;
};

// A sum of squares that no order of additions changes. tailrl_kernels/_core/squares.py explains it.
struct SquareTotals {
  static constexpr int kLimbOfOne = 88;
  int64_t count, bad, limbs[166];
};

// A row of `functions` values for each rollout of the groups. `rewards` is contiguous, and is
// float32 or float64 if the groups have an order.
struct SeveralRewards {
  Array rewards, present;
  int64_t functions;
};

// 1 / a root mean square, as two factors, since one could overflow.
struct Scale {
  double unit, gain;
};

// Function f is multiplied by units[f], and then by gains[f]. Both are padded to a multiple of 4.
struct Combination {
  const double *units, *gains;
  bool center;
};

// Rows of `width` outcomes. Thresholds ascend; a reward's bin is the number that it reaches.
struct Outcomes {
  Array log_probs, rewards;
  int64_t rows, width;
  const double* thresholds;
  int64_t threshold_count;
};

constexpr int64_t kOutcomesPerBlock = 1 << 16;
constexpr int64_t kNoKey = -1;
constexpr int64_t kBadKey = INT64_MAX;

// One instruction set's kernels. A bool result is true when a bad value was met. `grad` selects
// the backward pass where it is present.
struct Kernels {
  bool (*rank)(const Array& rewards, const Array& grad, const Groups&, const RankOptions&, Output,
               int threads);
  bool (*moments)(const Array& rewards, const Array& grad, const Groups&, const MomentOptions&,
                  Output, int threads);
  bool (*cdf)(const Array& values, int64_t size, Output, int threads);
  bool (*tails)(const Array& rewards, const Groups&, const Thresholds&, Output, int threads);
  Summary (*summarize)(const Array& values, const Groups&, int threads);
  KeyStats (*key_stats)(const Array& values, int64_t size, int threads);
  void (*select)(const Array& values, const Array& mask, int64_t size, int64_t largest,
                 const int64_t* ranks, int64_t rank_count, int64_t* keys, int threads);
  KeyStats (*group_extremes)(const Array& posteriors, const Array& lengths, const Groups&,
                             GroupExtremes, bool wide, int threads);
  bool (*penalize)(const Array& base, const Array& lengths, const Groups&, GroupExtremes, Gate,
                   Output, uint8_t* gated, int threads);
  void (*bin)(const Array& values, int64_t size, const int64_t* edges, int64_t edge_count,
              int64_t* bins, int64_t* counts, const double* table, Output, int threads);
  bool (*broadcast)(const Array& advantages, const Array& mask, int64_t rows, int64_t tokens,
                    Output, int threads);
  void (*broadcast_backward)(const Array& grad, const Array& mask, int64_t rows, int64_t tokens,
                             Output, int threads);
  void (*square_totals)(const Array& values, const Array& mask, int64_t size, SquareTotals*,
                        int threads);
  void (*multiply)(const Array& values, const Array& mask, int64_t size, Scale, Output,
                   int threads);
  void (*normalize_backward)(const Array& values, const Array& mask, const Array& grad,
                             int64_t size, int64_t kept, Scale, Output, int threads);
  void (*deviation_totals)(const SeveralRewards&, const Groups&, SquareTotals*, int threads);
  void (*combine)(const SeveralRewards&, const Groups&, const Combination&, Output, int threads);
  void (*combine_backward)(const SeveralRewards&, const Array& grad, const Groups&,
                           const Combination&, const double* weights, Output, int threads);
  bool (*mean_probability)(const Array& log_probs, const Groups&, Output, int threads);
  bool (*likelihood)(const Outcomes&, double floor, double tolerance, double* values,
                     Output gradient, int threads);
  void (*bin_masses)(const Outcomes&, bool wide, double* by_block, int threads);
  void (*spread_bins)(const Outcomes&, const double* masses, const double* grad, Output,
                      int threads);
};

}  // namespace tailrl
