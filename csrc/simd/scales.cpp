// Scales a whole batch, in two passes: one adds up squares, and the other multiplies.
#include "access.h"
#include "kernels.h"
#include "squares.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Calls visit(slots, values, count), with zeros for the values that are left out.
template <class T, class Visit>
void for_each_kept(const Array& values, const Array& mask, Spans& spans, Visit visit) {
  Buffer<T> value_buffer, kept_buffer;
  Buffer<uint8_t> mask_buffer;
  for_each_run(spans, [&](const Slots& slots) {
    const T* __restrict x = read(values, slots, value_buffer);
    const uint8_t* __restrict keep = read(mask, slots, mask_buffer);
    if (!keep) return visit(slots, x, slots.size);
    T* __restrict kept = kept_buffer.reserve(slots.size);
    int32_t count = 0;
    for (int64_t i = 0, size = slots.size; i < size; ++i) {
      const T value = x[i];
      kept[i] = keep[i] ? value : 0;
      count += keep[i] != 0;
    }
    visit(slots, kept, count);
  });
}

}  // namespace

// Adds the kept values' count and squares to `totals`.
void square_totals(const Array& values, const Array& mask, int64_t size, SquareTotals* totals,
                   int threads) {
  in_parallel(size, threads, [&](Spans& spans) {
    SquareTotals local{};
    auto visit = [&](const Slots& slots, const auto* x, int64_t count) {
      using T = std::decay_t<decltype(*x)>;
      const T largest = largest_of(x, slots.size);
      local.count += count;
      local.bad |= !(largest <= kLargestValue<T>);
      const Lookahead next(values, slots);
      if (!local.bad)
        add_squares<std::is_same_v<T, float> ? 3 : 4>(x, slots.size, largest, local, next);
    };
    fits_float32(values.dtype) ? for_each_kept<float>(values, mask, spans, visit)
                               : for_each_kept<double>(values, mask, spans, visit);
    merge(*totals, local);
  });
}

// Writes value * unit * gain, or 0 for a value that is left out.
void multiply(const Array& values, const Array& mask, int64_t size, double unit, double gain,
              Output out, int threads) {
  auto into = [&](auto* results) {
    return [=](const Slots& slots, const auto* __restrict x, int64_t) {
      using T = std::decay_t<decltype(*x)>;
      auto* __restrict to = results + slots.begin;
      const T first = T(unit);
      const T second = T(gain);
      const int64_t count = slots.size;
      Lookahead next(values, slots), next_results(out, slots, true);
      int64_t i = 0;
      for (; i + 16 <= count; i += 16) {
        next.advance(16);
        next_results.advance(16);
        for (int j = 0; j < 16; ++j) to[i + j] = x[i + j] * first * second;
      }
      for (; i < count; ++i) to[i] = x[i] * first * second;
    };
  };
  in_parallel(size, threads, [&](Spans& spans) {
    if (out.wide) {
      for_each_kept<double>(values, mask, spans, into(static_cast<double*>(out.data)));
    } else {
      for_each_kept<float>(values, mask, spans, into(static_cast<float*>(out.data)));
    }
  });
}

}  // namespace tailrl::TAILRL_ISA
