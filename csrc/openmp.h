// The OpenMP runtime that torch has loaded, called through the entry points of GCC's `#pragma omp`.
//
// Pragmas would link a runtime of the compiler's choice. Where that is not torch's, as with clang
// or with torch's wheels for aarch64, there are two pools of threads, and the idle threads of each
// spin on the cores that the other needs.
#pragma once

namespace tailrl {

struct OpenMP {
  // Calls work(data) on each of `threads` threads, of which the caller is one.
  void (*parallel)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

  // Waits for the other threads, and runs their tasks meanwhile.
  void (*barrier)();

  // Queues a call of `work` on a copy of `size` bytes at `data`. Outside a team, it runs at once.
  void (*task)(void (*work)(void*), void* data, void (*copy)(void*, void*), long size, long align,
               bool may_defer, unsigned flags, void** depend, int priority, void* detach);

  // Waits for the tasks that the caller has queued.
  void (*taskwait)();
};

extern OpenMP openmp;

// Fills `openmp`, or throws. torch must have been imported.
void find_openmp();

}  // namespace tailrl
