// Combines several reward functions, in two passes: one measures each function's spread within the
// groups, and the other adds up the scaled functions. Their gradient takes two more.
//
// The functions lie side by side in memory, so a vector holds four of one rollout, and a group's
// statistics need no shuffle.
#include "../counting.h"
#include "access.h"
#include "kernels.h"
#include "squares.h"

namespace tailrl::TAILRL_ISA {
namespace {

using Quad = Vector<double, 4>;
constexpr double kInfinity = __builtin_inf();

TAILRL_INLINE Quad magnitude(Quad x) { return max(x, -x); }
TAILRL_INLINE double total_of(Quad x) { return (x[0] + x[2]) + (x[1] + x[3]); }

template <int Odd>
struct WithinHalves {
  static constexpr int source(int lane) { return (lane & 2) + Odd + lane % 2 * 4; }
};

template <int Upper>
struct Halves {
  static constexpr int source(int lane) { return lane % 2 + 2 * Upper + lane / 2 * 4; }
};

// Returns the totals of four vectors. The order of additions is the same for each.
TAILRL_INLINE Quad totals_of(Quad a, Quad b, Quad c, Quad d) {
  const Quad first = shuffle<WithinHalves<0>, 4>(a, b) + shuffle<WithinHalves<1>, 4>(a, b);
  const Quad second = shuffle<WithinHalves<0>, 4>(c, d) + shuffle<WithinHalves<1>, 4>(c, d);
  return shuffle<Halves<0>, 4>(first, second) + shuffle<Halves<1>, 4>(first, second);
}

TAILRL_INLINE double least_of(Quad x) { return min(min(x[0], x[2]), min(x[1], x[3])); }

// Four functions' rewards in one group. With `Masked`, NaN stands for a missing one.
template <class T, bool Masked>
struct Columns {
  const T* first;
  int64_t stride, size;
  Quad count, low, high, shift, noise;  // The mean is low + shift.
  Vector<int64_t, 4> varies;

  // Three rollouts past the group's last may be read.
  TAILRL_INLINE Quad at(int64_t i) const { return widen(load<Vector<T, 4>>(first + i * stride)); }

  template <class Visit>
  TAILRL_INLINE void for_each(Visit visit) const {
#pragma GCC unroll 2
    for (int64_t i = 0; i < size; ++i) visit(i, at(i));
  }
  static TAILRL_INLINE Quad kept(Quad x, Quad term) { return Masked ? (x == x ? term : 0) : term; }
  TAILRL_INLINE Quad deviation(Quad x) const {
    // A float32 needs no more of the mean than one double holds.
    return kept(x, std::is_same_v<T, float> ? x - (low + shift) : (x - low) - shift);
  }
  TAILRL_INLINE Quad if_varies(Quad x) const {
    return bit_cast<Quad>(bit_cast<decltype(varies)>(x) & varies);
  }

  // Whether a rollout has a reward from any function. These must be the first four.
  TAILRL_INLINE bool has_any(int64_t i) const {
    bool any = !Masked;
    for (int64_t f = 0; !any && f < stride; ++f)
      any = first[i * stride + f] == first[i * stride + f];
    return any;
  }

  // Finds each function's count and range, and leaves its sum in `shift`.
  TAILRL_INLINE void add_up() {
    using Four = Vector<T, 4>;
    struct Partial {
      Quad sum = {}, present = {};
      Four lowest = Four{} + T(kInfinity), highest = Four{} - T(kInfinity);
    } even, odd;  // Two of each halve the chains of operations.
    auto take = [](Partial& partial, const T* from) __attribute__((always_inline)) {
      const Four v = load<Four>(from);
      const Quad x = widen(v);
      partial.lowest = min(v, partial.lowest);
      partial.highest = max(v, partial.highest);
      partial.sum += kept(x, x);
      if constexpr (Masked) partial.present += kept(x, Quad{} + 1);
    };
    const T* from = first;
    for (int64_t pairs = size / 2; pairs > 0; --pairs, from += 2 * stride) {
      take(even, from);
      take(odd, from + stride);
    }
    if (size % 2) take(even, from);
    count = Masked ? even.present + odd.present : Quad{} + static_cast<double>(size);
    low = widen(min(even.lowest, odd.lowest));
    high = widen(max(even.highest, odd.highest));
    shift = even.sum + odd.sum;
  }

