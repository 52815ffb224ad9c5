// Threads, memory and other services that every instruction set's kernels call. They are defined
// out of line, in baseline code, so that no standard-library template is compiled with AVX.
#pragma once

#include <cfenv>
#include <cstddef>

#include "arguments.h"

namespace tailrl {

// Sets the default floating-point mode while it lives. torch.set_flush_denormal reaches some
// threads and not others, and results must not show which.
class DefaultArithmetic {
 public:
  DefaultArithmetic();
  ~DefaultArithmetic();

 private:
#ifdef __x86_64__
  const unsigned saved_;
#else
  std::fenv_t saved_;
#endif
};

// Splits [0, size) into spans that threads claim one at a time.
class Spans {
 public:
  Spans(int64_t size, int threads);
  bool claim(int64_t& begin, int64_t& end);

 private:
  int64_t size_;
  int64_t span_;
  int64_t next_ = 0;
};

// Calls `work` once on each of up to `threads` threads, fewer when `size` is small. An exception
// on any of them is thrown again here.
void run_team(int64_t size, int threads, void (*work)(void* context, Spans&), void* context);

// Calls `work` with 0 to count - 1, and waits for all. Idle threads of the caller's team help.
// `work` must not throw.
void run_tasks(int64_t count, void (*work)(void* context, int64_t), void* context);

// Growable, cache-line-aligned storage. Growing discards the contents.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();
  void* reserve(std::size_t bytes);
  void release();

 private:
  void* block_ = nullptr;
  void* data_ = nullptr;  // Within the block.
  std::size_t bytes_ = 0;
};

// Page faults on a fresh result cost more than sorting it, unless the pages are huge.
void advise_huge_pages(void* data, std::size_t bytes);

// Moves the keys of the given ascending ranks to where a sort would put them.
void place_ranks(int64_t* keys, int64_t size, const int64_t* ranks, int64_t rank_count);

}  // namespace tailrl
