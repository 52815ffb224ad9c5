// Entropy bins. A prompt's bin is the number of edges that its key is above.
#include "access.h"
#include "kernels.h"

namespace tailrl::TAILRL_ISA {
namespace {

constexpr int64_t kFewEdges = 8;

// Writes the bin of each key.
void find_bins(const int64_t* __restrict keys, int64_t size, const int64_t* edges,
               int64_t edge_count, int64_t* __restrict bins) {
  __builtin_memset(bins, 0, size * sizeof(int64_t));
  if (edge_count <= kFewEdges) {
    for (int64_t e = 0; e < edge_count; ++e) {
      for (int64_t i = 0, edge = edges[e]; i < size; ++i) bins[i] += keys[i] > edge;
    }
    return;
  }
  // A binary search, one step for all keys at a time so that the loads overlap.
  for (int64_t left = edge_count + 1; left > 1; left -= left / 2) {
    const int64_t half = left / 2;
    for (int64_t i = 0; i < size; ++i) bins[i] += half * (keys[i] > edges[bins[i] + half - 1]);
  }
}

}  // namespace

// Writes whichever are given: the bins, the bins' sizes (zero on entry), table[bin] per prompt.
void bin(const Array& values, int64_t size, const int64_t* edges, int64_t edge_count, int64_t* bins,
         int64_t* counts, const double* table, Output out, int threads) {
  in_parallel(size, threads, [&](Spans& spans) {
    KeyReader reader;
    Buffer<int64_t> count_buffer;
    int64_t* __restrict local_counts = count_buffer.reserve(edge_count + 1);
    __builtin_memset(local_counts, 0, (edge_count + 1) * sizeof(int64_t));
    for_each_run(spans, [&](const Slots& slots) {
      const int64_t count = slots.size;
      int64_t scratch_bins[kChunk];
      int64_t* found = bins ? bins + slots.begin : scratch_bins;
      find_bins(reader.read(values, slots, nullptr, largest_value(values.dtype)), count, edges,
                edge_count, found);
      if (counts) {
        for (int64_t i = 0; i < count; ++i) ++local_counts[found[i]];
      }
      if (table) {
        double results[kChunk];
        for (int64_t i = 0; i < count; ++i) results[i] = table[found[i]];
        write(results, slots, out);
      }
    });
    for (int64_t b = 0; counts && b <= edge_count; ++b) add_to(counts[b], local_counts[b]);
  });
}

}  // namespace tailrl::TAILRL_ISA
