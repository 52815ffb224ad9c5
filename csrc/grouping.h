// Turns a call's group arguments into the Groups that the kernels trust.
#pragma once

#include <vector>

#include "runtime.h"

namespace tailrl {

struct Rows {
  int64_t count, width;
  int64_t size() const { return count * width; }
};

enum class GroupsBy { kRows, kOffsets, kIds };

// As the caller gave them. Their shapes have been checked, but not their contents.
struct GroupArguments {
  GroupsBy kind;
  Rows rows;
  const int64_t* index;  // The offsets or the ids.
  int64_t index_size;
  Array mask;
  int64_t max_group_size;
};

class Grouping {
 public:
  Grouping(const GroupArguments&, int threads);

  // Puts a result with a row for each group in the order of the sorted ids. The kernels take runs
  // of ids as they come.
  void order_by_id(void* results, int64_t bytes, int threads) const;

  // Returns the distinct numbers of rollouts that the groups keep, ascending and without 0.
  std::vector<int64_t> distinct_sizes() const;

  Groups groups;
  bool is_valid = true;  // If not, only `groups.count` may be used.

 private:
  Scratch order_storage_, offset_storage_;
  const int64_t* run_ids_ = nullptr;
};

}  // namespace tailrl
