// A chunk as the rank kernels see it: its rewards, its mask, where its results go, and its groups
// lined up by size.
#pragma once

#include "input.h"

namespace tailrl::TAILRL_ISA {

// The largest group that keeps to one lane, and a chunk that holds a tile of those.
constexpr int64_t kLargestInLane = 256;
constexpr int64_t kRankChunk = 2 * kChunk;
constexpr int64_t kHugeGroup = 1 << 21;  // Beyond this, memory matters more than reusing it.

struct RankJob {
  const Array& rewards;
  const Array& grad;
  const Groups& groups;
  const RankOptions& options;
  Output out;
};

template <class Row>
class RankChunk : public Chunk {
  using Value = typename Row::Value;

 public:
  explicit RankChunk(const RankJob& job) : job_(job) {}

  // Reads the next chunk. `values` and `keep` may then be the caller's own arrays, with nothing
  // readable after them.
  void load(const Chunk& chunk) {
    static_cast<Chunk&>(*this) = chunk;
    keep = read(job_.groups.mask, chunk, mask_buffer_);
    copy_ = value_buffer_.reserve(size + kLargestInLane);
    values = read_rewards();
    is_encoded_ = has_bad_value = false;
  }

  int64_t size_of(int64_t g) const { return bounds[g + 1] - bounds[g]; }

  // Turns `values` into codes, which may be read kLargestInLane past their end. Where no reward is
  // bad or masked, they are their own codes.
  void encode() {
    if (is_encoded_) return;
    is_encoded_ = true;
    const auto limit = bit_cast<Bits>(kLargestValue<Value>);
    const Value* const from = values;
    const int64_t count = size;
    Bits largest = 0;
    if (!keep && has_slack()) {
      for (int64_t i = 0; i < count; ++i) largest = max(largest, magnitude(from[i]));
      if (largest <= limit) return;
    }
    auto copy = [&, to = copy_](auto is_kept) {
#pragma omp simd reduction(max : largest)
      for (int64_t i = 0; i < count; ++i) {
        const Value value = from[i];
        const Bits kept = -Bits{is_kept(i)};
        const Bits good = -Bits{magnitude(value) <= limit};
        largest = max<Bits>(largest, magnitude(value) & kept);
        to[i] = kept & good ? value : Row::kLeftOut;
      }
    };
    if (const uint8_t* const mask = keep) {
      copy([=](int64_t i) { return mask[i] != 0; });
    } else {
      copy([](int64_t) { return true; });
    }
    values = copy_;
    has_bad_value |= largest > limit;
  }

  // Returns the rewards and the mask in arrays that a kernel may read past the chunk's end.
  Input padded_input() {
    if (!has_slack()) encode();
    if (keep && begin + size + kWords > job_.groups.rollouts) {
      keep = static_cast<uint8_t*>(__builtin_memmove(mask_buffer_.reserve(size), keep, size));
    }
    return {values, keep};
  }

  // Sends the results straight to the output.
  void write_in_place() { aim_at(static_cast<Value*>(job_.out.data) + begin, true); }

  // Sends them to scratch that has a spare place at either end. A large group is alone in its
  // chunk, and its codes are spent once they are sort keys.
  void write_to_scratch() {
    const bool reuses_codes = size > kRankChunk && !has_bad_value;
    aim_at((reuses_codes ? value_buffer_ : result_buffer_).reserve(size + 1) + 1, false);
  }

  void write_nothing() { aim_at(nullptr, false); }

  // Copies the results to the output, unless they were written there.
  void deliver() const {
    if (results && !is_in_place_) write(results, *this, job_.out);
  }

  bool is_bad(int64_t slot) const {
    return has_bad_value && magnitude(values[slot]) > bit_cast<Bits>(kLargestValue<Value>);
  }

  const Value* values = nullptr;
  const uint8_t* keep = nullptr;
  double* fine_parts = nullptr;  // Of int64 rewards, indexed by slot from 1.
  Value* results = nullptr;
  Prefetcher<Value> prefetcher;
  bool has_bad_value = false;

 private:
  using Bits = std::conditional_t<Row::kWide, int64_t, int32_t>;

  static TAILRL_INLINE Bits magnitude(Value x) {
    return bit_cast<Bits>(x) & ~bit_cast<Bits>(Value(-0.0));
  }

  // Returns whether `values` may be read kLargestInLane past the chunk's end.
  bool has_slack() const {
    return values == copy_ || begin + size + kLargestInLane <= job_.groups.rollouts;
  }

  // Returns the chunk's rewards. An int64 is split as WideRow describes.
  const Value* read_rewards() {
    if constexpr (Row::kWide) {
      if (job_.rewards.dtype == DType::kI64) {
        const int64_t* integers = read(job_.rewards, *this, integer_buffer_);
        fine_parts = fine_buffer_.reserve(size + 1);
        fine_parts[0] = 0;
        for (int64_t i = 0; i < size; ++i) {
          copy_[i] = static_cast<double>(integers[i] & -Row::kFineRange);
          fine_parts[i + 1] = static_cast<double>(integers[i] & (Row::kFineRange - 1));
        }
        return copy_;
      }
    }
    return read(job_.rewards, *this, value_buffer_);
  }

  // Sets where the results go, and starts fetching the next chunk.
  void aim_at(Value* to, bool is_in_place) {
    results = to;
    is_in_place_ = is_in_place;
    prefetcher = {Lookahead(job_.rewards, *this), Lookahead(job_.groups.mask, *this),
                  to ? Lookahead(job_.out, *this, is_in_place) : Lookahead(), copy_};
  }

  const RankJob& job_;
  Value* copy_ = nullptr;
  bool is_encoded_ = false;
  bool is_in_place_ = false;
  Buffer<Value> value_buffer_, result_buffer_;
  Buffer<uint8_t> mask_buffer_;
  Buffer<double> fine_buffer_;
  Buffer<int64_t> integer_buffer_;
};

// A chunk's groups in a stable order of size, in steps of 4, so that a tile is not much taller than
// its groups. All that are larger than kLargestInLane count as equal.
class BySize {
 public:
  explicit BySize(const Chunk& chunk) {
    const int64_t count = chunk.groups;
    const int64_t* const bounds = chunk.bounds;
    uint8_t steps[kRankChunk];
    std::int16_t places[kRankChunk];
    for (int64_t g = 0; g < count; ++g) steps[g] = min((bounds[g + 1] - bounds[g] + 3) >> 2, kLast);
    for (int64_t g = 0; g < count; ++g) places[g] = starts_[steps[g] + 1]++;
    for (int64_t step = 0; step < kLast; ++step) starts_[step + 1] += starts_[step];
    for (int64_t g = 0; g < count; ++g) places[g] += starts_[steps[g]];
    for (int64_t g = 0; g < count; ++g) groups_[places[g]] = static_cast<std::int16_t>(g);
  }

  int64_t operator[](int64_t place) const { return groups_[place]; }

  // How many groups have at most `size` slots, which is a multiple of 4.
  int64_t up_to(int64_t size) const { return starts_[size / 4 + 1]; }

 private:
  static constexpr int64_t kLast = kLargestInLane / 4 + 1;
  int32_t starts_[kLast + 2] = {};
  std::int16_t groups_[kRankChunk];
};

}  // namespace tailrl::TAILRL_ISA
