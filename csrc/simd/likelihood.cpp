// TailRL's exact objective and its gradient, from one sort of each row's rewards.
//
// With rewards falling, tail j is the probability of the first j + 1 outcomes, and gap j is the
// step down to the next reward, or to 0. The objective is the sum of gap * log(tail), and an
// outcome's gradient is its probability times the sum of gap / tail from its own place on.
#include "../counting.h"
#include "access.h"
#include "exponential.h"
#include "kernels.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Sorts entries stably by their upper 32 bits. Returns whichever of the two arrays has the result.
uint64_t* sort_by_upper(uint64_t* entries, uint64_t* spare, int64_t size) {
  if (size <= 48) {
    for (int64_t i = 0; i < size; ++i) {
      const auto key = static_cast<uint32_t>(entries[i] >> 32);
      int64_t place = 0;
      for (int64_t j = 0; j < i; ++j) place += static_cast<uint32_t>(entries[j] >> 32) <= key;
      for (int64_t j = i; j < size; ++j) place += static_cast<uint32_t>(entries[j] >> 32) < key;
      spare[place] = entries[i];
    }
    return spare;
  }
  uint32_t starts[4][256] = {};
  for_each_index(entries, size, [&](int64_t, uint64_t entry) {
    unroll<4>([&](auto byte) { ++starts[byte][entry >> (32 + 8 * byte) & 255]; });
  });
  for (int byte = 0; byte < 4; ++byte) {
    uint32_t* const next = starts[byte];
    const int shift = 32 + 8 * byte;
    if (next[entries[0] >> shift & 255] == size) continue;
    for (uint32_t digit = 0, total = 0; digit < 256; ++digit) {
      const uint32_t count = next[digit];
      next[digit] = total;
      total += count;
    }
    // Places first: a store whose address waits for a counter would hold up the next loads.
    for (int64_t first = 0; first < size; first += 256) {
      uint32_t places[256];
      const uint64_t* from = entries + first;
      const int64_t count = min<int64_t>(size - first, 256);
      for_each_index(from, count,
                     [&](int64_t i, uint64_t e) { places[i] = next[e >> shift & 255]++; });
      scatter(places, count, spare, [=](int64_t i) { return from[i]; });
    }
    uint64_t* const sorted = spare;
    spare = entries;
    entries = sorted;
  }
  return entries;
}

// Computes one row after another, and reuses its buffers.
class Row {
 public:
  Row(const Outcomes& given, double floor, double tolerance, bool wide)
      : given_(given), size_(given.width), floor_(floor), tolerance_(tolerance), wide_(wide) {}

  // Returns the objective, and writes the gradient. Both are NaN for a bad row.
  double run(int64_t row, Output gradient) {
    const Slots slots{row * size_, size_, nullptr};
    if (!order_ || given_.rewards.row_stride != 0) sort(slots);
    const double* logs = read(given_.log_probs, slots, read_buffer_);
    double* __restrict sorted = sorted_buffer_.reserve(size_);
    gather(order_, size_, logs, sorted);
    const bool is_in_range =
        largest_ <= limit_of(given_.rewards) && largest_of(sorted) <= limit_of(given_.log_probs);
    // The linear way needs every tail, and each gap over it, to fit float64.
    const Totals totals = sorted[0] > -500 && largest_ < 1e31 ? linear(sorted) : in_logs(sorted);
    const bool is_good = is_in_range && __builtin_fabs(totals.log_probability) <= tolerance_;
    has_bad_row |= !is_good;
    double* back = tail_buffer_.reserve(size_);
    scatter(order_, size_, back, [=](int64_t i) { return is_good ? sorted[i] : kNaN; });
    write(back, slots, gradient);
    return is_good ? totals.objective : kNaN;
  }

  bool has_bad_row = false;

 private:
  struct Totals {
    double objective, log_probability;
  };

  static double limit_of(const Array& array) { return largest_value(array.dtype); }

  double largest_of(const double* x) const {
    int64_t largest = 0;  // Bits, which order as magnitudes do, with NaN above all.
    for (int64_t i = 0; i < size_; ++i) largest = max(largest, bit_cast<int64_t>(x[i]) & INT64_MAX);
    return bit_cast<double>(largest);
  }

  // Sets `order_` to the outcomes from the highest reward down. `key(i)` ascends with the reward.
  // It is sorted by its halves, of which the lower may be unused.
  template <class Key>
  void order_by(bool has_lower, Key key) {
    uint64_t* const room = entry_buffer_.reserve(2 * size_);
    uint64_t* entries = room;
    const int64_t size = size_;
    if (has_lower) {
      for (int64_t i = 0; i < size; ++i) room[i] = ~key(i) << 32 | i;
      entries = sort_by_upper(room, room + size, size);
      for (int64_t i = 0; i < size; ++i) {
        const auto at = static_cast<uint32_t>(entries[i]);
        entries[i] = ~key(at) >> 32 << 32 | at;
      }
    } else {
      for (int64_t i = 0; i < size; ++i) room[i] = ~key(i) >> 32 << 32 | i;
    }
    entries = sort_by_upper(entries, entries == room ? room + size : room, size);
    uint32_t* __restrict order = order_ = order_buffer_.reserve(size);
    for (int64_t i = 0; i < size; ++i) order[i] = static_cast<uint32_t>(entries[i]);
  }

