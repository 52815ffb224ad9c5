#include "runtime.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>

#include "openmp.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace tailrl {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kCacheLine = 64;
constexpr int64_t kRolloutsPerThread = 16384;

// Calls a function object, in the form that the OpenMP runtime takes.
template <class Function>
void call(void* function) {
  (*static_cast<Function*>(function))();
}

// Puts the keys of the ranks [first, last) in their sorted places, within keys [begin, end).
void place_between(int64_t* keys, int64_t begin, int64_t end, const int64_t* first,
                   const int64_t* last) {
  if (first == last) return;
  const int64_t rank = first[(last - first) / 2];
  std::nth_element(keys + begin, keys + rank, keys + end);
  const auto [below, above] = std::equal_range(first, last, rank);
  place_between(keys, begin, rank, first, below);
  place_between(keys, rank + 1, end, above, last);
}

}  // namespace

#ifdef __x86_64__  // The x87's state is of no use here, and is slow to save.
constexpr unsigned kDefaultMode = 0x1F80;
constexpr unsigned kExceptionFlags = 0x3F;

// Changing the mode is slow, and it is nearly always the default already.
DefaultArithmetic::DefaultArithmetic() : saved_(__builtin_ia32_stmxcsr()) {
  if ((saved_ & ~kExceptionFlags) != kDefaultMode) __builtin_ia32_ldmxcsr(kDefaultMode);
}

DefaultArithmetic::~DefaultArithmetic() {
  if ((saved_ & ~kExceptionFlags) != kDefaultMode) __builtin_ia32_ldmxcsr(saved_);
}
#else
DefaultArithmetic::DefaultArithmetic() {
  std::fegetenv(&saved_);
  std::fesetenv(FE_DFL_ENV);
}

DefaultArithmetic::~DefaultArithmetic() { std::fesetenv(&saved_); }
#endif

// Spans are long so that two threads seldom fault on one huge page, and several per thread so that
// uneven groups balance.
Spans::Spans(int64_t size, int threads)
    : size_(size),
      span_(threads == 1 ? size + 1 : std::clamp<int64_t>(size / (4 * threads), 4096, 1 << 21)) {}

bool Spans::claim(int64_t& begin, int64_t& end) {
  begin = __atomic_fetch_add(&next_, span_, __ATOMIC_RELAXED);
  end = std::min(begin + span_, size_);
  return begin < size_ || begin == 0;  // An empty batch may still have (empty) groups.
}

void run_team(int64_t size, int threads, void (*work)(void*, Spans&), void* context) {
  const int team = static_cast<int>(std::clamp<int64_t>(size / kRolloutsPerThread, 1, threads));
  Spans spans(size, team);
  if (team == 1) {
    const DefaultArithmetic on_this_thread;
    return work(context, spans);
  }
  std::exception_ptr failure;
  bool has_failed = false;
  int joined = 0;
  auto on_each_thread = [&] {
    const DefaultArithmetic on_every_thread;
    try {
      if (__atomic_fetch_add(&joined, 1, __ATOMIC_RELAXED) < team) work(context, spans);
    } catch (...) {
      const bool is_first = !__atomic_exchange_n(&has_failed, true, __ATOMIC_RELAXED);
      if (is_first) failure = std::current_exception();
    }
    openmp.barrier();  // Here idle threads take on the tasks of huge groups.
  };
  // Always torch's whole team: for a smaller one, libgomp would end threads and start them again.
  openmp.parallel(call<decltype(on_each_thread)>, &on_each_thread, threads, 0);
  if (failure) std::rethrow_exception(failure);
}

void run_tasks(int64_t count, void (*work)(void*, int64_t), void* context) {
  for (int64_t i = 0; i < count - 1; ++i) {
    auto task = [=] { work(context, i); };
    using Task = decltype(task);
    openmp.task(call<Task>, &task, nullptr, sizeof(Task), alignof(Task), true, 0, nullptr, 0,
                nullptr);
  }
  if (count > 0) work(context, count - 1);
  openmp.taskwait();
}

Scratch::Scratch() = default;

Scratch::~Scratch() {
  if (block_) release();  // Most of a small call's are never used.
}

void Scratch::release() {
  std::free(block_);
  block_ = data_ = nullptr;
  bytes_ = 0;
}

// It aligns by hand, since posix_memalign took a quarter of a small call's time in C++.
void* Scratch::reserve(std::size_t bytes) {
  if (data_ && bytes <= bytes_) return data_;
  const std::size_t wanted = std::max({bytes, bytes_ + bytes_ / 2, kCacheLine});
  release();
  std::size_t room = wanted + kCacheLine;
  void* aligned = block_ = std::malloc(room);
  if (!block_) throw std::bad_alloc();
  data_ = std::align(kCacheLine, wanted, aligned, room);
  bytes_ = wanted;
#ifdef __SANITIZE_ADDRESS__
  __asan_poison_memory_region(block_, wanted + kCacheLine);
  __asan_unpoison_memory_region(data_, bytes_);
#endif
  advise_huge_pages(data_, bytes_);
  return data_;
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto first = (address + kHugePage - 1) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), (address + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

void place_ranks(int64_t* keys, int64_t size, const int64_t* ranks, int64_t rank_count) {
  place_between(keys, 0, size, ranks, ranks + rank_count);
}

}  // namespace tailrl
