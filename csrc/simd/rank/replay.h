// Advantages for the sizes that trainers use most: float32 groups of up to 32, one per lane.
//
// Bare rewards fill twice the lanes that packed keys do. The network remembers which pairs it
// swapped and, run backwards, returns the results to their slots without a scatter.
#pragma once

#include "../network.h"
#include "../transpose.h"
#include "input.h"
#include "weights.h"

namespace tailrl::TAILRL_ISA {

constexpr int kReplayGroup = 32;

class ReplayRanker {
 public:
  explicit ReplayRanker(const RankOptions& options) : center_(options.center), table_(options) {}

  static bool has_whole_tiles(int64_t width) {
    return width >= 4 && width <= kReplayGroup && !(width & (width - 1));
  }

  // Ranks the chunk's first `tiles` * kWords groups, which all have that width.
  void run_whole_tiles(Float32Chunk& chunk, int width, int64_t tiles) {
    table_.reach(width);
    unroll<4>([&](auto level) {
      constexpr int kRows = 4 << level;
      if (width != kRows) return;
      if (chunk.input.keep) return whole_tiles<kRows, Fill::kMasked>(chunk, tiles);
      whole_tiles<kRows, Fill::kFull>(chunk, tiles);
    });
  }

  // Ranks one group in each lane. Where `Uniform`, all groups keep the same number of rollouts.
  template <bool Uniform>
  TAILRL_INLINE void run(const float* codes, const GroupPerLane& groups, float* results) {
    table_.reach(groups.tallest);
    if (groups.tallest <= 4) return tile<4, Uniform>(codes, groups, results);
    if (groups.tallest <= 8) return tile<8, Uniform>(codes, groups, results);
    if (groups.tallest <= 12) return tile<12, Uniform>(codes, groups, results);
    if (groups.tallest <= 16) return tile<16, Uniform>(codes, groups, results);
    if (groups.tallest <= 24) return tile<24, Uniform>(codes, groups, results);
    tile<32, Uniform>(codes, groups, results);
  }

  // Returns the SizeFault bits of all sizes so far.
  int32_t faults() const {
    return across_lanes(faults_, [](Words a, Words b) { return a | b; })[0];
  }

 private:
  // Ranks groups that lie one after another, and fill their tiles.
  template <int Rows, Fill F>
  TAILRL_FLATTEN __attribute__((noinline)) void whole_tiles(Float32Chunk& shared, int64_t tiles) {
    Float32Chunk chunk = shared;
    for (int64_t first = 0; first < tiles * Rows * kWords; first += Rows * kWords) {
      chunk.prefetcher.advance(Rows * kWords);
      F32 x[Rows];
      Words unused = {};
      unroll<Rows>([&](auto r) {
        x[r] = chunk.input.row<F>(first + place_in_tile<Rows>(r), kWords, unused);
      });
      transpose_tile(x);
      rank<F == Fill::kFull>(x, Rows);
      transpose_tile(x);
      unroll<Rows>([&](auto i) {  // In the order of memory.
        constexpr int kParts = Rows > kWords ? Rows / kWords : 1;
        store(chunk.results + first + i * kWords, x[i % kParts * kWords + i / kParts]);
      });
    }
    shared = chunk;
  }

  // Ranks one tile of groups that may lie anywhere, and have up to `Rows` rollouts.
  template <int Rows, bool Uniform>
  TAILRL_FLATTEN __attribute__((noinline)) void tile(const float* codes, const GroupPerLane& shared,
                                                     float* results) {
    const GroupPerLane groups = shared;
    F32 x[Rows];
    int32_t at[Rows / 4][kWords];
    unroll<Rows / 4>([&](auto i) { store(at[i], groups.slots_of(4 * i)); });
    asm("" : "+m"(at));  // GCC would extract each lane, where a load is cheaper.
    unroll<Rows / 4>([&](auto i) { groups.load(codes, at[i], 4 * i, x + 4 * i); });
    rank<Uniform>(x, groups.sizes[0]);
    asm("" : "+m"(at));
    unroll<Rows / 4>([&](auto step) {
      constexpr int i = Rows / 4 - 1 - step;
      store_transposed(x + 4 * i, at[i], results);
    });
  }

  // Turns rewards into advantages. Where `Uniform`, each lane has `width` of them.
  template <bool Uniform, int Rows>
  TAILRL_INLINE void rank(F32 (&x)[Rows], int width) {
    // Count each lane's kept rollouts, which choose its weights.
    Words n = Words{} + (Uniform ? width : Rows);
    if constexpr (Uniform) {
      faults_ |= table_.faults[width - 1];
    } else {
      unroll<Rows>([&](auto r) { n = x[r] == PackedRow::kLeftOut ? n - 1 : n; });
      faults_ |= n > 0 ? bit_cast<Words>(look_up<Rows>(table_.faults, n - 1)) : 0;
    }
    auto weight = [&](int r) {
      return Uniform ? table_.weights[r][width - 1] - F32{}
                     : look_up<Rows>(table_.weights[r], n - 1);
    };

    // Sort, and remember which pairs stayed as they were.
    constexpr const auto& network = kNetwork<OddEven<Rows>>;
    constexpr int kSwaps = network.size;
    Words stayed[kSwaps];
    unroll<kSwaps>([&](auto i) {
      F32 &a = x[network.low[i]], &b = x[network.high[i]];
      const F32 was = a;
      a = min(b, a);
      b = max(was, b);
      stayed[i] = bit_cast<Words>(a) == bit_cast<Words>(was);
#ifdef TAILRL_NATIVE_AVX2
      asm("" : "+x"(stayed[i]));  // Or GCC turns the logic below into blends, which are slower.
#endif
    });

    // The same sum as scan_advantages. Rows that are left out change no bit of it.
    const F32 size = __builtin_convertvector(n, F32);
    const F32 lowest = x[0];
    F32 below = lowest;
    F32 moment = {};
    x[0] = F32{};
    unroll<Rows - 1>([&](auto previous) {
      constexpr int r = previous + 1;
      const F32 term = (x[r] - below) * weight(r);
      below = x[r];
      x[r] = x[previous] + term;
      moment += term * (size - float{r});
    });
    const F32 start = center_ ? (0 - moment) * (1 / max(size, F32{} + 1)) : lowest * weight(0);
    unroll<Rows>([&](auto r) { x[r] = Uniform ? start + x[r] : n > int{r} ? start + x[r] : 0; });

    // Undo the swaps, from the last to the first.
    unroll<kSwaps>([&](auto step) {
      constexpr int i = kSwaps - 1 - step;
      F32 &a = x[network.low[i]], &b = x[network.high[i]];
      if constexpr (kWords == 16) {  // AVX-512 blends in one cheap instruction.
        const F32 was = a;
        a = stayed[i] ? a : b;
        b = stayed[i] ? b : was;
      } else {
        const Words change = (bit_cast<Words>(a) ^ bit_cast<Words>(b)) & ~stayed[i];
        a = bit_cast<F32>(bit_cast<Words>(a) ^ change);
        b = bit_cast<F32>(bit_cast<Words>(b) ^ change);
      }
    });
  }

  const bool center_;
  WeightsBySize<kReplayGroup> table_;
  Words faults_ = {};
};

}  // namespace tailrl::TAILRL_ISA
