// Most trainers repeat each prompt's id, so ids come in runs. Such a batch is one with offsets, as
// soon as no id is known to have two runs.
#include "layouts.h"

#include <functional>

#include "counting.h"
#include "parts.h"

namespace tailrl {
namespace {

// Writes the id and offset of each run that starts in [begin, end), and returns their number.
int64_t mark_runs(const int64_t* ids, int64_t size, int64_t begin, int64_t end, int64_t* run_ids,
                  int64_t* offsets) {
  int64_t count = 0;
  int64_t i = begin;
  auto mark = [&](int64_t at) {
    offsets[count] = at;
    run_ids[count++] = ids[at];
  };
  if (i == 0 && i < end) mark(i++);
  for (; i + 64 <= end; i += 64) {
    for (int line = 0; line < 64; line += 8)
      __builtin_prefetch(ids + std::min(i + 512, size - 64) + line);
    uint64_t starts = 0;
#pragma GCC unroll 64
    for (int bit = 63; bit >= 0; --bit) starts += starts + (ids[i + bit] != ids[i + bit - 1]);
    for (; starts; starts &= starts - 1) mark(i + __builtin_ctzll(starts));
  }
  for (; i < end; ++i) {
    if (ids[i] != ids[i - 1]) mark(i);
  }
  return count;
}

// Returns whether most of the first few ids differ from the one before. That settles it for a batch
// that is shorter than a window.
bool starts_with_short_runs(const int64_t* ids, int64_t size) {
  constexpr int64_t kFirst = 64;
  int64_t changes = 0;
  for (int64_t i = 1; i < std::min(size, kFirst); ++i) changes += ids[i] != ids[i - 1];
  return changes > kFirst / 2;
}

// Returns whether no id occurs twice. Each id sets a bit: its own if the ids are close together,
// and otherwise a hashed one. Only those that share a bit are sorted, so ids that were chosen to
// collide cost one sort and no more.
bool are_distinct(const int64_t* ids, int64_t size, int threads) {
  if (std::adjacent_find(ids, ids + size, std::greater_equal<>()) == ids + size) return true;
  int64_t low = ids[0];
  int64_t high = low;
  for (int64_t i = 1; i < size; ++i) {
    low = std::min(low, ids[i]);
    high = std::max(high, ids[i]);
  }
  const int span_bits = bit_width(static_cast<uint64_t>(high) - low);
  const int bits = std::min(span_bits, bit_width(size - 1) + 4);
  const uint64_t factor = bits == span_bits ? 1 : kGoldenRatio;
  const int shift = bits == span_bits ? 0 : 64 - bits;
  auto bit_of = [=](int64_t id) { return (static_cast<uint64_t>(id) - low) * factor >> shift; };

  std::vector<uint64_t> seen((uint64_t{1} << bits) / 64 + 1);
  // Returns the ids whose bits are set, and with `sets` sets each. They are picked out after every
  // 64, since a store that waited for each read would keep the cache misses from overlapping.
  auto sift = [=, words = seen.data()](int64_t begin, int64_t end, auto sets) {
    std::vector<int64_t> found;
    for (int64_t first = begin; first < end; first += 64) {
      const int64_t count = std::min<int64_t>(end - first, 64);
      uint64_t at[64], hits = 0;
      for (int64_t i = 0; i < count; ++i) {
        at[i] = bit_of(ids[first + i]);
        __builtin_prefetch(words + at[i] / 64);
      }
      for_each_index(at, count, [&](int64_t i, uint64_t bit) {
        hits |= (words[bit / 64] >> bit % 64 & 1) << i;
        if constexpr (sets) words[bit / 64] |= uint64_t{1} << bit % 64;
      });
      for (; hits; hits &= hits - 1) found.push_back(ids[first + __builtin_ctzll(hits)]);
    }
    return found;
  };
  const std::vector<int64_t> repeats = sift(0, size, std::true_type{});
  if (repeats.empty() || bits == span_bits) return repeats.empty();

  // Hashed bits may be shared by chance, so sort the ids that share one.
  std::fill(seen.begin(), seen.end(), 0);
  for (const int64_t id : repeats) seen[bit_of(id) / 64] |= uint64_t{1} << bit_of(id) % 64;
  const Parts parts(size, threads);
  std::vector<std::vector<int64_t>> found(parts.count);
  parts.for_each([&](int64_t part, int64_t begin, int64_t end) {
    found[part] = sift(begin, end, std::false_type{});
  });
  std::vector<int64_t> suspects;
  for (const auto& ids_of_part : found)
    suspects.insert(suspects.end(), ids_of_part.begin(), ids_of_part.end());
  const auto count = static_cast<int64_t>(suspects.size());
  std::vector<int64_t> order(count), offsets(count + 1);
  return sort_by_id(suspects.data(), count, order.data(), offsets.data(), threads) == count;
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

int64_t find_runs(const int64_t* ids, int64_t size, int64_t* run_ids, int64_t* offsets,
                  int threads) {
  if (size < Parts::kWindow && starts_with_short_runs(ids, size)) return -1;
  advise_huge_pages(run_ids, size * sizeof(int64_t));
  advise_huge_pages(offsets, size * sizeof(int64_t));
  const Parts parts(size, threads);
  std::vector<int64_t> counts(parts.count);
  parts.for_each([&](int64_t part, int64_t begin, int64_t end) {
    // Gives up where runs are too short to pay. Windows are the same with any number of threads.
    int64_t count = 0;
    for (int64_t first = begin; first < end && count >= 0; first += Parts::kWindow) {
      const int64_t last = std::min(first + Parts::kWindow, end);
      const int64_t at = begin + count;
      const int64_t runs = mark_runs(ids, size, first, last, run_ids + at, offsets + at);
      count = runs > Parts::kWindow / 8 * 7 ? -1 : count + runs;
    }
    counts[part] = count;
  });
  if (*std::min_element(counts.begin(), counts.end()) < 0) return -1;
  auto begin = [&](int64_t part) { return parts.begin(part); };
  const int64_t runs = close_gaps(run_ids, counts, begin);
  if (!are_distinct(run_ids, runs, threads)) return -1;
  offsets[close_gaps(offsets, counts, begin)] = size;
  return runs;
}

}  // namespace tailrl
