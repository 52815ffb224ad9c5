// The probability of each bin of rewards, and its gradient: one pass each, and no sort.
#include "../counting.h"
#include "access.h"
#include "exponential.h"
#include "kernels.h"

namespace tailrl::TAILRL_ISA {
namespace {

constexpr int64_t kStep = 512;

// Finds each reward's bin. A grid over the thresholds tells where to start looking. Its cells
// ascend with the value, so every threshold in a lower cell is reached, however the arithmetic
// rounds.
class Binner {
 public:
  explicit Binner(const Outcomes& given)
      : count_(given.threshold_count), cells_(min<int64_t>(32 * count_, 1 << 20)) {
    thresholds_ = threshold_buffer_.reserve(count_ + 1);
    __builtin_memcpy(thresholds_, given.thresholds, count_ * sizeof(double));
    thresholds_[count_] = kNaN;  // No reward reaches it.
    scale_ =
        min(static_cast<double>(cells_ - 1) / (thresholds_[count_ - 1] - thresholds_[0]), 1e300);
    starts_ = start_buffer_.reserve(cells_);
    for (int32_t cell = 0, below = 0; cell < cells_; ++cell) {
      while (below < count_ && cell_of(thresholds_[below]) < cell) ++below;
      starts_[cell] = below;
    }
  }

  void find(const double* __restrict rewards, int64_t size, int32_t* __restrict bins) const {
    int32_t cells[kStep];
    for (int64_t i = 0; i < size; ++i) cells[i] = cell_of(rewards[i]);
    const double* thresholds = thresholds_;
    const int32_t* starts = starts_;
    for (int64_t i = 0; i < size; ++i) {
      int64_t bin = starts[cells[i]];
      bin += rewards[i] >= thresholds[bin];
      if (__builtin_expect(rewards[i] >= thresholds[bin], 0)) bin = search(rewards[i], bin);
      bins[i] = static_cast<int32_t>(bin);
    }
  }

 private:
  TAILRL_INLINE int32_t cell_of(double x) const {
    const double cell = max((x - thresholds_[0]) * scale_, 0.0);
    return static_cast<int32_t>(min(cell, static_cast<double>(cells_ - 1)));
  }

  // Returns the bin of a reward that reaches threshold `reached`, by binary search.
  int64_t search(double reward, int64_t reached) const {
    for (int64_t left = count_ - reached; left > 1; left -= left / 2) {
      reached += reward >= thresholds_[reached + left / 2] ? left / 2 : 0;
    }
    return reached + 1;
  }

  const int64_t count_, cells_;
  double *thresholds_, scale_;
  int32_t* starts_;
  Buffer<double> threshold_buffer_;
  Buffer<int32_t> start_buffer_;
};

// Rows are cut into blocks that do not depend on the threads. Calls visit(row, block, scratch,
// each), where each(step) calls step(slots, log_probs, rewards, bins) for a few outcomes at a time.
template <class Visit>
void for_each_block(const Outcomes& given, int threads, Visit visit) {
  const int64_t width = given.width;
  const int64_t blocks = (width - 1) / kOutcomesPerBlock + 1;
  in_parallel(given.rows * width, threads, [&](Spans& spans) {
    const Binner binner(given);
    Buffer<double> log_buffer, reward_buffer, scratch;
    auto first_from = [&](int64_t at) {
      return at / width * blocks + (at % width + kOutcomesPerBlock - 1) / kOutcomesPerBlock;
    };
    for (int64_t begin, end; spans.claim(begin, end);) {
      for (int64_t block = first_from(begin); block < first_from(end); ++block) {
        const int64_t row = block / blocks;
        const int64_t first = block % blocks * kOutcomesPerBlock;
        visit(row, block, scratch, [&](auto step) {
          for (int64_t at = first; at < min(first + kOutcomesPerBlock, width); at += kStep) {
            const Slots slots{row * width + at, min(kStep, width - at), nullptr};
            const double* rewards = read(given.rewards, slots, reward_buffer);
            int32_t bins[kStep];
            binner.find(rewards, slots.size, bins);
            step(slots, read(given.log_probs, slots, log_buffer), rewards, bins);
          }
        });
      }
    }
  });
}

void exponentiate(const double* __restrict x, int64_t size, bool wide, double* __restrict to) {
  for (int64_t i = 0; wide && i < size; ++i) to[i] = exp_of<13>(x[i]);
  for (int64_t i = 0; !wide && i < size; ++i) to[i] = exp_of<8>(x[i]);
}

}  // namespace

// Writes each block's log-probability of each bin: -inf for an empty one, and NaN beside a bad
// value.
void bin_masses(const Outcomes& given, bool wide, double* by_block, int threads) {
  const int64_t count = given.threshold_count + 1;
  const double most = largest_value(given.log_probs.dtype);
  const double best = largest_value(given.rewards.dtype);
  for_each_block(given, threads, [&](int64_t, int64_t block, Buffer<double>& scratch, auto each) {
    double* const masses = by_block + block * count;  // At first, of what exp would lose.
    double* const sums = scratch.reserve(count);
    for (int64_t b = 0; b < count; ++b) {
      masses[b] = -__builtin_inf();
      sums[b] = 0;
    }
    int64_t bad = 0;
    each([&](const Slots& slots, const double* logs, const double* rewards, const int32_t* bins) {
      const int64_t size = slots.size;
      double chances[kStep];
      exponentiate(logs, size, wide, chances);
      for_each_index(bins, size, [&](int64_t i, int64_t bin) { sums[bin] += chances[i]; });
      int64_t has_faint = 0;
      int64_t has_bad = 0;
      for (int64_t i = 0; i < size; ++i) {
        has_bad |= -int64_t{!(max(logs[i], -logs[i]) <= most)};
        has_bad |= -int64_t{!(max(rewards[i], -rewards[i]) <= best)};
        has_faint |= -int64_t{logs[i] < kLeastExponent<double>};
      }
      bad |= has_bad;
      for (int64_t i = 0; has_faint && i < size; ++i) {
        if (logs[i] < kLeastExponent<double>) masses[bins[i]] = log_add(masses[bins[i]], logs[i]);
      }
    });
    for (int64_t b = 0; b < count; ++b) {
      masses[b] = bad ? kNaN : sums[b] > 0 ? log_add(masses[b], __builtin_log(sums[b])) : masses[b];
    }
  });
}

// An outcome gets its share of its bin's probability, times that bin's incoming gradient.
void spread_bins(const Outcomes& given, const double* masses, const double* grad, Output out,
                 int threads) {
  const int64_t count = given.threshold_count + 1;
  for_each_block(given, threads, [&](int64_t row, int64_t, Buffer<double>&, auto each) {
    const double *row_masses = masses + row * count, *row_grad = grad + row * count;
    each([&](const Slots& slots, const double* logs, const double*, const int32_t* bins) {
      double shares[kStep], results[kStep], factors[kStep];
      const int64_t size = slots.size;
      for (int64_t i = 0; i < size; ++i) {
        shares[i] = logs[i] - row_masses[bins[i]];
        factors[i] = row_grad[bins[i]];
      }
      exponentiate(shares, size, out.wide, results);
      for (int64_t i = 0; i < size; ++i) results[i] *= factors[i];
      write(results, slots, out);
    });
  });
}

}  // namespace tailrl::TAILRL_ISA
