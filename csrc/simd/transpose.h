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
  const Words a = interleave<0>(from[0], from[2]), b = interleave<0>(from[1], from[3]);
  const Words c = interleave<1>(from[0], from[2]), d = interleave<1>(from[1], from[3]);
  to[0] = interleave<0>(a, b), to[1] = interleave<1>(a, b);
  to[2] = interleave<0>(c, d), to[3] = interleave<1>(c, d);
}

// Lane l of rows[r] is words[at[l] + r].
template <int Rows, class T>
TAILRL_INLINE void load_transposed(const T* words, const int32_t* at, Words* rows) {
  unroll<Rows / 4>([&](auto piece) {
    Words blocks[4];
    unroll<4>([&](auto i) { blocks[i] = load_blocks<4>(words + 4 * piece, at + i); });
    transpose_blocks(blocks, rows + 4 * piece);
  });
}

template <int Index>
struct BlockAt {
  static constexpr int source(int w) { return 4 * Index + w; }
};

// The reverse. Lanes are written in order, so each may run over into the next.
template <int Rows, class T>
TAILRL_INLINE void store_transposed(const Words* rows, const int32_t* at, T* words) {
  Words blocks[Rows];
  unroll<Rows / 4>([&](auto piece) { transpose_blocks(rows + 4 * piece, blocks + 4 * piece); });
  unroll<kWords>([&](auto lane) {
    T* const to = words + at[lane];
    unroll<Rows / 4>([&](auto piece) {
      const Words v = blocks[4 * piece + lane % 4];
      store(to + 4 * piece, shuffle<BlockAt<decltype(lane)::value / 4>, 4>(v, v));
    });
  });
}

}  // namespace tailrl::TAILRL_ISA
