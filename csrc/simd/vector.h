// SIMD vectors of TAILRL_VECTOR_BYTES bytes, on the compiler's vector extensions.
//
// Everything in this folder is compiled once per instruction set, inside namespace TAILRL_ISA. It
// calls no function template of the standard library: the linker keeps one copy of each, and could
// hand an AVX-512 copy to the baseline path.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <type_traits>
#include <utility>

#include "../arguments.h"

#ifdef __SANITIZE_ADDRESS__  // Instrumenting the kernels as single functions takes many minutes.
#define TAILRL_INLINE inline
#define TAILRL_FLATTEN
#else
#define TAILRL_INLINE inline __attribute__((always_inline))
#define TAILRL_FLATTEN __attribute__((flatten))
#endif

namespace tailrl::TAILRL_ISA {

constexpr int kLanes = TAILRL_VECTOR_BYTES / 8;
constexpr int kWords = TAILRL_VECTOR_BYTES / 4;

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <class T, int Lanes = kLanes>
using Vector = typename VectorOf<T, Lanes>::type;

using F64 = Vector<double>;
using I64 = Vector<int64_t>;
using F32 = Vector<float, kWords>;
using Words = Vector<int32_t, kWords>;

template <class V>
constexpr int kWidthOf = sizeof(V) / sizeof(V{}[0]);

template <class To, class From>
TAILRL_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class V, class T>
TAILRL_INLINE V load(const T* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V, class T>
TAILRL_INLINE void store(T* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class T>
TAILRL_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
TAILRL_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

inline int64_t round_up(int64_t x, int64_t step) { return (x + step - 1) / step * step; }
inline int64_t power_of_two_from(int64_t x) { return int64_t{2} << (63 - __builtin_clzll(x - 1)); }

// max(a, b), given their min. AVX-512 has one instruction for it, which more ports can run.
template <class V>
TAILRL_INLINE V other_than(V least, V a, V b) {
#ifdef __AVX512F__
  return bit_cast<V>(_mm512_ternarylogic_epi64(bit_cast<__m512i>(a), bit_cast<__m512i>(b),
                                               bit_cast<__m512i>(least), 0x96));
#else
  return static_cast<void>(least), max(a, b);
#endif
}

template <class F, int... I>
TAILRL_INLINE void unroll(F f, std::integer_sequence<int, I...>) {
  (f(std::integral_constant<int, I>{}), ...);
}

// Calls f(0) ... f(Count - 1), each with a compile-time constant.
template <int Count, class F>
TAILRL_INLINE void unroll(F f) {
  unroll(f, std::make_integer_sequence<int, Count>{});
}

template <class V, class F, int... I>
TAILRL_INLINE V build(F f, std::integer_sequence<int, I...>) {
  return V{f(I)...};
}

// The vector whose lane i is f(i).
template <class V, class F>
TAILRL_INLINE V build(F f) {
  return build<V>(f, std::make_integer_sequence<int, kWidthOf<V>>{});
}

TAILRL_INLINE F64 load_wide(const double* from) { return load<F64>(from); }

// Converts floats to as many doubles. GCC's own way would convert each half apart.
template <class Floats>
TAILRL_INLINE auto widen(Floats x) {
  using Doubles = Vector<double, kWidthOf<Floats>>;
#ifdef __AVX512F__
  if constexpr (std::is_same_v<Floats, Vector<float, 8>>)
    return Doubles(_mm512_maskz_cvtps_pd(0xFF, x));
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<Floats, Vector<float, 4>>) return Doubles(_mm256_cvtps_pd(x));
#endif
  return __builtin_convertvector(x, Doubles);
}

TAILRL_INLINE F64 load_wide(const float* from) { return widen(load<Vector<float>>(from)); }

TAILRL_INLINE F64 splat(double x) { return x - F64{}; }

TAILRL_INLINE F64 lane_numbers() {
  return build<F64>([](int lane) { return static_cast<double>(lane); });
}

TAILRL_INLINE I64 lane_indices() {
  return build<I64>([](int lane) { return int64_t{lane}; });
}

TAILRL_INLINE Words word_indices() {
  return build<Words>([](int lane) { return lane; });
}

// True in the lanes whose index has the bit.
template <int Bit>
TAILRL_INLINE auto lanes_with() {
  return (lane_indices() & Bit) != 0;
}

template <class Pattern, class V, int... I>
TAILRL_INLINE auto shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, Pattern::source(I)...);
#else  // GCC before 12.
  constexpr int kWidth = kWidthOf<V>;
  return Vector<std::decay_t<decltype(a[0])>, sizeof...(I)>{
      (Pattern::source(I) < kWidth ? a : b)[Pattern::source(I) % kWidth]...};
#endif
}

// `Lanes` lanes, of which lane i is lane Pattern::source(i) of a followed by b.
template <class Pattern, int Lanes, class V>
TAILRL_INLINE auto shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, Lanes>{});
}

template <int Bits>
struct XorPattern {
  static constexpr int source(int lane) { return lane ^ Bits; }
};

// Lane i takes the value of lane i ^ Bits.
template <int Bits, class V>
TAILRL_INLINE V swap_lanes(V v) {
  return shuffle<XorPattern<Bits>, kWidthOf<V>>(v, v);
}

// Combines all lanes, and leaves the result in each.
template <int Distance = 0, class V, class Op>
TAILRL_INLINE V across_lanes(V v, Op op) {
  constexpr int kDistance = Distance ? Distance : kWidthOf<V> / 2;
  v = op(v, swap_lanes<kDistance>(v));
  if constexpr (kDistance > 1) v = across_lanes<kDistance / 2>(v, op);
  return v;
}

TAILRL_INLINE F64 sum_lanes(F64 v) {
  return across_lanes(v, [](F64 a, F64 b) { return a + b; });
}

TAILRL_INLINE int32_t sum_words(Words v) {
  return across_lanes(v, [](Words a, Words b) { return a + b; })[0];
}

TAILRL_INLINE F64 max_lanes(F64 v) {
  return across_lanes(v, [](F64 a, F64 b) { return max(a, b); });
}

template <class V>
TAILRL_INLINE bool same_bits(V a, V b) {
  const I64 difference = bit_cast<I64>(a) ^ bit_cast<I64>(b);
#ifdef __AVX512F__
  return !_mm512_test_epi64_mask(bit_cast<__m512i>(difference), bit_cast<__m512i>(difference));
#elif defined(__AVX2__) && TAILRL_VECTOR_BYTES == 32
  return _mm256_testz_si256(bit_cast<__m256i>(difference), bit_cast<__m256i>(difference));
#else
  return across_lanes(difference, [](I64 x, I64 y) { return x | y; })[0] == 0;
#endif
}

// A running sum in each lane. Plain float64 is ample for a float32 result; a float64 result also
// carries the rounding errors. Adding zero changes nothing in either, which keeps ties identical.
template <bool Compensated>
class Sum {
 public:
  TAILRL_INLINE void add(F64 term) {
    const F64 next = total_ + term;
    if constexpr (Compensated) {
      const F64 absorbed = next - total_;
      error_ += (total_ - (next - absorbed)) + (term - absorbed);
    }
    total_ = next;
  }
  TAILRL_INLINE F64 value() const { return Compensated ? total_ + error_ : total_; }

 private:
  F64 total_ = {};
  F64 error_ = {};
};

}  // namespace tailrl::TAILRL_ISA
