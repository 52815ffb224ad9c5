// Sorting a large batch by id, and reading the rewards in that order, misses the cache twice for
// every rollout. So the rewards are moved instead, in three passes that each stay in cache:
//
// 1. Each tile of the batch is partitioned into buckets by id, in its own stretch of memory.
// 2. Each bucket collects its segment of every tile, puts the rollouts in the order of their ids,
//    runs the kernel, and returns the results to those segments.
// 3. Each tile is put back in order.
//
// Every move is stable, and the buckets depend on the batch alone, so threads change no result.
#include "by_ids.h"

#include <atomic>

#include "counting.h"
#include "layouts.h"
#include "parts.h"

namespace tailrl {
namespace {

using Place = std::uint16_t;  // Within a tile.
constexpr int kTileBits = 16;
constexpr int64_t kTile = int64_t{1} << kTileBits;
constexpr int kBucketSizeBits = 15;
constexpr int kMostBucketBits = 10;  // With more, a segment would be only a few cache lines.
constexpr int64_t kFewestPartitioned = 1 << 18;
constexpr int64_t kLargestBucket = 8;  // Times the mean. Huge groups need every thread.
constexpr int64_t kSamples = 4096;
constexpr int64_t kSegmentsAhead = 8;
constexpr int64_t kIdsAtOnce = 64;
static_assert(kTile - 1 <= UINT16_MAX);

int width_of(DType dtype) {
  constexpr int kWidths[] = {4, 8, 2, 2, 1, 1, 2, 4, 8};
  return kWidths[static_cast<int>(dtype)];
}

// Calls visit with an unsigned integer of `width` bytes, so that any type can be moved.
template <class Visit>
void with_word(int width, Visit visit) {
  if (width == 1) return visit(uint8_t{});
  if (width == 2) return visit(std::uint16_t{});
  if (width == 4) return visit(uint32_t{});
  visit(uint64_t{});
}

template <class T>
T* reserve(Scratch& scratch, int64_t size) {
  return static_cast<T*>(scratch.reserve(size * sizeof(T)));
}

// For ids that lie close together: the low bits are the bucket, and the rest are the key.
struct NearIds {
  using Key = std::uint16_t;
  uint64_t bucket(int64_t id) const { return (id - base) & ((1 << bucket_bits) - 1); }
  uint64_t key(int64_t id) const { return (id - base) >> bucket_bits; }
  bool holds(uint64_t key_bits_seen) const { return key_bits_seen >> key_bits == 0; }

  int bucket_bits, key_bits;
  uint64_t base;
};

// For any ids. The key is a hash that no two ids share, and its high bits are the bucket.
struct FarIds {
  using Key = uint64_t;
  uint64_t bucket(int64_t id) const { return key(id) >> (64 - bucket_bits); }
  uint64_t key(int64_t id) const { return (id ^ static_cast<uint64_t>(id) >> 32) * kGoldenRatio; }
  bool holds(uint64_t) const { return true; }

  int bucket_bits;
};

struct TileScratch {
  Scratch keys, staged;
};

struct BucketScratch {
  Scratch keys, places, counts, offsets, order, columns[3], results;
};

// These write each rollout's place in the order of the keys, and return the bounds of the groups.
Groups group_keys(const NearIds& split, const NearIds::Key* keys, int64_t size, uint32_t* places,
                  BucketScratch& scratch) {
  const int64_t kinds = int64_t{1} << split.key_bits;
  uint32_t* const starts = reserve<uint32_t>(scratch.counts, kinds + 1);
  int64_t* const offsets = reserve<int64_t>(scratch.offsets, kinds + 1);
  counting_places(keys, size, kinds, starts, places);
  int64_t count = offsets[0] = 0;
  for (int64_t key = 0; key < kinds; ++key) {
    offsets[count + 1] = starts[key + 1];
    count += starts[key + 1] != starts[key];
  }
  return {size, count, 0, offsets, nullptr, {}};
}

Groups group_keys(const FarIds&, const FarIds::Key* keys, int64_t size, uint32_t* places,
                  BucketScratch& scratch) {
  int64_t* const order = reserve<int64_t>(scratch.order, size);
  int64_t* const offsets = reserve<int64_t>(scratch.offsets, size + 1);
  const int64_t count = sort_by_id(reinterpret_cast<const int64_t*>(keys), size, order, offsets, 1);
  scatter(order, size, places, [](int64_t i) { return i; });
  return {size, count, 0, offsets, nullptr, {}};
}

// Makes the three passes, with one way to split ids into buckets and keys.
template <class Split>
class Partitioner {
  using Key = typename Split::Key;

