// The mean probability of each row's kept tokens, in one read.
#include "access.h"
#include "exponential.h"
#include "kernels.h"

namespace tailrl::TAILRL_ISA {
namespace {

// Writes the means of this thread's rows. Returns whether one is NaN.
template <class T>
bool means_as(const Array& log_probs, const Groups& groups, T* out, Spans& spans) {
  Buffer<T> log_buffer, chance_buffer;
  Buffer<uint8_t> mask_buffer;
  const int64_t width = groups.width;
  bool bad = false;
  for_each_chunk(groups, spans, [&](const Chunk& chunk) {
    const T* __restrict logs = read(log_probs, chunk, log_buffer);
    const uint8_t* __restrict keep = read(groups.mask, chunk, mask_buffer);
    T* __restrict chances = chance_buffer.reserve(chunk.size);
    Lookahead next_logs(log_probs, chunk), next_mask(groups.mask, chunk);

    // Each token's probability: NaN for a bad one, and 0 for one that is left out.
    for (int64_t first = 0; first < chunk.size; first += 256) {
      next_logs.advance(256);
      next_mask.advance(256);
      for (int64_t i = first, end = min(first + 256, chunk.size); i < end; ++i) {
        const T x = logs[i];
        const T chance = exp_of<std::is_same_v<T, float> ? 7 : 13>(x);
        const T checked = ((x <= 0) & (x >= -kLargestValue<T>)) ? chance : T(kNaN);
        chances[i] = keep[i] ? checked : 0;
      }
    }

    // Each row's sum, over its count of kept tokens.
    for (int64_t g = 0; g < chunk.groups; ++g) {
      const T* row = chances + g * width;
      Sum<std::is_same_v<T, double>> sum;
      int64_t i = 0;
      int64_t count = 0;
      for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
        sum.add(load_wide(row + i) + load_wide(row + i + kLanes));
      }
      for (; i < width; i += kLanes) sum.add(lane_indices() < width - i ? load_wide(row + i) : 0);
      for (i = 0; i + 8 <= width; i += 8) {  // The product's top byte is the sum of eight flags.
        count += load<uint64_t>(keep + g * width + i) * 0x0101010101010101 >> 56;
      }
      for (; i < width; ++i) count += keep[g * width + i];
      const double mean = sum_lanes(sum.value())[0] / static_cast<double>(max<int64_t>(count, 1));
      out[chunk.first_group + g] = static_cast<T>(mean);
      bad |= mean != mean;
    }
  });
  return bad;
}

}  // namespace

bool mean_probability(const Array& log_probs, const Groups& groups, Output out, int threads) {
  bool bad = false;
  in_parallel(groups.rollouts, threads, [&](Spans& spans) {
    raise_to(bad, out.wide ? means_as(log_probs, groups, static_cast<double*>(out.data), spans)
                           : means_as(log_probs, groups, static_cast<float*>(out.data), spans));
  });
  return bad;
}

}  // namespace tailrl::TAILRL_ISA
