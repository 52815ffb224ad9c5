// The totals behind the diagnostics: one read of the advantages.
#include "access.h"
#include "intrinsics.h"
#include "kernels.h"
#include "lane_sums.h"
#include "squares.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Effective rollouts are added up in fixed point, so that the order of the threads does not show.
// What is left of a unit has a sum of its own, which gives float64 results their digits.
constexpr double kUnitsPerRollout = 0x1p20;
constexpr double kPartsPerUnit = 0x1p26;

// Groups are added up in the values' own type, which for float32 fills twice the lanes. One that is
// too long, too large or too small for that is added up again, with care.
template <class T>
struct Totals {
  static constexpr int kCount = TAILRL_VECTOR_BYTES / sizeof(T);
  static constexpr bool kIsSingle = std::is_same_v<T, float>;
  static constexpr int64_t kLongest = kIsSingle ? 16 * kCount : INT64_MAX;
  static constexpr T kRange = kIsSingle ? 0x1p40 : 0x1p400;
  using Lanes = Vector<T, kCount>;
  using Bits = decltype(Lanes{} < Lanes{});

  static TAILRL_INLINE Totals of(Lanes values) {
    return {bit_cast<Lanes>(bit_cast<Bits>(values) & ~bit_cast<Bits>(-Lanes{})), values * values};
  }

  TAILRL_INLINE void add(const Totals& other) {
    magnitudes += other.magnitudes;
    squares += other.squares;
  }

  Lanes magnitudes, squares;
};

// The totals of values [begin, end), spread over the lanes. `x` has `size` values. load_at(from)
// reads a vector of T.
template <class T, class Value, class LoadAt>
TAILRL_INLINE Totals<T> add_group(const Value* x, int64_t begin, int64_t end, int64_t size,
                                  LoadAt load_at) {
  using Sums = Totals<T>;
  constexpr int kCount = Sums::kCount;
  Sums totals{typename Sums::Lanes{}, typename Sums::Lanes{}};
  for (; begin + kCount <= end; begin += kCount) totals.add(Sums::of(load_at(x + begin)));
  if (begin == end) return totals;
  if (begin + kCount <= size) {
    const auto lanes = build<typename Sums::Lanes>([](int lane) { return T(lane); });
    totals.add(Sums::of(lanes < T(end - begin) ? load_at(x + begin) : 0));
  } else {
    Value last[kCount] = {};
    __builtin_memcpy(last, x + begin, (end - begin) * sizeof(Value));
    totals.add(Sums::of(load_at(last)));
  }
  return totals;
}

// Returns a whole number near x. Before AVX-512, no vector instruction converts to int64.
TAILRL_INLINE F64 rounded(F64 x) { return (x + 0x1.8p52) - 0x1.8p52; }

TAILRL_INLINE float root_of(float x) { return __builtin_sqrtf(x); }
TAILRL_INLINE double root_of(double x) { return __builtin_sqrt(x); }

// The totals of `Count` groups, from `first` on. Lane i has a part of group i % Count, so all share
// one reduction. The order of a group's additions is the same in any lane.
template <int Count, class OfGroup>
TAILRL_INLINE auto join_groups(int64_t first, OfGroup of_group) {
  if constexpr (Count == 1) {
    return of_group(first);
  } else {
    constexpr int kHalf = Count / 2;
    auto totals = join_groups<kHalf>(first, of_group);
    const auto high = join_groups<kHalf>(first + kHalf, of_group);
    totals.magnitudes = join_sums<kHalf>(totals.magnitudes, high.magnitudes);
    totals.squares = join_sums<kHalf>(totals.squares, high.squares);
    return totals;
  }
}

// The totals of a group in each lane. `width` is that of dense groups, and else 0.
template <class T>
TAILRL_INLINE Totals<T> add_up(const T* x, const Chunk& chunk, int64_t width, int64_t first) {
  using Sums = Totals<T>;
  using Lanes = typename Sums::Lanes;
  constexpr int kCount = Sums::kCount;
  const bool are_whole_vectors = width > 0 && width % kCount == 0 && width <= Sums::kLongest;
  if (are_whole_vectors && first + kCount <= chunk.groups) {  // The same sums, without any bounds.
    return join_groups<kCount>(first, [=](int64_t g) __attribute__((always_inline)) {
      const T* const group = x + g * width;
      Sums totals = Sums::of(load<Lanes>(group));
      for (int64_t i = kCount; i < width; i += kCount) totals.add(Sums::of(load<Lanes>(group + i)));
      return totals;
    });
  }
  return join_groups<kCount>(first, [&](int64_t g) __attribute__((always_inline)) -> Sums {
    if (g >= chunk.groups) return {Lanes{}, Lanes{}};
    const int64_t begin = chunk.bounds[g];
    const int64_t end = chunk.bounds[g + 1];
    if (end - begin > Sums::kLongest) return {Lanes{} + T(__builtin_inf()), Lanes{}};
    return add_group<T>(x, begin, end, chunk.size, [](const T* from) { return load<Lanes>(from); });
  });
}

// Writes one group's effective rollouts and norm, from sums in float64. `magnitudes` is about their
// sum, and gives a scale that keeps the squares of float64 values in range.
template <class T>
__attribute__((noinline)) void add_with_care(const T* x, const Chunk& chunk, int64_t g,
                                             T magnitudes, T& effective, T& norm) {
  const double scale = Totals<T>::kIsSingle ? 1 : magnitudes > 1 ? 0x1p-600 : 0x1p600;
  const auto totals = add_group<double>(x, chunk.bounds[g], chunk.bounds[g + 1], chunk.size,
                                        [=](const T* from) { return load_wide(from) * scale; });
  const double sum = sum_lanes(totals.magnitudes)[0];
  const double squares = sum_lanes(totals.squares)[0];
  effective = static_cast<T>(sum * sum / squares);
  norm = static_cast<T>(__builtin_sqrt(squares) / scale);
}

