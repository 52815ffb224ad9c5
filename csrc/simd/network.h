// Sorting networks over an array of rows, each row one SIMD vector of keys. A network does the same
// work whatever the data, so ties, sorted input and heavy tails cost nothing extra.
//
// A Row supplies order(a, b), which leaves the lane-wise smaller keys in a. To merge lanes, it also
// supplies kWidth and mix(Pattern{}, a, b), a shuffle of two rows.
#pragma once

#include "../runtime.h"
#include "vector.h"

namespace tailrl::TAILRL_ISA {

constexpr int kRegisterRows = 16;

// From this many rows on, halves become OpenMP tasks, which threads that have run out of groups
// pick up. One huge group then still uses every thread.
constexpr int64_t kTaskRows = 1 << 15;

// Calls work(0) to work(count - 1), on whichever threads are idle.
template <class Work>
void as_tasks(int64_t count, Work work) {
  run_tasks(count, [](void* context, int64_t i) { (*static_cast<Work*>(context))(i); }, &work);
}

// Keys that are nothing but numbers.
template <class Keys>
struct BareRow {
  static constexpr int kWidth = kWidthOf<Keys>;
  Keys key;
};

template <class Keys>
TAILRL_INLINE void order(BareRow<Keys>& a, BareRow<Keys>& b) {
  const Keys low = min(a.key, b.key);
  b.key = other_than(low, a.key, b.key);
  a.key = low;
}

template <class Pattern, class Keys>
TAILRL_INLINE BareRow<Keys> mix(Pattern, BareRow<Keys> a, BareRow<Keys> b) {
  return {shuffle<Pattern, kWidthOf<Keys>>(a.key, b.key)};
}

// The pairs of wires that a network orders, one pair after another.
struct Comparators {
  int size = 0;
  int low[191] = {};
  int high[191] = {};
  constexpr void add(int a, int b) {
    low[size] = a;
    high[size++] = b;
  }
};

// Batcher's odd-even merge sort, on up to 32 wires.
template <int Wires>
struct OddEven : Comparators {
  static constexpr int kWires = Wires;
  static constexpr bool kMirror = false;

  constexpr OddEven() { sort(0, 32); }
  constexpr void compare(int a, int b) {
    if (b < Wires) add(a, b);
  }
  constexpr void merge(int first, int span, int step) {
    if (2 * step >= span) return compare(first, first + step);
    merge(first, span, 2 * step);
    merge(first + step, span, 2 * step);
    for (int i = first + step; i + step < first + span; i += 2 * step) compare(i, i + step);
  }
  constexpr void sort(int first, int span) {
    if (span == 1 || first >= Wires) return;
    sort(first, span / 2);
    sort(first + span / 2, span / 2);
    if (first + span / 2 < Wires) merge(first, span, 1);
  }
};

// A bitonic merge. With `Mirror` the halves both ascend, and the upper one is read backwards.
template <int Wires, bool Mirror>
struct Bitonic : Comparators {
  static constexpr int kWires = Wires;
  static constexpr bool kMirror = Mirror;

