// Combines several reward functions, in two passes: one measures each function's spread within the
// groups, and the other adds up the scaled functions.
//
// The functions lie side by side in memory, so a vector holds four of one rollout, and a group's
// statistics need no shuffle.
#include "access.h"
#include "kernels.h"
#include "squares.h"

namespace tailrl::TAILRL_ISA {
namespace {

using Quad = Vector<double, 4>;
constexpr double kInfinity = __builtin_inf();

TAILRL_INLINE Quad magnitude(Quad x) { return max(x, -x); }
TAILRL_INLINE double total_of(Quad x) { return (x[0] + x[2]) + (x[1] + x[3]); }
TAILRL_INLINE double least_of(Quad x) { return min(min(x[0], x[2]), min(x[1], x[3])); }

// Four functions' rewards in one group. With `Masked`, NaN stands for a missing one.
template <class T, bool Masked>
struct Columns {
  const T* first;
  int64_t stride, size;
  Quad count, low, high, shift, noise;  // The mean is low + shift.
  Vector<int64_t, 4> varies;

  template <class Visit>
  TAILRL_INLINE void for_each(Visit visit) const {
    for (int64_t i = 0; i < size; ++i) {
      visit(i, __builtin_convertvector((load<Vector<T, 4>>(first + i * stride)), Quad));
    }
  }
  static TAILRL_INLINE Quad kept(Quad x, Quad term) { return Masked ? (x == x ? term : 0) : term; }
  TAILRL_INLINE Quad deviation(Quad x) const { return kept(x, (x - low) - shift); }

  // Whether a rollout has a reward from any function. These must be the first four.
  TAILRL_INLINE bool has_any(int64_t i) const {
    bool any = !Masked;
    for (int64_t f = 0; !any && f < stride; ++f)
      any = first[i * stride + f] == first[i * stride + f];
    return any;
  }

