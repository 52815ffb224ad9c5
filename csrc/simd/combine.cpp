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

// Calls visit(chunk, present, each), where each(g, f) gives the measured Columns from function f.
template <class T, class Visit>
void for_each_columns(const SeveralRewards& given, const Groups& groups, Spans& spans,
                      Visit visit) {
  Buffer<T> value_buffer, staged_buffer;
  Buffer<uint8_t> mask_buffer;
  const int64_t functions = given.functions;
  for_each_chunk<512>(groups, spans, [&](const Chunk& chunk) {
    const Slots slots{chunk.begin * functions, chunk.size * functions, nullptr};
    const T* x = read(given.rewards, slots, value_buffer);
    const uint8_t* __restrict keep = read(given.present, slots, mask_buffer);
    Lookahead lookahead(given.rewards, slots);
    auto run = [&](auto masked) {
      visit(chunk, keep, [&](int64_t g, int64_t f) {
        Columns<T, masked> columns;
        columns.first = x + chunk.bounds[g] * functions + f;
        columns.stride = functions;
        columns.size = chunk.bounds[g + 1] - chunk.bounds[g];
        lookahead.advance(4 * columns.size);
        columns.measure(functions - f);
        return columns;
      });
    };
    if (keep || functions % 4) {  // The last vector of a copy may run into its slack.
      T* __restrict staged = staged_buffer.reserve(slots.size);
      __builtin_memcpy(staged, x, slots.size * sizeof(T));
      for (int64_t i = 0; keep && i < slots.size; ++i) {
        staged[i] = keep[i] ? (staged[i] == staged[i] ? staged[i] : T(kInfinity)) : T(kNaN);
      }
      x = staged;
    }
    keep ? run(std::true_type{}) : run(std::false_type{});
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
  for_each_columns<T>(given, groups, spans, [&](const Chunk& chunk, const uint8_t*, auto each) {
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
  auto visit = [&](const Chunk& chunk, const uint8_t* keep, auto each) {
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
      for (int64_t i = 0; !how.center && i < size; ++i) {
        bool has_any = !keep;
        const int64_t row = (chunk.bounds[g] + i) * functions;
        for (int64_t f = 0; !has_any && f < functions; ++f) has_any = keep[row + f];
        results[i] += has_any ? mean : 0;
      }
    }
    write(all, chunk, out);
  };
  for_each_columns<T>(given, groups, spans, visit);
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

}  // namespace tailrl::TAILRL_ISA