// Adds up one thread's totals, a chunk at a time.
template <class T>
class Summarizer {
 public:
  void run(const Array& values, const Groups& groups, const Chunk& chunk) {
    const T* x = read(values, chunk, value_buffer_);
    const int64_t* bounds = chunk.bounds;
    const int64_t count = chunk.groups;

    // Count the kept rollouts and the groups that have any, and zero the other values.
    int64_t kept_rollouts = 0;
    int64_t kept_groups = 0;
    if (const uint8_t* keep = read(groups.mask, chunk, mask_buffer_)) {
      T* __restrict kept = kept_buffer_.reserve(chunk.size);
      for (int64_t i = 0; i < chunk.size; ++i) kept[i] = keep[i] ? x[i] : 0;
      x = kept;
      for (int64_t i = 0; i < chunk.size; ++i) kept_rollouts += keep[i];
      for (int64_t g = 0; g < count; ++g) {
        int64_t i = bounds[g];
        while (i < bounds[g + 1] && !keep[i]) ++i;
        kept_groups += i < bounds[g + 1];
      }
    } else {
      kept_rollouts = chunk.size;
      for (int64_t g = 0; g < count; ++g) kept_groups += bounds[g + 1] > bounds[g];
    }

    // Find each group's effective rollouts and norm, a group in each lane.
    using Lanes = typename Totals<T>::Lanes;
    constexpr int kCount = Totals<T>::kCount;
    constexpr T kRange = Totals<T>::kRange;
    T* const effective = effective_buffer_.reserve(count);
    T* const sizes = size_buffer_.reserve(count);
    Lookahead lookahead(values, chunk);
    for (int64_t g = 0; g < count; g += kCount) {
      lookahead.advance(bounds[min(g + kCount, count)] - bounds[g]);
      const Totals<T> totals = add_up(x, chunk, groups.width, g);
      const Lanes sums = totals.magnitudes;
      store(effective + g, sums * sums / totals.squares);
      store(sizes + g, build<Lanes>([&](int lane) { return root_of(totals.squares[lane]); }));
      uint32_t odd = bits_of((sums > kRange) | ((sums > 0) & (sums < 1 / kRange)));
      for (; odd; odd &= odd - 1) {
        const int lane = __builtin_ctz(odd);
        add_with_care(x, chunk, g + lane, sums[lane], effective[g + lane], sizes[g + lane]);
      }
    }

    // Add up the effective rollouts. They are NaN for a group without a signal, as in spare lanes.
    I64 signals = {};
    F64 fixed = {};  // Whole numbers, whose sums over a chunk are exact.
    F64 rest = {};
    for (int64_t g = 0; g < count; g += kLanes) {
      const F64 found = load_wide(effective + g);
      signals -= found < 0x1p42;
      const F64 scaled = (found < 0x1p42 ? found : F64{}) * kUnitsPerRollout;
      const F64 whole = rounded(scaled);
      fixed += whole;
      rest += rounded((scaled - whole) * kPartsPerUnit);
    }

    // Add the chunk to the totals.
    const double largest = largest_of(sizes, count);
    squares.bad |= !(largest < __builtin_inf());
    if (!squares.bad) add_squares<4>(sizes, count, largest, squares);
    rollouts += kept_rollouts;
    present += kept_groups;
    for (int lane = 0; lane < kLanes; ++lane) {
      with_signal += signals[lane];
      units += static_cast<int64_t>(fixed[lane]);
      parts += static_cast<int64_t>(rest[lane]);
    }
  }

  int64_t rollouts = 0;
  int64_t present = 0;
  int64_t with_signal = 0;
  int64_t units = 0;
  int64_t parts = 0;
  SquareTotals squares{};

 private:
  Buffer<T> value_buffer_, kept_buffer_, effective_buffer_, size_buffer_;
  Buffer<uint8_t> mask_buffer_;
};

// Returns the square root of the totals' sum, from its four leading limbs.
double norm_of(const SquareTotals& totals) {
  int top = std::extent_v<decltype(totals.limbs)> - 1;
  while (top > 3 && !totals.limbs[top]) --top;
  double sum = 0;
  for (int i = 3; i >= 0; --i) sum = sum * 0x1p-26 + static_cast<double>(totals.limbs[top - i]);
  const int exponent = 13 * (top + 2 - SquareTotals::kLimbOfOne);
  return totals.bad ? kNaN : __builtin_ldexp(__builtin_sqrt(sum), exponent);
}

}  // namespace

Summary summarize(const Array& values, const Groups& groups, int threads) {
  SquareTotals squares{};
  int64_t rollouts = 0;
  int64_t present = 0;
  int64_t with_signal = 0;
  int64_t units = 0;
  int64_t parts = 0;
  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    auto drain = [&](auto&& summarizer) {
      for_each_chunk(groups, spans,
                     [&](const Chunk& chunk) { summarizer.run(values, groups, chunk); });
      add_to(rollouts, summarizer.rollouts);
      add_to(present, summarizer.present);
      add_to(with_signal, summarizer.with_signal);
      add_to(units, summarizer.units);
      add_to(parts, summarizer.parts);
      merge(squares, summarizer.squares);
    };
    fits_float32(values.dtype) ? drain(Summarizer<float>()) : drain(Summarizer<double>());
  });
  const double effective = static_cast<double>(units) + static_cast<double>(parts) / kPartsPerUnit;
  return {rollouts, present, with_signal, effective / kUnitsPerRollout, norm_of(squares)};
}

}  // namespace tailrl::TAILRL_ISA