  // Then finds its mean, and whether it varies by more than rounding.
  TAILRL_INLINE void measure(int64_t functions) {
    const auto is_live = (Quad{0, 1, 2, 3} < static_cast<double>(functions)) & (count > 0);
    low = is_live ? low : 0;
    high = is_live ? high : 0;
    if constexpr (std::is_same_v<T, float>) {  // Their plain sum has digits to spare.
      shift = is_live ? shift / count - low : 0;
    } else {
      Quad sum = {};
      for_each([&](int64_t, Quad x) { sum += kept(x, x - low); });
      shift = is_live ? sum / count : 0;
    }
    // The rule is in tailrl_kernels/_core/rounding.py.
    auto is_single = [](Quad x) {
      return widen(__builtin_convertvector(x, Vector<float, 4>)) == x;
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
  // From the last four functions down, since their spare lanes run over into the next rollout.
  for (int64_t f = (functions - 1) & -4; f >= 0; f -= 4) {
    const int64_t last = min<int64_t>(functions - 1 - f, 3);
    T* to = staged + f;
    auto copy = [&](int64_t i, int64_t position) __attribute__((always_inline)) {
      const int64_t at = (position - first) * functions + f;
      Four v = __builtin_expect(at + 4 <= size, 1)
                   ? load<Four>(x + at)
                   : build<Four>([&](int lane) { return x[at + min<int64_t>(lane, last)]; });
      if constexpr (Masked) {
        using Flags = decltype(v == v);
        const uint8_t* const row = flags + position * stride + f * step;
        auto flag = [&](int lane) { return row[min<int64_t>(lane, last) * step]; };
        const Flags kept = step == 0 ? Flags{} + row[0] : build<Flags>(flag);
        v = kept != 0 ? (v == v ? v : T(kInfinity)) : T(kNaN);
      }
      store(to + i * functions, v);
    };
    if (order) {
      for_each_index(order + chunk.begin, chunk.size, copy);
    } else {
      for (int64_t i = 0, begin = chunk.begin, count = chunk.size; i < count; ++i)
        copy(i, begin + i);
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
  const int64_t quads = round_up(functions, 4) / 4;
  const int64_t slack = 3 * functions + 4;
  Scratch column_storage;
  const bool is_masked = given.present.data != nullptr;
  for_each_chunk<512>(groups, spans, [&](const Chunk& chunk) {
    const Slots slots{chunk.begin * functions, chunk.size * functions, nullptr};
    const Slots readable = chunk.order ? Slots{0, total, nullptr} : slots;
    const T* x = read(given.rewards, readable, value_buffer);
    const bool is_in_place = given.rewards.dtype == (sizeof(T) == 4 ? DType::kF32 : DType::kF64);
    const bool may_run_over = !is_in_place || slots.begin + slots.size + slack > total;
    if (is_masked || chunk.order || may_run_over) {
      T* const staged = staged_buffer.reserve(slots.size + slack);
      if (is_masked || chunk.order) {
        const auto copy = is_masked ? stage<T, true> : stage<T, false>;
        copy(x, chunk.order ? 0 : chunk.begin, readable.size, given, chunk, staged);
      } else if (slots.size > 0) {
        __builtin_memcpy(staged, x, slots.size * sizeof(T));
      }
      x = staged;
    }
    Lookahead lookahead = chunk.order ? Lookahead() : Lookahead(given.rewards, slots);
    // In stages, so that no group's sums wait for another's divisions.
    auto run = [&](auto masked) {
      using Measured = Columns<T, masked>;
      const int64_t count = chunk.groups * quads;
      auto* const all = static_cast<Measured*>(column_storage.reserve(count * sizeof(Measured)));
      for (int64_t g = 0; g < chunk.groups; ++g) {
        const int64_t size = chunk.bounds[g + 1] - chunk.bounds[g];
        lookahead.advance(functions * size);
        for (int64_t quad = 0; quad < quads; ++quad) {
          Measured& columns = all[g * quads + quad];
          columns.first = x + chunk.bounds[g] * functions + 4 * quad;
          columns.stride = functions;
          columns.size = size;
          columns.add_up();
        }
      }
      for (int64_t quad = 0; quad < quads; ++quad) {
        for (int64_t i = quad; i < count; i += quads) all[i].measure(functions - 4 * quad);
      }
      visit(chunk, [=](int64_t g, int64_t f) -> const Measured& { return all[g * quads + f / 4]; });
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
        const auto& c = each(g, f);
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
        const Quad counted = c.if_varies(norm);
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

// Whether a group's sums are all within the rounding of its functions, which may have cancelled.
// columns(f) gives those from function f on.
template <class ColumnsFrom>
TAILRL_INLINE bool is_only_noise(const double* sums, int64_t size, const Combination& how,
                                 int64_t functions, ColumnsFrom columns) {
  auto scaled = [&](int64_t f, Quad x) {
    return columns(f).if_varies(x) * load<Quad>(how.units + f) *
           magnitude(load<Quad>(how.gains + f));
  };
  double noise = 0;
  for (int64_t f = 0; f < functions; f += 4) noise += total_of(scaled(f, columns(f).noise));
  if (size == 0 || !(max(sums[0], -sums[0]) <= noise)) return false;  // As in nearly every group.

  Quad narrowest = Quad{} + kInfinity;  // The least range of a function that varies.
  for (int64_t f = 0; f < functions; f += 4) {
    const Quad range = scaled(f, columns(f).high - columns(f).low);
    narrowest = range > 0 ? min(narrowest, range) : narrowest;
  }
  noise = min(noise, TAILRL_ROUNDING_LEFT_BY_CANCELLING * least_of(narrowest));
  int64_t quiet = 0;
  while (quiet < size && max(sums[quiet], -sums[quiet]) <= noise) ++quiet;
  return quiet == size;
}

// Writes the sum of the scaled functions for each rollout.
template <class T>
void combine_as(const SeveralRewards& given, const Groups& groups, const Combination& how,
                Output out, Spans& spans) {
  const int64_t functions = given.functions;
  Buffer<double> result_buffer;
  for_each_columns<T>(given, groups, spans, [&](const Chunk& chunk, auto each) {
    double* const all = result_buffer.reserve(chunk.size);

    // Add up the deviations of the functions that vary: four functions of four rollouts at a time.
    for (int64_t f = 0; f < functions; f += 4) {
      const Quad unit = load<Quad>(how.units + f);
      const Quad gain = load<Quad>(how.gains + f);
      const Quad factor = unit * gain;  // It is finite for float32 rewards.
      double* __restrict results = all;
      for (int64_t g = 0; g < chunk.groups; ++g) {
        const auto& c = each(g, f);
        auto part = [&](int64_t i) __attribute__((always_inline)) {
          const Quad deviation = c.if_varies(c.deviation(c.at(i)));
          return std::is_same_v<T, float> ? deviation * factor : deviation * unit * gain;
        };
        for (int64_t i = 0; i < c.size; i += 4) {
          const Quad parts = totals_of(part(i), part(i + 1), part(i + 2), part(i + 3));
          if (f == 0) {
            store(results + i, parts);  // The next group overwrites the excess.
          } else {
            const auto is_inside = Quad{0, 1, 2, 3} < static_cast<double>(c.size - i);
            store(results + i, load<Quad>(results + i) + (is_inside ? parts : 0));
          }
        }
        results += c.size;
      }
    }

    for (int64_t g = 0; g < chunk.groups; ++g) {
      double* const results = all + chunk.bounds[g];
      const int64_t size = chunk.bounds[g + 1] - chunk.bounds[g];
      auto columns = [&](int64_t f) -> const auto& { return each(g, f); };
      if (is_only_noise(results, size, how, functions, columns)) {
        __builtin_memset(results, 0, size * sizeof(double));
      }

      // Without centring, each rollout that has any reward gets the group's mean back.
      if (how.center) continue;
      double mean = 0;
      for (int64_t f = 0; f < functions; f += 4) {
        const Quad means = columns(f).low + columns(f).shift;
        mean += total_of(means * load<Quad>(how.units + f) * load<Quad>(how.gains + f));
      }
      for (int64_t i = 0; i < size; ++i) results[i] += columns(0).has_any(i) ? mean : 0;
    }
    write(all, chunk, out);
  });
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
        const auto& c = each(g, f);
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
        sum += (c.if_varies(c.deviation(x)) * unit * gain + mean) * in[i];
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
        const Quad deviation = c.if_varies(c.deviation(x)) * unit * gain;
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
