#include "grouping.h"

#include <algorithm>
#include <cstring>

#include "layouts.h"

namespace tailrl {
namespace {

// Counts the rollouts of slots [begin, end) that the mask keeps.
int64_t count_kept(const Groups& groups, int64_t group, int64_t begin, int64_t end) {
  const Array& mask = groups.mask;
  const auto* flags = static_cast<const uint8_t*>(mask.data);
  const bool has_row_stride = !groups.offsets && mask.columns == groups.width;
  const int64_t shift = has_row_stride ? group * mask.row_stride - begin * mask.column_stride : 0;
  int64_t kept = 0;
  if (!groups.order && mask.column_stride == 1) {  // This becomes SIMD code.
    for (int64_t slot = begin; slot < end; ++slot) kept += flags[shift + slot] != 0;
    return kept;
  }
  for (int64_t slot = begin; slot < end; ++slot) {
    kept += flags[shift + (groups.order ? groups.order[slot] : slot) * mask.column_stride] != 0;
  }
  return kept;
}

}  // namespace

Grouping::Grouping(const GroupArguments& given, int threads)
    : groups{given.rows.size(), given.rows.count, given.rows.width, nullptr, nullptr, given.mask} {
  if (given.kind == GroupsBy::kRows) return;
  const int64_t size = groups.rollouts;
  groups.width = 0;
  if (given.kind == GroupsBy::kOffsets) {
    groups.offsets = given.index;
    groups.count = given.index_size - 1;
  } else {  // Pages that are not touched cost nothing.
    auto* const order = static_cast<int64_t*>(order_storage_.reserve(size * sizeof(int64_t)));
    auto* const offsets =
        static_cast<int64_t*>(offset_storage_.reserve((size + 1) * sizeof *order));
    groups.offsets = offsets;
    groups.count = find_runs(given.index, size, order, offsets, threads);
    if (groups.count >= 0) {
      run_ids_ = order;
    } else {
      groups.count = sort_by_id(given.index, size, order, offsets, threads);
      groups.order = order;
    }
    if (given.max_group_size >= size) return;
  }
  is_valid = offsets_are_valid(groups.offsets, groups.count, size, given.max_group_size);
}

void Grouping::order_by_id(void* results, int64_t bytes, int threads) const {
  const int64_t count = groups.count;
  if (!run_ids_ || bytes == 0 || std::is_sorted(run_ids_, run_ids_ + count)) return;
  std::vector<int64_t> order(count), offsets(count + 1);
  sort_by_id(run_ids_, count, order.data(), offsets.data(), threads);
  char* const rows = static_cast<char*>(results);
  const std::vector<char> unsorted(rows, rows + bytes);
  const int64_t width = bytes / count;
  for (int64_t g = 0; g < count; ++g) {
    std::memcpy(rows + g * width, unsorted.data() + order[g] * width, width);
  }
}

std::vector<int64_t> Grouping::distinct_sizes() const {
  std::vector<bool> occurs;
  std::vector<int64_t> sizes;
  for (int64_t g = 0; g < groups.count; ++g) {
    const int64_t begin = groups.offsets ? groups.offsets[g] : g * groups.width;
    const int64_t end = groups.offsets ? groups.offsets[g + 1] : begin + groups.width;
    const std::size_t size = groups.mask.data ? count_kept(groups, g, begin, end) : end - begin;
    if (size >= occurs.size()) occurs.resize(size + 1);
    if (size > 0 && !occurs[size]) sizes.push_back(size);
    occurs[size] = true;
  }
  std::sort(sizes.begin(), sizes.end());
  return sizes;
}

}  // namespace tailrl
