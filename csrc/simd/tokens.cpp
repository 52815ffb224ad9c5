// Spreads one advantage per rollout over its tokens: one read of the mask, one write of the result.
#include "access.h"
#include "kernels.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Writes advantage * mask for one rollout. Returns whether the mask has a bad value.
template <class T, class Weight>
TAILRL_INLINE bool spread(T advantage, const Weight* __restrict mask, int64_t size, T largest,
                          T* __restrict out) {
  if constexpr (std::is_same_v<Weight, int64_t>) {
    // Before AVX-512 no vector instruction converts int64, but masks nearly always fit 31 bits.
    int64_t bits = 0;
    for (int64_t t = 0; t < size; ++t) {
      bits |= mask[t];
      out[t] = advantage * static_cast<T>(static_cast<int32_t>(mask[t])) + 0;
    }
    if (bits >> 31 == 0) return false;
  }
  int32_t bad = 0;
  for (int64_t t = 0; t < size; ++t) {
    const auto weight = static_cast<T>(mask[t]);
    bad |= !(max(weight, -weight) <= largest);
    out[t] = advantage * weight + 0;  // -0 becomes 0.
  }
  return bad != 0;
}

// Spreads this thread's rows. Returns whether a bad value reached a token.
template <class T, class Weight>
bool broadcast_as(const Array& advantages, const Array& mask, int64_t rows, int64_t tokens, T* out,
                  Spans& spans) {
  Buffer<T> advantage_buffer;
  Buffer<Weight> mask_buffer;
  const auto largest = static_cast<T>(largest_value(advantages.dtype));
  const auto largest_weight = static_cast<T>(min<double>(largest_value(mask.dtype), largest));
  bool any_bad = false;
  for_each_chunk(
      {rows * tokens, rows, tokens, nullptr, nullptr, {}}, spans, [&](const Chunk& chunk) {
        const T* values =
            read(advantages, {chunk.first_group, chunk.groups, nullptr}, advantage_buffer);
        const Weight* weights = read(mask, chunk, mask_buffer);
        for (int64_t g = 0; g < chunk.groups; ++g) {
          const Weight* row = weights + chunk.bounds[g];
          T* results = out + chunk.begin + chunk.bounds[g];
          const bool bad = spread(values[g], row, tokens, largest_weight, results);
          if (!bad && max(values[g], -values[g]) <= largest) continue;
          for (int64_t t = 0; t < tokens; ++t) {
            any_bad |= row[t] != 0;
            results[t] = row[t] != 0 ? T(kNaN) : T(0);
          }
        }
      });
  return any_bad;
}

// Returns the sum of grad * weight over a row's tokens. One of weight 0 adds 0, even if it is NaN.
template <class T>
TAILRL_INLINE T weighted_sum(const T* grad, const T* weights, int64_t tokens) {
  Sum<std::is_same_v<T, double>> sum;
  int64_t t = 0;
  for (; t + kLanes <= tokens; t += kLanes) {
    const F64 weight = load_wide(weights + t);
    sum.add(weight != 0 ? load_wide(grad + t) * weight : 0);
  }
  double total = sum_lanes(sum.value())[0];
  for (; t < tokens; ++t) total += weights[t] != 0 ? double{grad[t]} * weights[t] : 0;
  return static_cast<T>(total);
}

}  // namespace

bool broadcast(const Array& advantages, const Array& mask, int64_t rows, int64_t tokens, Output out,
               int threads) {
  bool bad = false;
  auto run = [&](auto* data, Spans& spans) {
    using T = std::remove_pointer_t<decltype(data)>;
    const auto kernel = mask.dtype == DType::kI64 ? broadcast_as<T, int64_t> : broadcast_as<T, T>;
    raise_to(bad, kernel(advantages, mask, rows, tokens, data, spans));
  };
  in_parallel(rows * tokens, threads, [&](Spans& spans) {
    out.wide ? run(static_cast<double*>(out.data), spans)
             : run(static_cast<float*>(out.data), spans);
  });
  return bad;
}

// Writes the gradient in the advantages.
void broadcast_backward(const Array& grad, const Array& mask, int64_t rows, int64_t tokens,
                        Output out, int threads) {
  auto run = [&](auto* results, Spans& spans) {
    Buffer<std::remove_pointer_t<decltype(results)>> grad_buffer, mask_buffer;
    const Groups groups{rows * tokens, rows, tokens, nullptr, nullptr, {}};
    for_each_chunk(groups, spans, [&](const Chunk& chunk) {
      const auto* incoming = read(grad, chunk, grad_buffer);
      const auto* weights = read(mask, chunk, mask_buffer);
      for (int64_t g = 0; g < chunk.groups; ++g) {
        const int64_t first = chunk.bounds[g];
        results[chunk.first_group + g] = weighted_sum(incoming + first, weights + first, tokens);
      }
    });
  };
  in_parallel(rows * tokens, threads, [&](Spans& spans) {
    out.wide ? run(static_cast<double*>(out.data), spans)
             : run(static_cast<float*>(out.data), spans);
  });
}

}  // namespace tailrl::TAILRL_ISA