  // Finds each function's count, range and mean, and whether it varies by more than rounding.
  TAILRL_INLINE void measure(int64_t functions) {
    Quad sum = count = Quad{};
    low = sum + kInfinity;
    high = -low;
    for_each([&](int64_t, Quad x) {
      low = min(x, low);
      high = max(x, high);
      sum += kept(x, x);
      if constexpr (Masked) count += kept(x, Quad{} + 1);
    });
    if constexpr (!Masked) count += static_cast<double>(size);
    const auto is_live = (Quad{0, 1, 2, 3} < static_cast<double>(functions)) & (count > 0);
    low = is_live ? low : 0;
    high = is_live ? high : 0;
    if constexpr (std::is_same_v<T, float>) {  // Their plain sum has digits to spare.
      shift = is_live ? sum / count - low : 0;
    } else {
      sum = Quad{};
      for_each([&](int64_t, Quad x) { sum += kept(x, x - low); });
      shift = is_live ? sum / count : 0;
    }
    // The rule is in tailrl_kernels/_core/rounding.py.
    auto is_single = [](Quad x) {
      return __builtin_convertvector(__builtin_convertvector(x, Vector<float, 4>), Quad) == x;
    };
    const Quad largest = max(magnitude(low), magnitude(high));
    const auto came_from_float32 = is_single(low) & is_single(high);
    noise = largest * (came_from_float32 ? Quad{} + TAILRL_ROUNDING_FLOAT32
                                         : Quad{} + TAILRL_ROUNDING_FLOAT64);
    const auto is_capped = largest <= TAILRL_ROUNDING_CAPPED_UP_TO;
    noise = is_capped ? min(noise, Quad{} + TAILRL_ROUNDING_CAP) : noise;
    varies = high - low > noise;
  }
};

// Copies a chunk's rewards in the order of its slots, with NaN for a missing one. A reward that is
// NaN becomes infinite, and so stays bad. `x` starts at position `first` and has `size` values.
template <class T, bool Masked>
void stage(const T* x, int64_t first, int64_t size, const SeveralRewards& given, const Chunk& chunk,
           T* __restrict staged) {
  using Four = Vector<T, 4>;
  const int64_t functions = given.functions;
  const int64_t* const order = chunk.order;
  const auto* const flags = static_cast<const uint8_t*>(given.present.data);
  const int64_t step = given.present.column_stride;
  const int64_t stride =
      given.present.row_stride * (functions / max<int64_t>(given.present.columns, 1));
  for (int64_t slot = chunk.begin, end = slot + chunk.size; slot < end;
       ++slot, staged += functions) {
    const int64_t position = order ? order[slot] : slot;
    for (int64_t f = 0; f < functions; f += 4) {  // Spare lanes are overwritten, or fall in slack.
      const int64_t at = (position - first) * functions + f;
      auto within = [&](int lane) { return min<int64_t>(lane, functions - 1 - f); };
      Four v = at + 4 <= size ? load<Four>(x + at)
                              : build<Four>([&](int lane) { return x[at + within(lane)]; });
      if constexpr (Masked) {
        const uint8_t* const row = flags + position * stride + f * step;
        using Flags = decltype(v == v);
        const Flags kept = step == 0
                               ? Flags{} + row[0]
                               : build<Flags>([&](int lane) { return row[within(lane) * step]; });
        v = kept != 0 ? (v == v ? v : T(kInfinity)) : T(kNaN);
      }
      store(staged + f, v);
    }
  }
}

// Calls visit(chunk, each), where each(g, f) gives group g's measured Columns from function f on.
template <class T, class Visit>
void for_each_columns(const SeveralRewards& given, const Groups& groups, Spans& spans,
                      Visit visit) {
  Buffer<T> value_buffer, staged_buffer;
  const int64_t functions = given.functions;
  const int64_t total = groups.rollouts * functions;
  const bool is_masked = given.present.data != nullptr;
  for_each_chunk<512>(groups, spans, [&](const Chunk& chunk) {
    const Slots slots{chunk.begin * functions, chunk.size * functions, nullptr};
    const Slots readable = chunk.order ? Slots{0, total, nullptr} : slots;
    const T* x = read(given.rewards, readable, value_buffer);
    const bool may_run_over = functions % 4 && slots.begin + slots.size + 3 > total;
    if (is_masked || chunk.order || may_run_over) {
      T* const staged = staged_buffer.reserve(slots.size);
      const auto copy = is_masked ? stage<T, true> : stage<T, false>;
      copy(x, chunk.order ? 0 : chunk.begin, readable.size, given, chunk, staged);
      x = staged;
    }
    Lookahead lookahead = chunk.order ? Lookahead() : Lookahead(given.rewards, slots);
    auto run = [&](auto masked) {
      visit(chunk, [&](int64_t g, int64_t f) __attribute__((always_inline)) {
        Columns<T, masked> columns;
        columns.first = x + chunk.bounds[g] * functions + f;
        columns.stride = functions;
        columns.size = chunk.bounds[g + 1] - chunk.bounds[g];
        lookahead.advance(4 * columns.size);
        columns.measure(functions - f);
        return columns;
      });
    };
    is_masked ? run(std::true_type{}) : run(std::false_type{});
  });
}

// Adds each function's squared deviations from its groups' means to totals[function].
template <class T>
void measure_as(const SeveralRewards& given, const Groups& groups, SquareTotals* totals,
                Spans& spans) {
  const int64_t functions = given.functions;
  Buffer<SquareTotals> local_buffer;
  Buffer<double> norm_buffer;
  SquareTotals* local = local_buffer.reserve(functions);
  __builtin_memset(local, 0, functions * sizeof *local);
  for_each_columns<T>(given, groups, spans, [&](const Chunk& chunk, auto each) {
    double* norms = norm_buffer.reserve(4 * chunk.groups);
    for (int64_t f = 0; f < functions; f += 4) {
      Quad counts = {};
      Vector<int64_t, 4> good = counts == 0;
      for (int64_t g = 0; g < chunk.groups; ++g) {
        const auto c = each(g, f);
        const double limit = kLargestValue<T>;
        good &= (c.low >= -limit) & (c.high <= limit) & (c.shift == c.shift);
        counts += c.count;
        // Squares of float64 could leave its range.
        constexpr bool kWide = std::is_same_v<T, double>;
        const Quad unit = kWide ? max(c.high - c.low, Quad{} + 0x1p-1000) : Quad{} + 1;
        const Quad per_unit = 1 / unit;
        Quad squares = {};
        c.for_each([&](int64_t, Quad x) {
          const Quad d = kWide ? c.deviation(x) * per_unit : c.deviation(x);
          squares += d * d;
        });
        const Quad norm = unit * build<Quad>([&](int l) { return __builtin_sqrt(squares[l]); });
        const Quad counted = c.varies ? norm : 0;
        for (int lane = 0; lane < 4; ++lane) norms[lane * chunk.groups + g] = counted[lane];
      }
      for (int lane = 0; lane < min<int64_t>(functions - f, 4); ++lane) {
        const double* row = norms + lane * chunk.groups;
        SquareTotals& to = local[f + lane];
        to.count += static_cast<int64_t>(counts[lane]);
        to.bad |= !good[lane];
        if (good[lane]) add_squares<4>(row, chunk.groups, largest_of(row, chunk.groups), to);
      }
    }
  });
  for (int64_t f = 0; f < functions; ++f) merge(totals[f], local[f]);
}

// Writes the sum of the scaled functions for each rollout.
template <class T>
void combine_as(const SeveralRewards& given, const Groups& groups, const Combination& how,
                Output out, Spans& spans) {
  const int64_t functions = given.functions;
  Buffer<double> result_buffer;
  auto visit = [&](const Chunk& chunk, auto each) {
    double* all = result_buffer.reserve(chunk.size);
    for (int64_t g = 0; g < chunk.groups; ++g) {
      double* __restrict results = all + chunk.bounds[g];
      const int64_t size = chunk.bounds[g + 1] - chunk.bounds[g];

      // Add up the deviations of the functions that vary, four at a time.
      double noise = 0;
      double mean = 0;
      Quad narrowest = Quad{} + kInfinity;  // The least range of a function that varies.
      for (int64_t f = 0; f < functions; f += 4) {
        const auto c = each(g, f);
        const Quad unit = load<Quad>(how.units + f);
        const Quad gain = load<Quad>(how.gains + f);
        noise += total_of((c.varies ? c.noise : 0) * unit * magnitude(gain));
        const Quad range = (c.varies ? c.high - c.low : 0) * unit * magnitude(gain);
        narrowest = range > 0 ? min(narrowest, range) : narrowest;
        mean += total_of((c.low + c.shift) * unit * gain);
        c.for_each([&](int64_t i, Quad x) {
          const double part = total_of((c.varies ? c.deviation(x) : 0) * unit * gain);
          results[i] = f ? results[i] + part : part;
        });
      }
      // Functions may cancel, and leave only their rounding.
      noise = min(noise, TAILRL_ROUNDING_LEFT_BY_CANCELLING * least_of(narrowest));
      int64_t quiet = 0;
      while (quiet < size && max(results[quiet], -results[quiet]) <= noise) ++quiet;
      if (quiet == size) __builtin_memset(results, 0, size * sizeof(double));

      // Without centring, each rollout that has any reward gets the group's mean back.
      if (how.center) continue;
      const auto c = each(g, 0);
      for (int64_t i = 0; i < size; ++i) results[i] += c.has_any(i) ? mean : 0;
    }
    write(all, chunk, out);
  };
  for_each_columns<T>(given, groups, spans, visit);
}

// Calls visit(chunk, g, f, columns, grad) for each group and each four functions. `grad` has the
// group's incoming gradients, with 0 for a rollout that has no reward. Then calls finish(chunk).
template <class T, class Visit, class Finish>
void for_each_with_grad(const SeveralRewards& given, const Array& grad, const Groups& groups,
                        Spans& spans, Visit visit, Finish finish) {
  Buffer<double> raw_buffer, kept_buffer;
  for_each_columns<T>(given, groups, spans, [&](const Chunk& chunk, auto each) {
    const double* raw = read(grad, chunk, raw_buffer);
    for (int64_t g = 0; g < chunk.groups; ++g) {
      double* kept = kept_buffer.reserve(chunk.bounds[g + 1] - chunk.bounds[g]);
      for (int64_t f = 0; f < given.functions; f += 4) {
        const auto c = each(g, f);
        for (int64_t i = 0; f == 0 && i < c.size; ++i) {
          kept[i] = c.has_any(i) ? raw[chunk.bounds[g] + i] : 0;
        }
        visit(chunk, g, f, c, kept);
      }
    }
    finish(chunk);
  });
}

// Writes the gradient in the rewards. One term goes through a function's deviations and means, and
// one through its scale. `how` has the scales without the weights.
template <class T>
void backward_as(const SeveralRewards& given, const Array& grad, const Groups& groups,
                 const Combination& how, const double* weights, T* results, int threads) {
  // For each group and function: the sum of grad * the function's own result, and its count.
  const int64_t functions = given.functions;
  const int64_t padded = round_up(functions, 4);
  Buffer<double> sum_buffer, pull_buffer;
  double* const sums = sum_buffer.reserve(2 * padded * groups.count);
  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    auto add_up = [&](const Chunk& chunk, int64_t g, int64_t f, const auto& c, const double* in) {
      const Quad unit = load<Quad>(how.units + f);
      const Quad gain = load<Quad>(how.gains + f);
      const Quad mean = how.center ? Quad{} : (c.low + c.shift) * unit * gain;
      Quad sum = {};
      c.for_each([&](int64_t i, Quad x) {
        sum += ((c.varies ? c.deviation(x) : 0) * unit * gain + mean) * in[i];
      });
      double* const row = sums + 2 * padded * (chunk.first_group + g);
      store(row + f, sum);
      store(row + padded + f, c.count);
    };
    for_each_with_grad<T>(given, grad, groups, spans, add_up, [](const Chunk&) {});
  });

