// Moves 32-bit words between groups in memory and one group per lane, four words of each group at a
// time. Loads and stores do the moves between 128-bit blocks, which leaves only cheap shuffles.
#pragma once

#include "vector.h"

namespace tailrl::TAILRL_ISA {

using Block = Vector<int32_t, 4>;

template <int Half>
struct Interleaved {
  static constexpr int source(int w) { return w / 4 * 4 + 2 * Half + w / 2 % 2 + w % 2 * kWords; }
};

// Within each block, the lower or upper halves of a and b, word about.
template <int Half>
TAILRL_INLINE Words interleave(Words a, Words b) {
  return shuffle<Interleaved<Half>, kWords>(a, b);
}

// Block i comes from words + at[i * Step].
template <int Step, int Blocks = kWords / 4, class T>
TAILRL_INLINE Vector<int32_t, 4 * Blocks> load_blocks(const T* words, const int32_t* at) {
  if constexpr (Blocks == 1) {
    return load<Block>(words + *at);
#ifdef __AVX512F__
  } else if constexpr (Blocks == 4) {  // GCC's own version takes five shuffles.
    __m512i v = _mm512_zextsi128_si512(load<__m128i>(words + *at));
    v = _mm512_inserti32x4(v, load<__m128i>(words + at[Step]), 1);
    v = _mm512_inserti32x4(v, load<__m128i>(words + at[2 * Step]), 2);
    return bit_cast<Words>(_mm512_inserti32x4(v, load<__m128i>(words + at[3 * Step]), 3));
#endif
  } else {
    return shuffle<XorPattern<0>, 4 * Blocks>(
        load_blocks<Step, Blocks / 2>(words, at),
        load_blocks<Step, Blocks / 2>(words, at + Step * Blocks / 2));
  }
}

TAILRL_INLINE void transpose_blocks(const Words* from, Words* to) {
  const Words a = interleave<0>(from[0], from[2]);
  const Words b = interleave<0>(from[1], from[3]);
  const Words c = interleave<1>(from[0], from[2]);
  const Words d = interleave<1>(from[1], from[3]);
  to[0] = interleave<0>(a, b);
  to[1] = interleave<1>(a, b);
  to[2] = interleave<0>(c, d);
  to[3] = interleave<1>(c, d);
}

// Lane l of rows[r] is words[at[l] + r], for four rows.
TAILRL_INLINE void load_transposed(const float* words, const int32_t* at, F32* rows) {
  Words blocks[4], transposed[4];
  unroll<4>([&](auto i) { blocks[i] = load_blocks<4>(words, at + i); });
  transpose_blocks(blocks, transposed);
  unroll<4>([&](auto i) { rows[i] = bit_cast<F32>(transposed[i]); });
}

template <int Bit, bool Upper>
struct Exchanged {
  static constexpr int source(int w) {
    return (w & Bit ? kWords : 0) + (Upper ? w | Bit : w & ~Bit);
  }
};

// Where row r of a tile is loaded from, if kWords groups of `Rows` lie one after another.
template <int Rows>
constexpr int place_in_tile(int r) {
  return Rows <= kWords ? r * kWords : r % kWords * Rows + r / kWords * kWords;
}

// Gives each of those groups a lane, in some order. Doing it again undoes it.
template <int Rows>
TAILRL_INLINE void transpose_tile(F32 (&x)[Rows]) {
  unroll<Rows / 4>([&](auto piece) {
    Words from[4], to[4];
    unroll<4>([&](auto i) { from[i] = bit_cast<Words>(x[4 * piece + i]); });
    transpose_blocks(from, to);
    unroll<4>([&](auto i) { x[4 * piece + i] = bit_cast<F32>(to[i]); });
  });
  unroll<2>([&](auto level) {
    constexpr int kBit = 4 << level;
    if constexpr (kBit < Rows && kBit < kWords) {
      unroll<Rows>([&](auto r) {
        if constexpr (!(r & kBit)) {
          const F32 a = x[r];
          const F32 b = x[r + kBit];
          x[r] = shuffle<Exchanged<kBit, false>, kWords>(a, b);
          x[r + kBit] = shuffle<Exchanged<kBit, true>, kWords>(a, b);
        }
      });
    }
  });
}

template <int Index>
struct BlockAt {
  static constexpr int source(int w) { return 4 * Index + w; }
};

// The reverse. Lanes are written in order, so each may run over into the next.
TAILRL_INLINE void store_transposed(const F32* rows, const int32_t* at, float* words) {
  Words transposed[4], blocks[4];
  unroll<4>([&](auto i) { transposed[i] = bit_cast<Words>(rows[i]); });
  transpose_blocks(transposed, blocks);
  unroll<kWords>([&](auto lane) {
    const Words v = blocks[lane % 4];
    store(words + at[lane], shuffle<BlockAt<decltype(lane)::value / 4>, 4>(v, v));
  });
}

}  // namespace tailrl::TAILRL_ISA