  constexpr Bitonic() {
    for (int distance = Wires / 2; distance > 0; distance /= 2) {
      const int partner = Mirror && distance == Wires / 2 ? Wires - 1 : distance;
      for (int i = 0; i < Wires; ++i) {
        if (!(i & distance)) add(i, i ^ partner);
      }
    }
  }
};

template <class Network>
constexpr Network kNetwork;

template <class Network, class Row>
TAILRL_INLINE void apply(Row* x) {
  constexpr const Network& network = kNetwork<Network>;
  unroll<network.size>([&](auto i) { order(x[network.low[i]], x[network.high[i]]); });
}

// One trip through memory. Each block of kWires * stride rows that starts before `end` holds
// `stride` sets of wires. A `Stride` of 0 stands for the argument.
template <class Network, int Stride = 1, class Row>
TAILRL_FLATTEN __attribute__((noinline)) void run_pass(Row* rows, int64_t end = 1,
                                                       int64_t stride = 0) {
  constexpr int kWires = Network::kWires;
  if (Stride) stride = Stride;
  for (Row *block = rows, *const last = rows + end; block < last; block += kWires * stride) {
    for (int64_t r = 0; r < stride; ++r) {
      Row* const halves[2] = {block + r, block + (Network::kMirror ? stride - 1 - r : r)};
      Row x[kWires];
      unroll<kWires>([&](auto i) { x[i] = halves[2 * i / kWires][i * stride]; });
      apply<Network>(x);
      unroll<kWires>([&](auto i) { halves[2 * i / kWires][i * stride] = x[i]; });
    }
  }
}

// Bitonic merge, depth first so that it works in cache at every size. `size` is a power of two,
// at least 8, and rows from `used` on hold only padding.
template <bool Mirror, class Row>
void merge(Row* rows, int64_t size, int64_t used) {
  if (size == 8) return run_pass<Bitonic<8, Mirror>>(rows);
  if (size == 16) return run_pass<Bitonic<16, Mirror>>(rows);
  const int64_t part = size == 32 ? 8 : size / 8;
  const int64_t end = min(size, used);
  if (size == 32) {
    run_pass<Bitonic<4, Mirror>, 8>(rows);
  } else if (size == 64) {
    run_pass<Bitonic<8, Mirror>, 8>(rows);
  } else {
    run_pass<Bitonic<8, Mirror>, 0>(rows, 1, part);
  }
  if (part == 8) {
    run_pass<Bitonic<8, false>>(rows, end);
  } else if (part == 16) {
    run_pass<Bitonic<16, false>>(rows, end);
  } else if (size < kTaskRows) {
    for (int64_t r = 0; r < end; r += part) merge<false>(rows + r, part, used - r);
  } else {
    as_tasks((end + part - 1) / part,
             [&](int64_t i) { merge<false>(rows + i * part, part, used - i * part); });
  }
}

// Sorts each lane on its own. `size` is a power of two; `used` is a multiple of 4, and the rows
// from there on hold only padding, which is the largest key.
template <class Row>
void sort_lanes(Row* rows, int64_t size, int64_t used) {
  if (used <= 4) return run_pass<OddEven<4>>(rows);
  if (used == 8) return run_pass<OddEven<8>>(rows);
  if (used == 12) return run_pass<OddEven<12>>(rows);
  if (used == 16) return run_pass<OddEven<16>>(rows);
  const int64_t half = size / 2;
  if (used <= half) return sort_lanes(rows, half, used);
  if (size < kTaskRows) {
    sort_lanes(rows, half, half);
    sort_lanes(rows + half, half, used - half);
  } else {
    as_tasks(2, [&](int64_t i) { sort_lanes(rows + i * half, half, i == 0 ? half : used - half); });
  }
  merge<true>(rows, size, used);
}

// The shuffles for the stages of a merge of `Span` lanes that cross lanes. They work on a row and
// its mirror image, and leave the keys where each stage puts them: the smaller of a pair in the
// first row. So a stage is two shuffles and one `order` for both rows, and the last one tidies up.
template <int Width, int Span>
struct Crossing {
  template <int Distance, bool Partners>
  struct Pairs {
    static constexpr int source(int lane) {
      return (lane & Distance ? Width : 0) + (Partners ? lane ^ Distance : lane);
    }
  };

  template <bool Mirror>
  struct Home {
    static constexpr int source(int lane) {
      int at = Mirror ? lane ^ (Span - 1) : lane;
      int row = (lane & Span / 2) != 0;
      for (int d = Span / 4; d > 0; d /= 2) {
        at = (at & ~d) | row * d;
        row = (lane & d) != 0;
      }
      return row * Width + at;
    }
  };

  template <class Row>
  static TAILRL_INLINE void run(Row& low, Row& high) {
    finish(low, mix(XorPattern<Span - 1>{}, high, high), low, high);
  }

  template <int Distance = Span / 4, class Row>
  static TAILRL_INLINE void finish(Row a, Row b, Row& low, Row& high) {
    order(a, b);
    if constexpr (Distance > 0) {
      finish<Distance / 2>(mix(Pairs<Distance, false>{}, a, b), mix(Pairs<Distance, true>{}, a, b),
                           low, high);
    } else {
      low = mix(Home<false>{}, a, b);
      high = mix(Home<true>{}, a, b);
    }
  }
};

// Sorts all lanes into one sequence, which runs down lane 0, then lane 1, and so on. In that order
// only the first few stages of each merge cross lanes, and the rest need no shuffle.
template <class Row>
void sort_across(Row* rows, int64_t size, int64_t used) {
  sort_lanes(rows, size, used);
  unroll<__builtin_ctz(Row::kWidth)>([&](auto level) {
#pragma GCC unroll 2
    for (Row *low = rows, *high = rows + size - 1; low < high; ++low, --high) {
      Crossing<Row::kWidth, (2 << level)>::run(*low, *high);
    }
    merge<false>(rows, size, size);
  });
}

// The same for `Groups` sequences of `Rows` rows, stage by stage.
template <int Rows, int Groups, class Row>
TAILRL_INLINE void sort_in_registers(Row* x) {
  unroll<Groups>([&](auto g) { apply<OddEven<Rows>>(x + g * Rows); });
  unroll<__builtin_ctz(Row::kWidth)>([&](auto level) {
    constexpr int kSpan = 2 << level;
    unroll<Groups * Rows / 2>([&](auto i) {
      constexpr int first = i / (Rows / 2) * Rows;
      constexpr int r = i % (Rows / 2);
      Crossing<Row::kWidth, kSpan>::run(x[first + r], x[first + Rows - 1 - r]);
    });
    unroll<Groups>([&](auto g) { apply<Bitonic<Rows, false>>(x + g * Rows); });
  });
}

}  // namespace tailrl::TAILRL_ISA
