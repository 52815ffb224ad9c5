// Reading and writing slots. Types, strides, masks and orders end here: the kernels see contiguous
// runs of the one type that they compute in.
#pragma once

#include "chunks.h"

namespace tailrl::TAILRL_ISA {

template <class T>
constexpr T kLargestValue =
    std::is_same_v<T, float> ? T(TAILRL_LARGEST_FLOAT32) : T(TAILRL_LARGEST_FLOAT64);
constexpr double kNaN = __builtin_nan("");

inline bool is_float(DType dtype) { return dtype <= DType::kBF16; }

// True when float32 holds every value of the type.
inline bool fits_float32(DType dtype) {
  return dtype != DType::kF64 && dtype != DType::kI32 && dtype != DType::kI64;
}

inline double largest_value(DType dtype) {
  return dtype == DType::kF64 ? kLargestValue<double> : kLargestValue<float>;
}

// Each of these is defined in access.cpp for the types that the kernels use.

// The slots as T: in place where they are stored that way, otherwise converted into `buffer`.
// Null for an absent array.
template <class T>
const T* read(const Array& array, const Slots& slots, Buffer<T>& buffer);

// Delivers one result per slot.
template <class T>
void write(const T* values, const Slots& slots, Output out);
void write(const uint8_t* values, const Slots& slots, uint8_t* out);

// Reads rewards as float64. Since float64 cannot hold every int64, those come relative to their
// group's largest, which is kept as the group's pivot.
class WideReader {
 public:
  const double* read(const Array& rewards, const Chunk& chunk, const uint8_t* keep);
  double pivot(int64_t group) const { return pivots_ ? pivots_[group] : 0; }

 private:
  Buffer<double> values_, pivot_buffer_;
  Buffer<int64_t> integers_;
  double* pivots_ = nullptr;
};

// Reads non-negative values as keys (see KeyStats). A rollout that is masked out gets kNoKey, and
// so does a value outside [0, largest], which also sets `bad`.
class KeyReader {
 public:
  const int64_t* read(const Array& values, const Slots& slots, const uint8_t* keep, double largest);
  bool bad = false;

 private:
  Buffer<int64_t> keys_, integers_;
  Buffer<float> floats_;
  Buffer<double> doubles_;
};

// Asks the cache for the slots that follow a chunk, a few lines at a time, so that memory is busy
// while the chunk is being sorted.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Array& array, const Slots& slots);
  // For the chunk's own results or, where those are written at once, for the next chunk's.
  Lookahead(Output out, const Slots& slots, bool next);
  TAILRL_INLINE void advance(int64_t slots) {
    const std::uintptr_t end = next_ + slots * width_;
    for (std::uintptr_t at = next_; at < end; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    }
    next_ = end;
  }
  std::uintptr_t address_or(const void* other) const {
    return width_ ? next_ : reinterpret_cast<std::uintptr_t>(other);
  }

 private:
  std::uintptr_t next_ = 0;  // Not a pointer, because it runs past the end of the array.
  int64_t width_ = 0;
};

// Gives NaN to the kept rollouts of group g.
template <class T>
void poison(T* results, const Chunk& chunk, int64_t g, const uint8_t* keep) {
  for (int64_t i = chunk.bounds[g]; i < chunk.bounds[g + 1]; ++i) {
    results[i] = !keep || keep[i] ? T(kNaN) : T(0);
  }
}

}  // namespace tailrl::TAILRL_ISA
