// Threading for the baseline code that groups ids. The files in simd/ must not include this.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "runtime.h"

namespace tailrl {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;  // A factor that scatters integers evenly.

inline int bit_width(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

// Calls work(task, scratch) for each task, with one scratch per thread.
template <class ThreadScratch = Scratch, class Work>
void for_each_task(int64_t tasks, int64_t size, int threads, Work work) {
  int64_t next = 0;
  auto drain = [&] {
    ThreadScratch scratch;
    for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) {
      work(task, scratch);
    }
  };
  run_team(size, threads, [](void* f, Spans&) { (*static_cast<decltype(drain)*>(f))(); }, &drain);
}

// A batch in nearly equal parts, at most one for each thread. Each starts on a multiple of kWindow.
struct Parts {
  static constexpr int64_t kWindow = 1 << 15;

  Parts(int64_t rollouts, int most)
      : size(rollouts), count(std::clamp<int64_t>(rollouts >> 16, 1, most)), threads(most) {}

  int64_t begin(int64_t part) const {
    return part == count ? size : size * part / count / kWindow * kWindow;
  }

  template <class Work>
  void for_each(Work work) const {
    for_each_task(count, size, threads,
                  [&](int64_t part, Scratch&) { work(part, begin(part), begin(part + 1)); });
  }

  const int64_t size, count;
  const int threads;
};

// Piece i has left counts[i] values from values[begin(i)]. Joins them, and returns their number.
template <class Begin>
int64_t close_gaps(int64_t* values, const std::vector<int64_t>& counts, Begin begin) {
  int64_t total = 0;
  for (std::size_t i = 0; i < counts.size(); total += counts[i++]) {
    if (counts[i] && begin(i) != total) {
      std::memmove(values + total, values + begin(i), counts[i] * sizeof(int64_t));
    }
  }
  return total;
}

}  // namespace tailrl
