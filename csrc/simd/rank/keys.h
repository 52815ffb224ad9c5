// The two kinds of sort key. Both hold a reward and its slot, counted from 1 within the chunk;
// slot 0 takes the results of padding. Rollouts that are left out sort after all rewards, and
// padding after those. Both are finite, so a weight of zero silences them.
//
// Keys are made from codes: the rewards themselves, with kLeftOut for those that are masked or bad.
#pragma once

#include "../access.h"
#include "../transpose.h"

namespace tailrl::TAILRL_ISA {

struct HighWords {
  static constexpr int source(int lane) { return 2 * lane + 1; }
};

template <int Odd>
struct Alternate {
  static constexpr int source(int word) { return word / 2 * 2 + Odd + word % 2 * kWords; }
};

// For rewards that fit float32: the reward's bits above the slot's, read as one float64. Floats of
// either width order by sign and then by magnitude bits, so a single min and max sort the pair.
struct PackedRow {
  using Value = float;
  static constexpr bool kWide = false;
  static constexpr int kWidth = kLanes;
  static constexpr float kLeftOut = 0x1p124f;
  static constexpr float kPadding = 0x1p126f;

  F64 key;

  // A reward's part of its key.
  template <class Floats>
  static TAILRL_INLINE auto high_word(Floats rewards) {
    using Bits =
        std::conditional_t<std::is_same_v<Floats, float>, uint32_t, Vector<uint32_t, kWords>>;
    return bit_cast<Bits>(rewards + 0.0f) + kBias;  // -0 becomes 0.
  }

  static TAILRL_INLINE PackedRow padding() {
    return {bit_cast<F64>(I64{} + (int64_t{high_word(kPadding)} << 32))};
  }

  // One lane's key.
  template <bool Stable>
  static TAILRL_INLINE uint64_t bits(float code, uint32_t slot) {
    const uint32_t high = high_word(code);
    return uint64_t{high} << 32 | (slot ^ (Stable ? -(high >> 31) : 0));
  }

  // Loads one group per lane, four rows at a time. Each 128-bit block takes four codes from each of
  // two groups, so the transposition is two rounds of in-block interleaving.
  template <bool Stable>
  static TAILRL_INLINE void load_groups(const float* codes, const int32_t* begin,
                                        const int32_t* end, PackedRow* rows, int64_t count) {
    auto of_group = [](int word) { return word / 4 * 2 + word % 2; };
    Words slots = build<Words>([&](int w) { return begin[of_group(w)]; }) +
                  build<Words>([](int w) { return w / 2 % 2 + 1; });
    const Words last = build<Words>([&](int w) { return end[of_group(w)]; });
    for (int64_t r = 0; r < count; r += 4) {
      const Words even = load_blocks<2>(codes + r, begin);
      const Words odd = load_blocks<2>(codes + r, begin + 1);
      pack<Stable>(interleave<0>(even, odd), slots, slots > last, rows + r);
      slots += 2;
      pack<Stable>(interleave<1>(even, odd), slots, slots > last, rows + r + 2);
      slots += 2;
    }
  }

  // Loads one group over all lanes, in any order.
  template <bool Stable>
  static TAILRL_INLINE void load_group(const float* codes, int64_t begin, int64_t end,
                                       PackedRow* rows, int64_t count) {
    const Words words = word_indices();
    for (int64_t r = 0, at = begin; r < count; r += 2, at += kWords) {
      const auto left = static_cast<int32_t>(end - at);
      pack<Stable>(load<Words>(codes + min(at, end)), words + static_cast<int32_t>(at + 1),
                   words >= left, rows + r);
    }
  }

  // The even lanes make one row, and the odd lanes another.
  template <bool Stable>
  static TAILRL_INLINE void pack_alternately(F32 codes, Words slots, Words is_padding,
                                             PackedRow& even, PackedRow& odd) {
    Words high = bit_cast<Words>(codes);
    complete<Stable>(high, slots, is_padding);
    even.key = bit_cast<F64>(shuffle<Alternate<0>, kWords>(slots, high));
    odd.key = bit_cast<F64>(shuffle<Alternate<1>, kWords>(slots, high));
  }

  // The reverse, for stable keys. Returns the slots.
  static TAILRL_INLINE Words unpack_alternately(PackedRow even, PackedRow odd, F32& codes) {
    const auto a = bit_cast<Words>(even.key);
    const auto b = bit_cast<Words>(odd.key);
    const Words high = shuffle<Alternate<1>, kWords>(a, b);
    codes = bit_cast<F32>(bit_cast<Vector<uint32_t, kWords>>(high) - kBias);
    return shuffle<Alternate<0>, kWords>(a, b) ^ (high >> 31);
  }

  TAILRL_INLINE F64 value() const {
    const auto words = bit_cast<Words>(key);
    const auto floats = bit_cast<Vector<float>>(shuffle<HighWords, kLanes>(words, words) - kBias);
    return build<F64>([&](int lane) { return static_cast<double>(floats[lane]); });
  }
  TAILRL_INLINE F64 coarse() const { return value(); }
  TAILRL_INLINE F64 fine() const { return F64{}; }
  TAILRL_INLINE double value(int lane) const { return bit_cast<float>(word(2 * lane + 1) - kBias); }
  TAILRL_INLINE auto is_kept() const {
    return key < bit_cast<double>(int64_t{high_word(kLeftOut)} << 32);
  }

