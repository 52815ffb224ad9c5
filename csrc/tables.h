// Indexes a table of rank weights, as `index_rows` in tailrl_kernels/_core/tables.py does.
#pragma once

#include <algorithm>
#include <cmath>

#include "arguments.h"

namespace tailrl {

// Writes where the row of each size below `room` starts, or -1. A row that is cut short or has a
// bad weight is left out.
inline void index_rows(const double* weights, int64_t length, const int64_t* sizes, int64_t rows,
                       int64_t* starts, int64_t room) {
  auto is_good = [](double weight) { return std::fabs(weight) <= TAILRL_LARGEST_FLOAT32; };
  std::fill_n(starts, room, -1);
  for (int64_t row = 0, begin = 0; row < rows; ++row) {
    const int64_t size = std::max<int64_t>(sizes[row], 0);
    if (size > length - begin) return;
    if (size < room && std::all_of(weights + begin, weights + begin + size, is_good)) {
      starts[size] = begin;
    }
    begin += size;
  }
}

}  // namespace tailrl
