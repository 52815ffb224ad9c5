// The walk that every kernel shares: threads claim spans of the batch and cut them into chunks that
// stay in the first-level cache. A chunk holds whole groups, so no result depends on the threads.
#pragma once

#include "../runtime.h"
#include "vector.h"

namespace tailrl::TAILRL_ISA {

constexpr int64_t kChunk = 2048;
constexpr int64_t kMostCached = 1 << 15;

// Scratch for T. Vector loads and stores may run a little past the size that was asked for.
template <class T>
class Buffer {
 public:
  TAILRL_INLINE T* reserve(int64_t size) {
    if (size > size_) data_ = static_cast<T*>(bytes_.reserve((size_ = size) * sizeof(T) + kSlack));
    return data_;
  }
  void release() {
    bytes_.release();
    size_ = -1;
  }

 private:
  static constexpr int kSlack = 64;
  Scratch bytes_;
  T* data_ = nullptr;
  int64_t size_ = -1;
};

// Slots [begin, begin + size), which are the positions order[begin...] where there is an order.
struct Slots {
  int64_t begin;
  int64_t size;
  const int64_t* order;
  bool is_cached = false;  // The whole batch fits the cache, so nothing is worth fetching ahead.
};

// Group `first_group + g` has the chunk's slots [bounds[g], bounds[g + 1]).
struct Chunk : Slots {
  int64_t first_group;
  int64_t groups;
  const int64_t* bounds;
};

// Calls work(spans) on each thread. The threads claim spans of [0, size) from it.
template <class Work>
void in_parallel(int64_t size, int threads, Work work) {
  run_team(size, threads, [](void* f, Spans& spans) { (*static_cast<Work*>(f))(spans); }, &work);
}

// Sets `shared` to the larger of the two, atomically.
template <class T>
void raise_to(T& shared, T value) {
  T seen = __atomic_load_n(&shared, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(&shared, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}

inline void add_to(int64_t& shared, int64_t value) {
  __atomic_fetch_add(&shared, value, __ATOMIC_RELAXED);
}

// Calls visit(slots) for this thread's slots, up to kChunk at a time and whatever their groups.
template <class Visit>
void for_each_run(Spans& spans, Visit visit) {
  for (int64_t begin, end; spans.claim(begin, end);) {
    for (; begin < end; begin += kChunk) visit(Slots{begin, min(kChunk, end - begin), nullptr});
  }
}

inline int64_t group_start(const Groups& groups, int64_t g) {
  return groups.offsets ? groups.offsets[g] : g * groups.width;
}

// Returns the first group that starts at `slot` or later.
inline int64_t first_group_from(const Groups& groups, int64_t slot) {
  int64_t low = 0;
  int64_t high = groups.count;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (group_start(groups, middle) < slot) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Calls visit(chunk) for this thread's groups. A span owns the groups that start in it. A group
// larger than `Capacity` is a chunk of its own.
template <int64_t Capacity = kChunk, class Visit>
void for_each_chunk(const Groups& groups, Spans& spans, Visit visit) {
  int64_t bounds[Capacity + 1];
  int64_t dense_groups = 0;
  if (!groups.offsets) {
    const int64_t fit = Capacity / max<int64_t>(groups.width, 1);
    const int64_t tile = fit >= kWords ? kWords : fit >= kLanes ? kLanes : 1;
    dense_groups = min(groups.count, max<int64_t>(fit - fit % tile, 1));
    for (int64_t g = 0; g <= dense_groups; ++g) bounds[g] = g * groups.width;
  }
  for (int64_t begin, end; spans.claim(begin, end);) {
    const int64_t last = end == groups.rollouts ? groups.count : first_group_from(groups, end);
    for (int64_t first = first_group_from(groups, begin), count; first < last; first += count) {
      const int64_t start = group_start(groups, first);
      if (groups.offsets) {
        const int64_t most = min(last - first, Capacity);
        const int64_t* ends = groups.offsets + first + 1;
        bounds[0] = 0;
        count = 0;
        do {
          bounds[count + 1] = ends[count] - start;
        } while (++count < most && ends[count] - start <= Capacity);
      } else {
        count = min(last - first, dense_groups);
      }
      visit(Chunk{{start, bounds[count], groups.order, groups.rollouts <= kMostCached},
                  first,
                  count,
                  bounds});
    }
  }
}

}  // namespace tailrl::TAILRL_ISA
