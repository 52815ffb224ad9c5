#include "access.h"

#include "../counting.h"

namespace tailrl::TAILRL_ISA {
namespace {

constexpr int64_t kScatteredAhead = 64;  // Slots, when asking the cache for scattered ones.

struct BFloat16 {
  std::uint16_t bits;
  TAILRL_INLINE operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  std::uint16_t bits;
  TAILRL_INLINE operator float() const {
    const int32_t magnitude = bits & 0x7fff;
    const int32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
    const int32_t subnormal = bit_cast<int32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    const int32_t is_subnormal = -(magnitude < 0x400);
    return bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                           uint32_t{bits} >> 15 << 31);
  }
};

// Calls visit with the array's data as a pointer to its real type.
template <class Visit>
TAILRL_INLINE auto with_type(const Array& array, Visit visit) {
  // clang-format off
  switch (array.dtype) {
    case DType::kF32: return visit(static_cast<const float*>(array.data));
    case DType::kF64: return visit(static_cast<const double*>(array.data));
    case DType::kF16: return visit(static_cast<const Float16*>(array.data));
    case DType::kBF16: return visit(static_cast<const BFloat16*>(array.data));
    case DType::kU8: return visit(static_cast<const uint8_t*>(array.data));
    case DType::kI8: return visit(static_cast<const std::int8_t*>(array.data));
    case DType::kI16: return visit(static_cast<const std::int16_t*>(array.data));
    case DType::kI32: return visit(static_cast<const int32_t*>(array.data));
    case DType::kI64: return visit(static_cast<const int64_t*>(array.data));
  }
  // clang-format on
  __builtin_unreachable();
}

bool is_contiguous(const Array& array, const Slots& slots) {
  return !slots.order && array.column_stride == 1 && array.row_stride == array.columns;
}

template <class From, class To>
void convert(const From* __restrict from, To* __restrict to, int64_t size) {
  for (int64_t i = 0; i < size; ++i) to[i] = static_cast<To>(from[i]);
}

// Converts slots that are strided or have an order.
template <class From, class To>
void gather(const From* data, const Array& array, const Slots& slots, To* __restrict to) {
  const int64_t stride = array.column_stride;
  if (slots.order) {  // Only flat layouts have an order.
    const int64_t* order = slots.order + slots.begin;
    if (slots.is_cached) {
      return for_each_index(order, slots.size, [=](int64_t i, int64_t at) {
        to[i] = static_cast<To>(data[at * stride]);
      });
    }
    for (int64_t i = 0, size = slots.size; i < size; ++i) {
      __builtin_prefetch(data + order[min(i + kScatteredAhead, size - 1)] * stride, 0, 2);
      to[i] = static_cast<To>(data[order[i] * stride]);
    }
    return;
  }
  int64_t row = slots.begin / array.columns;
  int64_t column = slots.begin % array.columns;
  for (int64_t done = 0; done < slots.size; ++row, column = 0) {
    const From* from = data + row * array.row_stride + column * stride;
    const int64_t count = min(array.columns - column, slots.size - done);
    for (int64_t i = 0; i < count; ++i) to[done + i] = static_cast<To>(from[i * stride]);
    done += count;
  }
}

// Writes each slot's value to its position in `out`.
template <class From, class To>
void deliver(const From* values, const Slots& slots, To* out) {
  if (!slots.order) return convert(values, out + slots.begin, slots.size);
  const int64_t* order = slots.order + slots.begin;
  if (slots.is_cached) {
    return scatter(order, slots.size, out, [=](int64_t i) { return static_cast<To>(values[i]); });
  }
  for (int64_t i = 0, size = slots.size; i < size; ++i) {
    __builtin_prefetch(out + order[min(i + kScatteredAhead, size - 1)], 1, 2);
    out[order[i]] = static_cast<To>(values[i]);
  }
}

// Turns values into keys, as KeyReader describes. Returns whether a kept value is bad.
template <class T>
bool to_keys(const T* __restrict values, const uint8_t* __restrict keep, int64_t size, T largest,
             int64_t* __restrict keys) {
  int64_t bad = 0;
  auto convert_all = [&](auto is_kept) {
    for (int64_t i = 0; i < size; ++i) {
      const int64_t good = -int64_t{(values[i] >= 0) & (values[i] <= largest)};
      const int64_t kept = -int64_t{is_kept(i)};
      int64_t key;
      if constexpr (std::is_integral_v<T>) {
        key = values[i];
      } else {
        key = bit_cast<int64_t>(static_cast<double>(values[i])) & INT64_MAX;  // -0 is 0.
      }
      bad |= kept & ~good;
      keys[i] = key | ~(kept & good);
    }
  };
  if (keep) {
    convert_all([&](int64_t i) { return keep[i] != 0; });
  } else {
    convert_all([](int64_t) { return true; });
  }
  return bad != 0;
}

}  // namespace