 public:
  Partitioner(const BatchByIds& batch, Split split, int threads)
      : batch_(batch),
        split_(split),
        threads_(threads),
        tiles_((batch.size + kTile - 1) / kTile),
        buckets_(int64_t{1} << split.bucket_bits),
        columns_{batch.rewards, batch.grad, batch.mask} {}

  // Pass 1. Returns false if the ids do not suit this split.
  bool partition(const std::vector<int64_t>& sample) {
    sizes_.assign(buckets_, 0);
    for (const int64_t id : sample) ++sizes_[split_.bucket(id)];
    if (!is_even(kSamples)) return false;

    starts_.resize(tiles_ * (buckets_ + 1));
    keys_ = reserve<Key>(key_storage_, batch_.size);
    places_ = reserve<Place>(place_storage_, batch_.size);
    for (int c = 0; c < kColumns; ++c) {
      if (!columns_[c].data) continue;
      const int width = width_of(columns_[c].dtype);
      const bool fits_out = c == 0 && width == out_width();  // Results then replace the rewards.
      bucketed_[c] = fits_out ? batch_.out.data : column_storage_[c].reserve(batch_.size * width);
    }
    std::atomic<bool> holds = true;
    for_each_task<TileScratch>(tiles_, batch_.size, threads_, [&](int64_t tile, auto& scratch) {
      if (holds && !partition_tile(tile, scratch)) holds = false;
    });
    if (!holds) return false;

    sizes_.assign(buckets_, 0);
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      for (int64_t b = 0; b < buckets_; ++b) sizes_[b] += segment(tile, b).size;
    }
    return is_even(batch_.size);
  }

  // Passes 2 and 3. Returns whether a value is bad, or nothing if a group is too large.
  std::optional<bool> run(const PerRollout& kernel) {
    std::atomic<bool> bad = false;
    std::atomic<bool> too_large = false;
    for_each_task<BucketScratch>(buckets_, batch_.size, threads_, [&](int64_t b, auto& scratch) {
      const std::optional<bool> result = sizes_[b] ? run_bucket(b, kernel, scratch) : false;
      if (!result) {
        too_large = true;
      } else if (*result) {
        bad = true;
      }
    });
    if (too_large) return std::nullopt;
    for_each_task(tiles_, batch_.size, threads_, [&](int64_t tile, Scratch& scratch) {
      with_word(out_width(), [&](auto word) { restore_tile<decltype(word)>(tile, scratch); });
    });
    return bad.load();
  }

 private:
  static constexpr int kColumns = 3;

  struct Segment {
    int64_t begin, size;
  };

  int out_width() const { return batch_.out.wide ? 8 : 4; }
  int64_t tile_size(int64_t tile) const { return std::min(kTile, batch_.size - tile * kTile); }

  // Returns whether no bucket is much larger than the mean.
  bool is_even(int64_t total) const {
    const int64_t largest = *std::max_element(sizes_.begin(), sizes_.end());
    return largest <= std::min<int64_t>(kLargestBucket * total / buckets_, INT32_MAX);
  }

  Segment segment(int64_t tile, int64_t bucket) const {
    const uint32_t* start = &starts_[tile * (buckets_ + 1) + bucket];
    return {tile * kTile + start[0], start[1] - start[0]};
  }

