// The few vector operations for which the compilers' extensions have no portable or no good form.
#pragma once

#include "vector.h"

#if defined(__AVX2__) && TAILRL_VECTOR_BYTES == 32
#define TAILRL_NATIVE_AVX2
#endif

namespace tailrl::TAILRL_ISA {

// Lane l takes lane at[l] % kWords of the table.
TAILRL_INLINE F32 permute(F32 table, Words at) {
#ifdef __AVX512F__
  return _mm512_maskz_permutexvar_ps(0xFFFF, bit_cast<__m512i>(at), table);
#elif defined(TAILRL_NATIVE_AVX2)
  return _mm256_permutevar8x32_ps(table, bit_cast<__m256i>(at));
#else
  return build<F32>([&](int lane) { return table[at[lane] & (kWords - 1)]; });
#endif
}

// The same for a table of two vectors.
TAILRL_INLINE F32 permute(F32 low, F32 high, Words at) {
#ifdef __AVX512F__
  return _mm512_permutex2var_ps(low, bit_cast<__m512i>(at), high);
#else
  return (at & kWords) != 0 ? permute(high, at) : permute(low, at);
#endif
}

// The same for `Size` words in memory, which are read in whole vectors. A lane that asks for -1
// gets one of those words.
template <int Size, class T>
TAILRL_INLINE F32 look_up(const T* table, Words at) {
  if constexpr (kWords == 4) {
    return build<F32>([&](int lane) { return load<float>(table + max(at[lane], 0)); });
  } else if constexpr (Size <= kWords) {
    return permute(load<F32>(table), at);
  } else if constexpr (Size <= 2 * kWords) {
    return permute(load<F32>(table), load<F32>(table + kWords), at);
  } else {
    return at < 2 * kWords ? look_up<2 * kWords>(table, at)
                           : look_up<Size - 2 * kWords>(table + 2 * kWords, at);
  }
}

TAILRL_INLINE Words load_bytes(const uint8_t* from) {
#ifdef __AVX512F__
  return bit_cast<Words>(_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(from)));
#elif defined(TAILRL_NATIVE_AVX2)
  return bit_cast<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  return __builtin_convertvector(load<Vector<uint8_t, kWords> >(from), Words);
#endif
}

// Stores v at words[at], and stops short of words[end].
TAILRL_INLINE void store_first(float* words, int32_t at, int32_t end, F32 v) {
#ifdef __AVX512F__
  const auto lanes = bit_cast<__m512i>(word_indices() + at);
  _mm512_mask_storeu_ps(words + at, _mm512_cmplt_epi32_mask(lanes, _mm512_set1_epi32(end)), v);
#else
  for (int lane = 0; lane < kWords && at + lane < end; ++lane) words[at + lane] = v[lane];
#endif
}

// A bit for each lane of a comparison's result, whose lanes have 32 or 64 bits.
template <class Flags>
TAILRL_INLINE uint32_t bits_of(Flags flags) {
  [[maybe_unused]] constexpr bool kAreWords = kWidthOf<Flags> == kWords;
#ifdef __AVX512F__
  const auto lanes = bit_cast<__m512i>(flags);
  return kAreWords ? _mm512_movepi32_mask(lanes) : _mm512_movepi64_mask(lanes);
#elif defined(TAILRL_NATIVE_AVX2)
  return kAreWords ? _mm256_movemask_ps(bit_cast<F32>(flags))
                   : _mm256_movemask_pd(bit_cast<F64>(flags));
#else
  const Flags bits = flags & build<Flags>([](int lane) { return 1 << lane; });
  return static_cast<uint32_t>(across_lanes(bits, [](Flags a, Flags b) { return a | b; })[0]);
#endif
}

// A bit for each lane in which a < b.
TAILRL_INLINE uint32_t lanes_below(F32 a, F32 b) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
#else
  return bits_of(a < b);
#endif
}

}  // namespace tailrl::TAILRL_ISA