  template <bool Stable>
  TAILRL_INLINE uint32_t slot(int lane) const {
    return word(2 * lane) ^ (Stable ? word(2 * lane + 1) >> 31 : 0);
  }

 private:
  // Added to the magnitude, so that a reward of 0 makes no subnormal key: those can be slow.
  static constexpr int32_t kBias = 0x00800000;

  // Negative keys fall as their low bits grow, so a stable order needs their slots inverted.
  template <bool Stable>
  static TAILRL_INLINE void complete(Words& codes, Words& slots, Words is_padding) {
    codes = bit_cast<Words>(high_word(is_padding ? kPadding : bit_cast<F32>(codes)));
    slots = is_padding ? 0 : slots;
    if constexpr (Stable) slots ^= codes >> 31;
  }

  template <bool Stable>
  static TAILRL_INLINE void pack(Words codes, Words slots, Words is_padding, PackedRow* rows) {
    complete<Stable>(codes, slots, is_padding);
    rows[0].key = bit_cast<F64>(interleave<0>(slots, codes));
    rows[1].key = bit_cast<F64>(interleave<1>(slots, codes));
  }

  TAILRL_INLINE int32_t word(int index) const {
    return load<int32_t>(reinterpret_cast<const char*>(&key) + 4 * index);
  }
};

TAILRL_INLINE void order(PackedRow& a, PackedRow& b) {
  const F64 low = min(a.key, b.key);
  b.key = other_than(low, a.key, b.key);
  a.key = low;
}

template <class Pattern>
TAILRL_INLINE PackedRow mix(Pattern, PackedRow a, PackedRow b) {
  return {shuffle<Pattern, kLanes>(a.key, b.key)};
}

// For all other rewards: a float64 and its slot side by side. An int64 is split into a multiple of
// kFineRange, which float64 holds, and a fine part, which goes above the slot and so breaks ties.
struct WideRow {
  using Value = double;
  static constexpr bool kWide = true;
  static constexpr int kWidth = kLanes;
  static constexpr double kLeftOut = 1e304;
  static constexpr double kPadding = 1e305;
  static constexpr int64_t kFineRange = 1 << 11;
  static constexpr int64_t kSlotRange = int64_t{1} << 40;

  F64 key;
  F64 slots;  // Whole numbers, as float64 because SSE2 cannot compare int64.

  static TAILRL_INLINE WideRow padding() { return {splat(kPadding), F64{}}; }

  template <bool Stable>
  static TAILRL_INLINE void load_groups(const double* codes, const int32_t* begin,
                                        const int32_t* end, WideRow* rows, int64_t count) {
    F64 slots = build<F64>([&](int lane) { return static_cast<double>(begin[lane]); });
    const F64 last = build<F64>([&](int lane) { return static_cast<double>(end[lane]); });
    for (int64_t r = 0; r < count; ++r) {
      slots += 1;
      rows[r] = pack(build<F64>([&](int lane) { return codes[begin[lane] + r]; }), slots, last);
    }
  }

  template <bool Stable>
  static TAILRL_INLINE void load_group(const double* codes, int64_t begin, int64_t end,
                                       WideRow* rows, int64_t count) {
    for (int64_t r = 0, at = begin; r < count; ++r, at += kLanes) {
      rows[r] = pack(load<F64>(codes + min(at, end)), lane_numbers() + static_cast<double>(at + 1),
                     splat(static_cast<double>(end)));
    }
  }

  // Puts each reward's fine part above its slot. `fine_parts` is indexed by slot.
  TAILRL_INLINE void add_fine_parts(const double* fine_parts) {
    slots += build<F64>([&](int l) { return fine_parts[slot<true>(l)]; }) * double{kSlotRange};
  }

  TAILRL_INLINE F64 coarse() const { return key; }
  TAILRL_INLINE F64 fine() const {  // Rounds down, by rounding to nearest.
    return ((slots + 0.5) * (1.0 / kSlotRange) - 0.5 + 0x1.8p52) - 0x1.8p52;
  }
  TAILRL_INLINE F64 value() const { return key + fine(); }
  TAILRL_INLINE double value(int lane) const { return value()[lane]; }
  TAILRL_INLINE auto is_kept() const { return key < kLeftOut; }

  template <bool Stable>
  TAILRL_INLINE int64_t slot(int lane) const {
    return static_cast<int64_t>(slots[lane]) & (kSlotRange - 1);
  }

 private:
  static TAILRL_INLINE WideRow pack(F64 codes, F64 slots, F64 last) {
    return {slots > last ? kPadding : codes, slots > last ? 0 : slots};
  }
};

TAILRL_INLINE void order(WideRow& a, WideRow& b) {
  const auto swap = (b.key < a.key) | ((b.key == a.key) & (b.slots < a.slots));
  const auto slots = bit_cast<I64>(a.slots);
  const auto change = (slots ^ bit_cast<I64>(b.slots)) & swap;
  const WideRow low = {min(a.key, b.key), bit_cast<F64>(slots ^ change)};
  b = {max(a.key, b.key), bit_cast<F64>(bit_cast<I64>(b.slots) ^ change)};
  a = low;
}

template <class Pattern>
TAILRL_INLINE WideRow mix(Pattern, WideRow a, WideRow b) {
  return {shuffle<Pattern, kLanes>(a.key, b.key), shuffle<Pattern, kLanes>(a.slots, b.slots)};
}

}  // namespace tailrl::TAILRL_ISA