  // Orders a row's outcomes, and finds the gaps between their rewards.
  void sort(const Slots& slots) {
    double* __restrict gaps = gaps_ = gap_buffer_.reserve(size_);
    const int64_t last = size_ - 1;
    if (given_.rewards.dtype == DType::kI64) {  // Integers are subtracted before they are rounded.
      const int64_t* x = read(given_.rewards, slots, integer_buffer_);
      order_by(true, [=](int64_t i) { return static_cast<uint64_t>(x[i] ^ INT64_MIN); });
      for (int64_t i = 0; i < last; ++i) {
        gaps[i] = static_cast<double>(static_cast<uint64_t>(x[order_[i]]) - x[order_[i + 1]]);
      }
      gaps[last] = static_cast<double>(x[order_[last]]);
      return;
    }
    const double* x = read(given_.rewards, slots, read_buffer_);
    largest_ = largest_of(x);
    if (fits_float32(given_.rewards.dtype)) {
      order_by(false, [=](int64_t i) {
        const auto bits = bit_cast<int32_t>(static_cast<float>(x[i]));
        return uint64_t{static_cast<uint32_t>(bits ^ (bits >> 31 | INT32_MIN))} << 32;
      });
    } else {
      order_by(true, [=](int64_t i) {
        const auto bits = bit_cast<int64_t>(x[i]);
        return static_cast<uint64_t>(bits ^ (bits >> 63 | INT64_MIN));
      });
    }
    gather(order_, size_, x, gaps);
    for (int64_t i = 0; i < last; ++i) gaps[i] -= gaps[i + 1];
  }

  // Returns the totals, and replaces the sorted log-probabilities by their gradients.
  Totals linear(double* __restrict x) {
    const int64_t size = size_;
    const double floor = floor_;
    const double* __restrict gaps = gaps_;
    double* __restrict tails = tail_buffer_.reserve(size);
    double* __restrict terms = term_buffer_.reserve(size);
    for (int64_t i = 0; i < size; ++i) x[i] = exp_of<13>(x[i]);

    // The tails are running sums, compensated for a float64 result.
    double tail = 0;
    double lost = 0;
    for (int64_t i = 0; !wide_ && i < size; ++i) tails[i] = tail += x[i];
    for (int64_t i = 0; wide_ && i < size; ++i) {
      const double next = tail + x[i];
      const double absorbed = next - tail;
      lost += (tail - (next - absorbed)) + (x[i] - absorbed);
      tail = next;
      tails[i] = tail + lost;
    }
    for (int64_t i = 0; i < size; ++i) {
      // Each place's term of the objective. Its tail is replaced by gap / tail.
      const double mass = tails[i];
      const double slope = gaps[i] / mass;
      terms[i] = gaps[i] * log_of(max(mass, floor));
      tails[i] = mass < floor ? 0 : slope;
    }
    Sum<true> sum;
    for (int64_t i = 0; i < size; i += kLanes) {
      sum.add(lane_indices() < size - i ? load<F64>(terms + i) : 0);
    }

    // The gradients, from the lowest reward up.
    double slopes = 0;
    for (int64_t i = size - 1; i >= 0; --i) x[i] *= slopes += tails[i];
    return {sum_lanes(sum.value())[0], __builtin_log(tail)};
  }

  // Does what `linear` does, for tails that float64 cannot hold.
  Totals in_logs(double* x) {
    double* tails = tail_buffer_.reserve(size_);
    const double floor = __builtin_log(floor_);
    Totals totals{0, -__builtin_inf()};
    for (int64_t i = 0; i < size_; ++i) {
      tails[i] = totals.log_probability = log_add(totals.log_probability, x[i]);
      totals.objective += gaps_[i] * max(tails[i], floor);
    }
    double slopes = 0;  // Times the tail.
    for (int64_t i = size_ - 1; i >= 0; --i) {
      if (i + 1 < size_) slopes *= __builtin_exp(tails[i] - tails[i + 1]);
      slopes += tails[i] < floor ? 0 : gaps_[i];
      x[i] = __builtin_exp(x[i] - tails[i]) * slopes;
    }
    return totals;
  }

  const Outcomes& given_;
  const int64_t size_;
  const double floor_, tolerance_;
  const bool wide_;
  uint32_t* order_ = nullptr;
  double* gaps_ = nullptr;
  double largest_ = 0;
  Buffer<uint64_t> entry_buffer_;
  Buffer<uint32_t> order_buffer_;
  Buffer<int64_t> integer_buffer_;
  Buffer<double> read_buffer_, gap_buffer_, sorted_buffer_, tail_buffer_, term_buffer_;
};

}  // namespace

// Writes each row's objective, and each outcome's gradient. A row is also bad if the log of its
// total probability is further than `tolerance` from 0.
bool likelihood(const Outcomes& given, double floor, double tolerance, double* values,
                Output gradient, int threads) {
  bool bad = false;
  const Groups rows{given.rows * given.width, given.rows, given.width, nullptr, nullptr, {}};
  in_parallel(rows.rollouts, threads, [&](Spans& spans) {
    Row row(given, floor, tolerance, gradient.wide);
    for_each_chunk(rows, spans, [&](const Chunk& chunk) {
      for (int64_t r = chunk.first_group; r < chunk.first_group + chunk.groups; ++r) {
        values[r] = row.run(r, gradient);
      }
    });
    raise_to(bad, row.has_bad_row);
  });
  return bad;
}

}  // namespace tailrl::TAILRL_ISA