template <class T>
const T* read(const Array& array, const Slots& slots, Buffer<T>& buffer) {
  if (!array.data) return nullptr;
  return with_type(array, [&](auto* data) -> const T* {
    const bool contiguous = is_contiguous(array, slots);
    if constexpr (std::is_same_v<decltype(data), const T*>) {
      if (contiguous) return data + slots.begin;
    }
    T* values = buffer.reserve(slots.size);
    if (contiguous) {
      convert(data + slots.begin, values, slots.size);
    } else if (slots.size > 0) {
      gather(data, array, slots, values);
    }
    return values;
  });
}
template const float* read(const Array&, const Slots&, Buffer<float>&);
template const double* read(const Array&, const Slots&, Buffer<double>&);
template const int64_t* read(const Array&, const Slots&, Buffer<int64_t>&);
template const uint8_t* read(const Array&, const Slots&, Buffer<uint8_t>&);

template <class T>
void write(const T* values, const Slots& slots, Output out) {
  if (out.wide) {
    deliver(values, slots, static_cast<double*>(out.data));
  } else {
    deliver(values, slots, static_cast<float*>(out.data));
  }
}
template void write(const float*, const Slots&, Output);
template void write(const double*, const Slots&, Output);

void write(const uint8_t* values, const Slots& slots, uint8_t* out) { deliver(values, slots, out); }

const double* WideReader::read(const Array& rewards, const Chunk& chunk, const uint8_t* keep) {
  if (rewards.dtype != DType::kI64) return TAILRL_ISA::read(rewards, chunk, values_);
  const int64_t* integers = TAILRL_ISA::read(rewards, chunk, integers_);
  double* values = values_.reserve(chunk.size);
  pivots_ = pivot_buffer_.reserve(chunk.groups);
  for (int64_t g = 0; g < chunk.groups; ++g) {
    const int64_t begin = chunk.bounds[g];
    const int64_t end = chunk.bounds[g + 1];
    int64_t pivot = INT64_MIN;
    for (int64_t i = begin; i < end; ++i) {
      if (!keep || keep[i]) pivot = max(pivot, integers[i]);
    }
    for (int64_t i = begin; i < end; ++i) {
      values[i] = -static_cast<double>(static_cast<uint64_t>(pivot) - integers[i]);
    }
    pivots_[g] = static_cast<double>(pivot);
  }
  return values;
}

const int64_t* KeyReader::read(const Array& values, const Slots& slots, const uint8_t* keep,
                               double largest) {
  int64_t* keys = keys_.reserve(slots.size);
  if (!is_float(values.dtype)) {
    const int64_t limit = largest < 0x1p63 ? static_cast<int64_t>(largest) : INT64_MAX;
    bad |= to_keys(TAILRL_ISA::read(values, slots, integers_), keep, slots.size, limit, keys);
  } else if (values.dtype == DType::kF64) {
    bad |= to_keys(TAILRL_ISA::read(values, slots, doubles_), keep, slots.size, largest, keys);
  } else {
    const auto limit = static_cast<float>(largest);
    bad |= to_keys(TAILRL_ISA::read(values, slots, floats_), keep, slots.size, limit, keys);
  }
  return keys;
}

Lookahead::Lookahead(const Array& array, const Slots& slots) {
  if (!array.data || !is_contiguous(array, slots) || slots.size > 8 * kChunk) return;
  width_ = with_type(array, [](auto* data) { return sizeof *data; });
  next_ = reinterpret_cast<std::uintptr_t>(array.data) + (slots.begin + slots.size) * width_;
}

Lookahead::Lookahead(Output out, const Slots& slots, bool next) {
  if (slots.order || slots.size > 8 * kChunk) return;
  width_ = out.wide ? sizeof(double) : sizeof(float);
  next_ =
      reinterpret_cast<std::uintptr_t>(out.data) + (slots.begin + (next ? slots.size : 0)) * width_;
}

}  // namespace tailrl::TAILRL_ISA