  // Moves a tile's keys and columns into buckets. Returns whether its ids all fit the split.
  bool partition_tile(int64_t tile, TileScratch& scratch) {
    const int64_t begin = tile * kTile;
    const int64_t size = tile_size(tile);
    const int64_t* const ids = batch_.ids + begin;
    Key* const keys = reserve<Key>(scratch.keys, kTile);
    Place* const places = places_ + begin;
    const Split split = split_;
    uint64_t bits_seen = 0;
    for (int64_t first = 0; first < size; first += kIdsAtOnce) {
      for (int64_t i = 0; i < kIdsAtOnce; i += 8)
        __builtin_prefetch(ids + std::min(first + 8 * kIdsAtOnce + i, size - 1));
      for (int64_t i = first, end = std::min(first + kIdsAtOnce, size); i < end; ++i) {
        const uint64_t key = split.key(ids[i]);
        bits_seen |= key;
        keys[i] = static_cast<Key>(key);
        places[i] = static_cast<Place>(split.bucket(ids[i]));
      }
    }
    counting_places(places, size, buckets_, &starts_[tile * (buckets_ + 1)], places);
    // Through scratch, since scattered stores are slow where memory is not in cache.
    auto move = [&](const auto* from, int64_t stride, auto* to) {
      auto* const staged = static_cast<decltype(to)>(scratch.staged.reserve(kTile * sizeof *to));
      scatter(places, size, staged, [=](int64_t i) { return from[i * stride]; });
      std::memcpy(to + begin, staged, size * sizeof *to);
    };
    move(keys, 1, keys_);
    for (int c = 0; c < kColumns; ++c) {
      if (!columns_[c].data) continue;
      with_word(width_of(columns_[c].dtype), [&](auto word) {
        using Word = decltype(word);
        const int64_t stride = columns_[c].column_stride;
        const Word* const from = static_cast<const Word*>(columns_[c].data) + begin * stride;
        move(from, stride, static_cast<Word*>(bucketed_[c]));
      });
    }
    return split.holds(bits_seen);
  }

  // Calls visit(the segment in `values`, its size, the rollouts of the segments before it).
  template <class T, class Visit>
  void for_each_segment(int64_t bucket, T* values, Visit visit) const {
    for (int64_t tile = 0, before = 0; tile < tiles_; ++tile) {
      const Segment next = segment(std::min(tile + kSegmentsAhead, tiles_ - 1), bucket);
      for (int64_t i = 0; i < next.size; i += 64 / sizeof(T)) {
        __builtin_prefetch(values + next.begin + i);
      }
      const Segment here = segment(tile, bucket);
      visit(values + here.begin, here.size, before);
      before += here.size;
    }
  }

  // Runs the kernel on one bucket, and returns as `run` does.
  std::optional<bool> run_bucket(int64_t bucket, const PerRollout& kernel,
                                 BucketScratch& scratch) const {
    const int64_t size = sizes_[bucket];

    // Collect the keys, and find the groups.
    Key* const keys = reserve<Key>(scratch.keys, size);
    for_each_segment(bucket, keys_, [&](const Key* from, int64_t count, int64_t before) {
      std::memcpy(keys + before, from, count * sizeof(Key));
    });
    uint32_t* const places = reserve<uint32_t>(scratch.places, size);
    Groups groups = group_keys(split_, keys, size, places, scratch);
    if (!offsets_are_valid(groups.offsets, groups.count, size, batch_.max_group_size)) return {};

    // Collect the columns, in the order of the groups.
    Array sorted[kColumns] = {};
    for (int c = 0; c < kColumns; ++c) {
      if (!columns_[c].data) continue;
      with_word(width_of(columns_[c].dtype), [&](auto word) {
        using Word = decltype(word);
        Word* const to = reserve<Word>(scratch.columns[c], size);
        const auto* const bucketed = static_cast<const Word*>(bucketed_[c]);
        for_each_segment(bucket, bucketed, [&](const Word* from, int64_t count, int64_t before) {
          scatter(places + before, count, to, [=](int64_t i) { return from[i]; });
        });
        sorted[c] = {to, columns_[c].dtype, 1, 1, 1};
      });
    }

    // Run the kernel, and return the results to the segments.
    groups.mask = sorted[2];
    const Output results{scratch.results.reserve(size * out_width()), batch_.out.wide};
    const bool bad = kernel(sorted[0], sorted[1], groups, results, 1);
    with_word(out_width(), [&](auto word) {
      using Word = decltype(word);
      auto* const out = static_cast<Word*>(batch_.out.data);
      for_each_segment(bucket, out, [&](Word* to, int64_t count, int64_t before) {
        gather(places + before, count, static_cast<const Word*>(results.data), to);
      });
    });
    return bad;
  }

