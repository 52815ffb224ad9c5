// A most-significant-digit radix sort. One threaded pass cuts the batch into buckets that fit in
// cache; each bucket is then split on the span of its own ids, so sparse ids cost about as much as
// dense ones, and the recursion ends as soon as a bucket is one group.
#include <array>
#include <numeric>

#include "counting.h"
#include "layouts.h"
#include "parts.h"

namespace tailrl {
namespace {

constexpr int kDigitBits = 11;
constexpr int kFirstDigitBits = 10;
constexpr int64_t kInsertionSize = 24;
constexpr int64_t kMostCounted = 1 << 16;  // A batch that fits the cache.

// The id is relative to the batch's lowest. With 32-bit words, entries lie where the order will.
template <class Word>
struct __attribute__((may_alias)) Entry {
  Word id;
  Word position;
};

using Counts = std::array<int64_t, 1 << kDigitBits>;

// The leading bits of an id within [low, high]: fewer bits for fewer entries.
struct Digit {
  Digit(uint64_t lowest, uint64_t highest, int64_t size, int most_bits)
      : low(lowest),
        shift(
            std::max(0, bit_width(highest - low) - std::clamp(bit_width(size) - 2, 1, most_bits))),
        buckets((*this)(highest) + 1) {}
  int64_t operator()(uint64_t id) const { return (id - low) >> shift; }

