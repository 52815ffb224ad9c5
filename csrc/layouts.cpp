// Grouping by id is a most-significant-digit radix sort. One threaded pass cuts the batch into
// buckets that fit in cache; each bucket is then split on the span of its own ids, so sparse ids
// cost about as much as dense ones, and the recursion ends as soon as a bucket is one group.
#include "layouts.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "runtime.h"

namespace tailrl {
namespace {

constexpr int kDigitBits = 11;
constexpr int64_t kInsertionSize = 24;

struct Entry {
  int64_t id;
  int64_t position;
};

using Counts = std::array<int64_t, 1 << kDigitBits>;

int bit_width(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

// The leading bits of an id within [low, high]: fewer bits for fewer entries.
class Digit {
 public:
  Digit(int64_t low, int64_t high, int64_t size)
      : low_(low),
        shift_(std::max(0, bit_width(static_cast<uint64_t>(high) - low_) -
                               std::clamp(bit_width(size) - 2, 1, kDigitBits))),
        buckets((*this)(high) + 1) {}
  int64_t operator()(int64_t id) const { return (static_cast<uint64_t>(id) - low_) >> shift_; }
  bool is_whole_id() const { return shift_ == 0; }

 private:
  uint64_t low_;
  int shift_;

 public:
  const int64_t buckets;
};

void insertion_sort(Entry* entries, int64_t size) {
  for (int64_t i = 1; i < size; ++i) {
    const Entry entry = entries[i];
    int64_t j = i;
    for (; j > 0 && entries[j - 1].id > entry.id; --j) entries[j] = entries[j - 1];
    entries[j] = entry;
  }
}

void sort_bucket(Entry* entries, Entry* spare, int64_t size) {
  if (size <= kInsertionSize) return insertion_sort(entries, size);
  int64_t low = entries[0].id, high = low;
  for (int64_t i = 1; i < size; ++i) {
    low = std::min(low, entries[i].id);
    high = std::max(high, entries[i].id);
  }
  if (low == high) return;
  const Digit digit(low, high, size);
  Counts next;
  std::fill_n(next.begin(), digit.buckets, 0);
  for (int64_t i = 0; i < size; ++i) ++next[digit(entries[i].id)];
  std::exclusive_scan(next.begin(), next.begin() + digit.buckets, next.begin(), int64_t{0});
  for (int64_t i = 0; i < size; ++i) spare[next[digit(entries[i].id)]++] = entries[i];
  std::copy_n(spare, size, entries);
  if (digit.is_whole_id()) return;
  for (int64_t bucket = 0, begin = 0; bucket < digit.buckets; begin = next[bucket++]) {
    sort_bucket(entries + begin, spare, next[bucket] - begin);
  }
}

// Calls work(task, scratch) for each task, with one scratch per thread.
template <class Work>
void for_each_task(int64_t tasks, int64_t size, int threads, Work work) {
  int64_t next = 0;
  auto drain = [&] {
    Scratch scratch;
    for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) {
      work(task, scratch);
    }
  };
  run_team(size, threads, [](void* f, Spans&) { (*static_cast<decltype(drain)*>(f))(); }, &drain);
}

template <class IdAt>
int64_t mark_runs(int64_t size, int64_t* offsets, IdAt id_at) {
  int64_t groups = size > 0;
  offsets[0] = 0;
  for (int64_t i = 1; i < size; ++i) {
    offsets[groups] = i;
    groups += id_at(i) != id_at(i - 1);
  }
  offsets[groups] = size;
  return groups;
}

}  // namespace

bool offsets_are_valid(const int64_t* offsets, int64_t groups, int64_t rollouts,
                       int64_t max_group_size) {
  if (offsets[0] != 0 || offsets[groups] != rollouts) return false;
  for (int64_t g = 0; g < groups; ++g) {
    if (offsets[g + 1] < offsets[g] || offsets[g + 1] - offsets[g] > max_group_size) return false;
  }
  return true;
}

int64_t group_by_id(const int64_t* ids, int64_t size, int64_t* order, int64_t* offsets,
                    int threads) {
  advise_huge_pages(order, size * sizeof(int64_t));
  if (std::is_sorted(ids, ids + size)) {
    std::iota(order, order + size, int64_t{0});
    return mark_runs(size, offsets, [&](int64_t i) { return ids[i]; });
  }

  const int64_t parts = std::clamp<int64_t>(size >> 16, 1, threads);
  auto for_each_id = [&](auto start) {
    for_each_task(parts, size, threads, [&](int64_t part, Scratch&) {
      start(part, size * part / parts, size * (part + 1) / parts);
    });
  };
  std::vector<int64_t> lows(parts), highs(parts);
  for_each_id([&](int64_t part, int64_t begin, int64_t end) {
    int64_t low = ids[begin], high = low;
    for (int64_t i = begin; i < end; ++i) {
      low = std::min(low, ids[i]);
      high = std::max(high, ids[i]);
    }
    lows[part] = low;
    highs[part] = high;
  });
  const Digit digit(*std::min_element(lows.begin(), lows.end()),
                    *std::max_element(highs.begin(), highs.end()), size);

  std::vector<Counts> next(parts, Counts{});
  for_each_id([&](int64_t part, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++next[part][digit(ids[i])];
  });
  int64_t placed = 0;
  for (int64_t bucket = 0; bucket < digit.buckets; ++bucket) {
    for (Counts& counts : next) {
      placed += counts[bucket];
      counts[bucket] = placed - counts[bucket];
    }
  }
  Scratch storage;
  auto* entries = static_cast<Entry*>(storage.reserve(size * sizeof(Entry)));
  for_each_id([&](int64_t part, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) entries[next[part][digit(ids[i])]++] = {ids[i], i};
  });

  const Counts& ends = next.back();
  for_each_task(digit.buckets, size, threads, [&](int64_t bucket, Scratch& spare) {
    const int64_t begin = bucket ? ends[bucket - 1] : 0, count = ends[bucket] - begin;
    sort_bucket(entries + begin, static_cast<Entry*>(spare.reserve(count * sizeof(Entry))), count);
    for (int64_t i = begin; i < begin + count; ++i) order[i] = entries[i].position;
  });
  return mark_runs(size, offsets, [&](int64_t i) { return entries[i].id; });
}

}  // namespace tailrl
