// Scales a whole batch, in two passes: one adds up squares, and the other multiplies.
#include "access.h"
#include "kernels.h"
#include "squares.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Returns a copy of the values, with zeros for those that are left out.
template <class T>
const T* zero_others(const T* __restrict x, const uint8_t* __restrict keep, int64_t size,
                     Buffer<T>& buffer) {
  T* __restrict kept = buffer.reserve(size);
  for (int64_t i = 0; i < size; ++i) {
    const T value = x[i];
    kept[i] = keep[i] ? value : 0;
  }
  return kept;
}

// Calls visit(slots, values, count), with zeros for the values that are left out.
template <class T, class Visit>
void for_each_kept(const Array& values, const Array& mask, Spans& spans, Visit visit) {
  Buffer<T> value_buffer, kept_buffer;
  Buffer<uint8_t> mask_buffer;
  for_each_run(spans, [&](const Slots& slots) {
    const T* __restrict x = read(values, slots, value_buffer);
    const uint8_t* __restrict keep = read(mask, slots, mask_buffer);
    if (!keep) return visit(slots, x, slots.size);
    std::uint16_t count = 0;
    for (int64_t i = 0, size = slots.size; i < size; ++i) count += keep[i] != 0;
    visit(slots, zero_others(x, keep, slots.size, kept_buffer), count);
  });
}

// Calls visit(slots, x, g) for this thread's blocks, which do not depend on the threads. x
// has the values and g their gradients, both with zeros for those that are left out.
template <class T, class Visit>
void for_each_block(const Array& values, const Array& mask, const Array& grad, int64_t size,
                    Spans& spans, Visit visit) {
  Buffer<T> value_buffer, grad_buffer, kept_values, kept_grads;
  Buffer<uint8_t> mask_buffer;
  for (int64_t begin, end; spans.claim(begin, end);) {
    for (begin = round_up(begin, kChunk); begin < end; begin += kChunk) {
      const Slots slots{begin, min(kChunk, size - begin), nullptr};
      const uint8_t* keep = read(mask, slots, mask_buffer);
      const T* x = read(values, slots, value_buffer);
      const T* g = read(grad, slots, grad_buffer);
      if (keep) {
        x = zero_others(x, keep, slots.size, kept_values);
        g = zero_others(g, keep, slots.size, kept_grads);
      }
      visit(slots, x, g);
    }
  }
}

// With y the normalised values and g their gradient, writes (g - y * mean(g * y)) * scale.
template <class T>
void backward_as(const Array& values, const Array& mask, const Array& grad, int64_t size,
                 int64_t kept, Scale scale, T* results, int threads) {
  // Add up g * y: in blocks, and then the blocks in order.
  const int64_t blocks = round_up(size, kChunk) / kChunk;
  Buffer<double> sum_buffer;
  double* const sums = sum_buffer.reserve(blocks);
  in_parallel(size, threads, [&](Spans& spans) {
    auto add_up = [&](const Slots& slots, const T* x, const T* g) {
      F64 sum = {};
      int64_t i = 0;
      for (; i + kLanes <= slots.size; i += kLanes) {
        sum += load_wide(x + i) * scale.unit * scale.gain * load_wide(g + i);
      }
      double total = sum_lanes(sum)[0];
      for (; i < slots.size; ++i) total += x[i] * scale.unit * scale.gain * g[i];
      sums[slots.begin / kChunk] = total;
    };
    for_each_block<T>(values, mask, grad, size, spans, add_up);
  });
  double total = 0;
  for (int64_t block = 0; block < blocks; ++block) total += sums[block];

  const T mean = T(total / static_cast<double>(max<int64_t>(kept, 1)));
  in_parallel(size, threads, [&](Spans& spans) {
    auto write_block = [=](const Slots& slots, const T* x, const T* g) {
      const T unit = T(scale.unit);
      const T gain = T(scale.gain);
      T* __restrict to = results + slots.begin;
      const int64_t count = slots.size;
      for (int64_t i = 0; i < count; ++i) to[i] = (g[i] - x[i] * unit * gain * mean) * unit * gain;
    };
    for_each_block<T>(values, mask, grad, size, spans, write_block);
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
void multiply(const Array& values, const Array& mask, int64_t size, Scale scale, Output out,
              int threads) {
  auto into = [&](auto* results) {
    return [=](const Slots& slots, const auto* __restrict x, int64_t) {
      using T = std::decay_t<decltype(*x)>;
      auto* __restrict to = results + slots.begin;
      const T first = T(scale.unit);
      const T second = T(scale.gain);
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

// Writes the gradient in the values of `multiply`, whose scale is that of the `kept` values.
void normalize_backward(const Array& values, const Array& mask, const Array& grad, int64_t size,
                        int64_t kept, Scale scale, Output out, int threads) {
  if (out.wide) {
    backward_as(values, mask, grad, size, kept, scale, static_cast<double*>(out.data), threads);
  } else {
    backward_as(values, mask, grad, size, kept, scale, static_cast<float*>(out.data), threads);
  }
}

}  // namespace tailrl::TAILRL_ISA