  const uint64_t low;
  const int shift;
  const int64_t buckets;
};

template <class Word>
void insertion_sort(Entry<Word>* entries, int64_t size) {
  for (int64_t i = 1; i < size; ++i) {
    const Entry<Word> entry = entries[i];
    int64_t j = i;
    for (; j > 0 && entries[j - 1].id > entry.id; --j) entries[j] = entries[j - 1];
    entries[j] = entry;
  }
}

// Sorts a bucket, and appends the start of each of its groups, from `first`, to `starts`.
template <class Word>
int64_t* sort_bucket(Entry<Word>* entries, Entry<Word>* spare, int64_t size, int64_t first,
                     int64_t* starts) {
  if (size <= kInsertionSize) {
    insertion_sort(entries, size);
    for (int64_t i = 0; i < size; ++i) {
      *starts = first + i;
      starts += i == 0 || entries[i].id != entries[i - 1].id;
    }
    return starts;
  }
  Word low = entries[0].id;
  Word high = low;
  for (int64_t i = 1; i < size; ++i) {
    low = std::min(low, entries[i].id);
    high = std::max(high, entries[i].id);
  }
  if (low == high) {
    *starts = first;
    return starts + 1;
  }
  const Digit digit(low, high, size, kDigitBits);
  Counts next;
  std::fill_n(next.begin(), digit.buckets, 0);
  for (int64_t i = 0; i < size; ++i) ++next[digit(entries[i].id)];
  std::exclusive_scan(next.begin(), next.begin() + digit.buckets, next.begin(), int64_t{0});
  for (int64_t i = 0; i < size; ++i) spare[next[digit(entries[i].id)]++] = entries[i];
  std::memcpy(entries, spare, size * sizeof *spare);
  for (int64_t bucket = 0, begin = 0; bucket < digit.buckets; begin = next[bucket++]) {
    if (next[bucket] == begin) continue;
    if (digit.shift == 0) {
      *starts++ = first + begin;
    } else {
      starts = sort_bucket(entries + begin, spare, next[bucket] - begin, first + begin, starts);
    }
  }
  return starts;
}

// Copies ids [begin, end) into the buckets of their first digit. Entries wait in a short queue per
// bucket. Written one by one, the heads of equal buckets would compete for the same few sets of the
// cache.
template <class Word>
void partition(const int64_t* ids, int64_t begin, int64_t end, const Digit digit, Counts& next,
               Entry<Word>* entries) {
  constexpr int kQueue = 32;
  Scratch storage;
  auto* queues =
      static_cast<Entry<Word>*>(storage.reserve(digit.buckets * kQueue * sizeof *entries));
  uint32_t queued[1 << kFirstDigitBits] = {};  // Modulo kQueue, those that wait.
  auto flush = [&](int64_t bucket, int count) {
    std::memcpy(entries + next[bucket], queues + bucket * kQueue, count * sizeof *entries);
    next[bucket] += count;
  };
  for (int64_t i = begin; i < end; ++i) {
    const int64_t bucket = digit(ids[i]);
    const int64_t place = queued[bucket]++ % kQueue;
    queues[bucket * kQueue + place] = {static_cast<Word>(ids[i] - digit.low), static_cast<Word>(i)};
    if (place == kQueue - 1) flush(bucket, kQueue);
  }
  for (int64_t bucket = 0; bucket < digit.buckets; ++bucket) flush(bucket, queued[bucket] % kQueue);
}

// Writes the order of the ids and the bounds of their groups. Returns the number of groups.
template <class Word>
int64_t sort_entries(const int64_t* ids, const Parts& parts, const Digit digit, void* storage,
                     int64_t* order, int64_t* offsets) {
  // Find where each part writes in each bucket, and partition.
  std::vector<Counts> next(parts.count, Counts{});
  parts.for_each([&](int64_t part, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++next[part][digit(ids[i])];
  });
  for (int64_t bucket = 0, placed = 0; bucket < digit.buckets; ++bucket) {
    for (Counts& counts : next) {
      placed += counts[bucket];
      counts[bucket] = placed - counts[bucket];
    }
  }
  auto* const entries = static_cast<Entry<Word>*>(storage);
  parts.for_each([&](int64_t part, int64_t begin, int64_t end) {
    partition(ids, begin, end, digit, next[part], entries);
  });

  // Sort each bucket by itself.
  auto begin_of = [&](int64_t bucket) { return bucket ? next.back()[bucket - 1] : 0; };
  std::vector<int64_t> groups(digit.buckets);
  for_each_task(digit.buckets, parts.size, parts.threads, [&](int64_t bucket, Scratch& scratch) {
    const int64_t begin = begin_of(bucket);
    const int64_t size = begin_of(bucket + 1) - begin;
    auto* spare = static_cast<Entry<Word>*>(scratch.reserve(size * sizeof *entries));
    int64_t* const starts = offsets + begin;
    groups[bucket] = sort_bucket(entries + begin, spare, size, begin, starts) - starts;
    for (int64_t i = begin; i < begin + size; ++i) order[i] = entries[i].position;
  });
  const int64_t count = close_gaps(offsets, groups, begin_of);
  offsets[count] = parts.size;
  return count;
}

// Does the same for a small batch whose ids are `low` to `low + span`, with a counter for each id.
int64_t count_and_place(const int64_t* ids, int64_t size, uint64_t low, uint64_t span,
                        int64_t* order, int64_t* offsets) {
  Scratch storage;
  auto* const places =
      static_cast<uint32_t*>(storage.reserve((size + span + 1) * sizeof(uint32_t)));
  uint32_t* const counters = places + size;
  std::fill_n(counters, span + 1, 0);
  for_each_index(ids, size, [=](int64_t i, uint64_t id) { places[i] = counters[id - low]++; });
  int64_t count = 0;
  for (uint32_t id = 0, total = 0; id <= span; ++id) {
    const uint32_t members = counters[id];
    offsets[count] = counters[id] = total;
    count += members > 0;
    total += members;
  }
  offsets[count] = size;
  for_each_index(ids, size, [=](int64_t i, uint64_t id) { places[i] += counters[id - low]; });
  scatter(places, size, order, [](int64_t i) { return i; });
  return count;
}

// Returns a span for count_and_place, from the bits in which ids differ from the first. That is
// several times quicker than finding the lowest and the highest.
uint64_t aligned_span(const int64_t* ids, int64_t size) {
  uint64_t differing = 0;
  for (int64_t i = 0; i < size; ++i) differing |= ids[i] ^ ids[0];
  return differing ? ~uint64_t{0} >> __builtin_clzll(differing) : 0;
}

}  // namespace

int64_t sort_by_id(const int64_t* ids, int64_t size, int64_t* order, int64_t* offsets,
                   int threads) {
  if (size == 0) return offsets[0] = 0;
  const uint64_t widest_counted = size <= kMostCounted ? 4 * size : 0;
  if (const uint64_t span = widest_counted ? aligned_span(ids, size) : 1; span <= widest_counted) {
    return count_and_place(ids, size, ids[0] & ~span, span, order, offsets);
  }
  advise_huge_pages(order, size * sizeof(int64_t));
  const Parts parts(size, threads);
  std::vector<int64_t> lows(parts.count), highs(parts.count);
  parts.for_each([&](int64_t part, int64_t begin, int64_t end) {
    int64_t low = ids[begin];
    int64_t high = low;
    for (int64_t i = begin; i < end; ++i) {
      low = std::min(low, ids[i]);
      high = std::max(high, ids[i]);
    }
    lows[part] = low;
    highs[part] = high;
  });
  const uint64_t low = *std::min_element(lows.begin(), lows.end());
  const uint64_t high = *std::max_element(highs.begin(), highs.end());
  if (widest_counted && high - low <= widest_counted) {
    return count_and_place(ids, size, low, high - low, order, offsets);
  }
  const Digit digit(low, high, size, kFirstDigitBits);
  if (((high - low) | size) <= UINT32_MAX) {
    return sort_entries<uint32_t>(ids, parts, digit, order, order, offsets);
  }
  Scratch storage;
  void* const entries = storage.reserve(size * sizeof(Entry<uint64_t>));
  return sort_entries<uint64_t>(ids, parts, digit, entries, order, offsets);
}

}  // namespace tailrl
