// Exact order statistics without a sort. One pass counts keys by their leading bits, which settles
// small integers such as lengths outright. Otherwise a second pass collects the few buckets that
// hold a wanted rank, and those are partitioned.
#include "access.h"
#include "kernels.h"

namespace tailrl::TAILRL_ISA {
namespace {

int bit_width(int64_t x) { return x > 0 ? 64 - __builtin_clzll(x) : 0; }

int64_t* zeros(Buffer<int64_t>& buffer, int64_t size) {
  return static_cast<int64_t*>(__builtin_memset(buffer.reserve(size), 0, size * sizeof(int64_t)));
}

// Calls visit(keys, count) for this thread's values. Returns whether one is bad.
template <class Visit>
bool for_each_keys(const Array& values, const Array& mask, Spans& spans, Visit visit) {
  KeyReader reader;
  Buffer<uint8_t> mask_buffer;
  for_each_run(spans, [&](const Slots& slots) {
    const uint8_t* keep = read(mask, slots, mask_buffer);
    visit(reader.read(values, slots, keep, largest_value(values.dtype)), slots.size);
  });
  return reader.bad;
}

}  // namespace

// Returns the count and the largest of the values' keys, and whether a value is bad.
KeyStats key_stats(const Array& values, int64_t size, int threads) {
  KeyStats result{0, kNoKey, false};
  in_parallel(size, threads, [&](Spans& spans) {
    int64_t kept = 0;
    int64_t largest = kNoKey;
    auto visit = [&](const int64_t* __restrict keys, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        largest = max(largest, keys[i]);
        kept += keys[i] != kNoKey;
      }
    };
    raise_to(result.bad, for_each_keys(values, Array{}, spans, visit));
    raise_to(result.largest, largest);
    add_to(result.count, kept);
  });
  return result;
}

// Writes the key of each rank to `selected`. `ranks` ascend, count from 0 and are below the number
// of keys; no key exceeds `largest`.
void select(const Array& values, const Array& mask, int64_t size, int64_t largest,
            const int64_t* ranks, int64_t rank_count, int64_t* selected, int threads) {
  const int shift = max(0, bit_width(largest) - min(max(bit_width(size) - 2, 1), 16));
  const int64_t buckets = (largest >> shift) + 1;

  // Count the keys of each bucket. Index -1, in these tables, is where kNoKey lands.
  Buffer<int64_t> count_buffer;
  int64_t* const counts = zeros(count_buffer, buckets + 1) + 1;
  in_parallel(size, threads, [&](Spans& spans) {
    Buffer<int64_t> local_buffer;
    int64_t* __restrict local_counts = zeros(local_buffer, buckets + 1) + 1;
    for_each_keys(values, mask, spans, [local_counts, shift](const int64_t* keys, int64_t count) {
      for (int64_t i = 0; i < count; ++i) ++local_counts[keys[i] >> shift];
    });
    for (int64_t b = 0; b < buckets; ++b) {
      if (local_counts[b]) add_to(counts[b], local_counts[b]);
    }
  });

  // Each rank's bucket, and its rank among the keys of all wanted buckets.
  Buffer<int64_t> wanted_buffer, rank_buffer;
  int64_t* const wanted = zeros(wanted_buffer, buckets + 1) + 1;
  int64_t* const candidate_ranks = rank_buffer.reserve(rank_count);
  int64_t candidate_count = 0;
  for (int64_t b = 0, below = 0, r = 0; r < rank_count; below += counts[b++]) {
    for (; r < rank_count && ranks[r] < below + counts[b]; ++r) {
      wanted[b] = 1;
      selected[r] = b;
      candidate_ranks[r] = candidate_count + ranks[r] - below;
    }
    candidate_count += wanted[b] * counts[b];
  }
  if (shift == 0) return;

  // Collect the keys of those buckets, and partition them.
  Buffer<int64_t> candidate_buffer;
  int64_t* const candidates = candidate_buffer.reserve(candidate_count);
  int64_t filled = 0;
  in_parallel(size, threads, [&](Spans& spans) {
    for_each_keys(values, mask, spans, [&, shift](const int64_t* keys, int64_t count) {
      int64_t found[kChunk], n = 0;
      for (int64_t i = 0; i < count; ++i) {
        found[n] = keys[i];
        n += wanted[keys[i] >> shift];
      }
      const int64_t at = __atomic_fetch_add(&filled, n, __ATOMIC_RELAXED);
      __builtin_memcpy(candidates + at, found, n * sizeof(int64_t));
    });
  });
  place_ranks(candidates, candidate_count, candidate_ranks, rank_count);
  for (int64_t r = 0; r < rank_count; ++r) selected[r] = candidates[candidate_ranks[r]];
}

}  // namespace tailrl::TAILRL_ISA
