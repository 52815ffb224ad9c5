// One multiprocessor running a trace of machine code, cycle by cycle. See latency.py.
//
// Each of four schedulers issues one instruction a cycle, from its oldest warp that is ready. A
// warp obeys the stall counts and scoreboards that ptxas wrote, and waits for its pipe. A block
// that ends is replaced at once.
#include <algorithm>
#include <cstdlib>
#include <vector>

namespace {

struct Instruction {  // As _Instruction in latency.py.
  int stall, written, read, awaited, pipe, is_barrier, is_far;
  float memory_cycles, latency;
};

constexpr int kSchedulers = 4, kScoreboards = 6;
constexpr int kPipeCycles[] = {0, 2, 2, 2, 8};                     // None, ALU, IMAD, FP64 and XU.
constexpr int kMemoryQueue = 32, kOperandRead = 8, kBarrier = 20;  // Cycles.
constexpr int kWarmUp = 3, kMeasured = 12;                         // Blocks, for each resident one.

struct Warp {
  int next = 0;
  double ready = 0, luck = 1;  // Its block's share of DRAM's mean latency.
  long age = 0;
  double scoreboards[kScoreboards] = {};
  bool at_barrier = false, is_done = false;

  bool can_issue(const Instruction* code, double now) const {
    if (is_done || at_barrier || ready > now) return false;
    for (int board = 0; board < kScoreboards; board++)
      if ((code[next].awaited >> board & 1) && scoreboards[board] > now) return false;
    return true;
  }
};

}  // namespace

// The mean cycles between two blocks' ends, once `blocks` of them are resident.
extern "C" double cycles_per_block(const Instruction* code, int length, int blocks, int block_warps,
                                   double dram_cycles) {
  std::vector<Warp> warps(blocks * block_warps);
  long born = 0;
  std::srand(1);
  const auto start = [&](Warp* block, double now) {
    const double luck = 0.75 + 0.5 * std::rand() / RAND_MAX;
    std::generate_n(block, block_warps, [&] { return Warp{0, now, luck, born++}; });
  };
  for (int block = 0; block < blocks; block++)
    start(&warps[block * block_warps], std::rand() % 2000);

  double pipes[kSchedulers][std::size(kPipeCycles)] = {}, memory_pipe = 0, warm_at = 0;
  int ended = 0;
  for (double now = 0;; now++) {
    for (int scheduler = 0; scheduler < kSchedulers; scheduler++) {
      Warp* warp = nullptr;
      for (size_t k = scheduler; k < warps.size(); k += kSchedulers) {
        Warp& other = warps[k];
        if ((warp && warp->age < other.age) || !other.can_issue(code, now)) continue;
        const Instruction& next = code[other.next];
        const bool has_room = next.memory_cycles == 0 || memory_pipe < now + kMemoryQueue;
        if (has_room && pipes[scheduler][next.pipe] <= now) warp = &other;
      }
      if (!warp) continue;

      const Instruction& issued = code[warp->next];
      double served = now;
      pipes[scheduler][issued.pipe] = now + kPipeCycles[issued.pipe];
      if (issued.memory_cycles > 0)
        served = memory_pipe = std::max(memory_pipe, now) + issued.memory_cycles;
      const auto hold = [&](int board, double cycles) {
        if (board < kScoreboards)
          warp->scoreboards[board] = std::max(warp->scoreboards[board], served + cycles);
      };
      hold(issued.written, issued.is_far ? dram_cycles * warp->luck : issued.latency);
      hold(issued.read, kOperandRead);
      warp->ready = now + std::max(issued.stall, 1);

      Warp* block = &warps[(warp - warps.data()) / block_warps * block_warps];
      const auto all = [&](bool Warp::* flag) {
        return std::all_of(block, block + block_warps, [&](const Warp& w) { return w.*flag; });
      };
      warp->at_barrier = issued.is_barrier;
      if (issued.is_barrier && all(&Warp::at_barrier))
        std::for_each_n(block, block_warps, [&](Warp& w) {
          w.at_barrier = false;
          w.ready = now + kBarrier;
        });
      warp->is_done = ++warp->next == length;
      if (warp->is_done && all(&Warp::is_done)) {
        if (++ended == kWarmUp * blocks) warm_at = now;
        if (ended == (kWarmUp + kMeasured) * blocks) return (now - warm_at) / (kMeasured * blocks);
        start(block, now + 1);
      }
    }
  }
}
