// The steps of a counting sort, for baseline and SIMD code alike: they call nothing, and each file
// has its own copy.
//
// Indices are read a batch ahead of the stores that they steer. Where speculative store bypass is
// off, as in most virtual machines, a load waits for the address of every store before it.
#pragma once

#include "arguments.h"

namespace tailrl {
namespace {

// Calls visit(i, indices[i]) for each i, in order.
template <class Index, class Visit>
inline __attribute__((always_inline)) void for_each_index(const Index* indices, int64_t size,
                                                          Visit visit) {
  constexpr int kBatch = 8;
  int64_t i = 0;
  for (; i + kBatch <= size; i += kBatch) {
    int64_t batch[kBatch];
#pragma GCC unroll 8
    for (int j = 0; j < kBatch; ++j) {
      batch[j] = indices[i + j];
      asm volatile("" : "+r"(batch[j]));  // Keeps it in a register, and ahead of the stores.
    }
#pragma GCC unroll 8
    for (int j = 0; j < kBatch; ++j) visit(i + j, batch[j]);
  }
  for (; i < size; ++i) visit(i, indices[i]);
}

// Sets to[places[i]] to value_at(i).
template <class Index, class T, class ValueAt>
void scatter(const Index* places, int64_t size, T* to, ValueAt value_at) {
  for_each_index(places, size, [=](int64_t i, int64_t place) { to[place] = value_at(i); });
}

// Sets to[i] to from[places[i]].
template <class Index, class T>
void gather(const Index* places, int64_t size, const T* from, T* to) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < size; ++i) to[i] = from[places[i]];
}

// Writes each key's place in a stable sort. Keys are below `kinds`, and starts[0..kinds] become the
// bounds of the kinds. `places` may be `keys`.
template <class Key, class Place>
void counting_places(const Key* keys, int64_t size, int64_t kinds, uint32_t* starts,
                     Place* places) {
  __builtin_memset(starts, 0, (kinds + 1) * sizeof *starts);
  uint32_t* const next = starts + 1;
  for_each_index(keys, size, [=](int64_t, int64_t key) { ++next[key]; });
  for (int64_t key = 0, total = 0; key < kinds; ++key) {
    const uint32_t count = next[key];
    next[key] = total;
    total += count;
  }
  for_each_index(keys, size, [=](int64_t i, int64_t key) { places[i] = next[key]++; });
}

}  // namespace
}  // namespace tailrl