  // Puts a tile's results back in the order of the batch.
  template <class Word>
  void restore_tile(int64_t tile, Scratch& scratch) const {
    Word* const out = static_cast<Word*>(batch_.out.data) + tile * kTile;
    Word* const bucketed = reserve<Word>(scratch, kTile);
    std::memcpy(bucketed, out, tile_size(tile) * sizeof(Word));
    gather(places_ + tile * kTile, tile_size(tile), bucketed, out);
  }

  const BatchByIds& batch_;
  const Split split_;
  const int threads_;
  const int64_t tiles_, buckets_;
  const Array columns_[kColumns];

  std::vector<uint32_t> starts_;  // For each tile, the bounds of its segments.
  std::vector<int64_t> sizes_;    // Of the buckets.
  Scratch key_storage_, place_storage_, column_storage_[kColumns];
  Key* keys_ = nullptr;
  Place* places_ = nullptr;
  void* bucketed_[kColumns] = {};
};

// Returns a sample of the ids, from places that follow no period.
std::vector<int64_t> sample_of(const BatchByIds& batch) {
  std::vector<int64_t> sample(kSamples);
  for (int64_t i = 0; i < kSamples; ++i) {
    sample[i] = batch.ids[(FarIds{}.key(i * i * kGoldenRatio) >> 1) % batch.size];
  }
  return sample;
}

// Returns a split for the sample's range, with room for the ids that it has missed, or nothing if
// the ids lie too far apart.
std::optional<NearIds> near_ids(const std::vector<int64_t>& sample, int64_t size, int bucket_bits) {
  const auto [low, high] = std::minmax_element(sample.begin(), sample.end());
  const uint64_t span = static_cast<uint64_t>(*high) - *low;
  const uint64_t margin = span / 32 + 64;
  if (span > static_cast<uint64_t>(size)) return {};
  const int key_bits = std::max(bit_width(span + 2 * margin) - bucket_bits, 0);
  if (key_bits > 16) return {};
  return NearIds{bucket_bits, key_bits, *low - margin};
}

}  // namespace

std::optional<bool> run_by_ids(const BatchByIds& batch, const PerRollout& kernel, int threads) {
  const int64_t size = batch.size;
  Scratch order_storage, offset_storage;
  int64_t* order = reserve<int64_t>(order_storage, size);
  int64_t* const offsets = reserve<int64_t>(offset_storage, size + 1);
  int64_t count = find_runs(batch.ids, size, order, offsets, threads);

  // A large batch whose ids are not in runs is partitioned, if its buckets come out even.
  if (count < 0 && size >= kFewestPartitioned) {
    const int bucket_bits = std::min(bit_width(size - 1) - kBucketSizeBits, kMostBucketBits);
    const std::vector<int64_t> sample = sample_of(batch);
    if (const auto near = near_ids(sample, size, bucket_bits)) {
      if (Partitioner partitioner(batch, *near, threads); partitioner.partition(sample))
        return partitioner.run(kernel);
    }
    Partitioner partitioner(batch, FarIds{bucket_bits}, threads);
    if (partitioner.partition(sample)) return partitioner.run(kernel);
  }

  // Otherwise the kernel reads the batch where it is, through an order if it needs one.
  if (count < 0) {
    count = sort_by_id(batch.ids, size, order, offsets, threads);
  } else {
    order = nullptr;
  }
  const bool is_bounded = batch.max_group_size < size;
  if (is_bounded && !offsets_are_valid(offsets, count, size, batch.max_group_size)) return {};
  const Groups groups{size, count, 0, offsets, order, batch.mask};
  return kernel(batch.rewards, batch.grad, groups, batch.out, threads);
}

}  // namespace tailrl