  // Their ratio over the batch is the part of the gradient that only changes the scale.
  double* const pulls = pull_buffer.reserve(padded);
  for (int64_t f = 0; f < functions; f += 4) {
    Quad sum = {};
    Quad count = {};
    for (int64_t g = 0; g < groups.count; ++g) {
      sum += load<Quad>(sums + 2 * padded * g + f);
      count += load<Quad>(sums + 2 * padded * g + padded + f);
    }
    store(pulls + f, sum / max(count, Quad{} + 1));
  }

  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    Buffer<T> row_buffer;
    auto write_rows = [&](const Chunk& chunk, int64_t g, int64_t f, const auto& c,
                          const double* in) {
      T* const rows = row_buffer.reserve(chunk.size * padded) + chunk.bounds[g] * padded + f;
      const Quad unit = load<Quad>(how.units + f);
      const Quad gain = load<Quad>(how.gains + f);
      const Quad pull = load<Quad>(pulls + f);
      const Quad weighted_gain = gain * load<Quad>(weights + f);
      // Without centring, the rewards that are there also share the gradient of the group's mean.
      Quad shared = {};
      c.for_each([&](int64_t i, Quad x) {
        shared += (how.center ? 0 : in[i]) - c.kept(x, Quad{} + in[i]);
      });
      shared /= max(c.count, Quad{} + 1);
      c.for_each([&](int64_t i, Quad x) {
        const Quad deviation = (c.varies ? c.deviation(x) : 0) * unit * gain;
        const Quad gradient = (c.kept(x, in[i] + shared) - deviation * pull) * unit * weighted_gain;
        store(rows + i * padded, __builtin_convertvector(gradient, Vector<T, 4>));
      });
    };
    auto deliver = [&](const Chunk& chunk) {
      const T* const rows = row_buffer.reserve(chunk.size * padded);
      for (int64_t f = 0; f < functions; ++f) {
        for (int64_t i = 0, slot = chunk.begin; i < chunk.size; ++i, ++slot) {
          results[(chunk.order ? chunk.order[slot] : slot) * functions + f] = rows[i * padded + f];
        }
      }
    };
    for_each_with_grad<T>(given, grad, groups, spans, write_rows, deliver);
  });
}

}  // namespace

void deviation_totals(const SeveralRewards& given, const Groups& groups, SquareTotals* totals,
                      int threads) {
  const auto run = given.rewards.dtype == DType::kF64 ? measure_as<double> : measure_as<float>;
  in_parallel(groups.rollouts, threads, [&](Spans& spans) { run(given, groups, totals, spans); });
}

void combine(const SeveralRewards& given, const Groups& groups, const Combination& how, Output out,
             int threads) {
  const auto run = given.rewards.dtype == DType::kF64 ? combine_as<double> : combine_as<float>;
  in_parallel(groups.rollouts, threads, [&](Spans& spans) { run(given, groups, how, out, spans); });
}

void combine_backward(const SeveralRewards& given, const Array& grad, const Groups& groups,
                      const Combination& how, const double* weights, Output out, int threads) {
  if (out.wide) {
    backward_as(given, grad, groups, how, weights, static_cast<double*>(out.data), threads);
  } else {
    backward_as(given, grad, groups, how, weights, static_cast<float*>(out.data), threads);
  }
}

}  // namespace tailrl::TAILRL_ISA
