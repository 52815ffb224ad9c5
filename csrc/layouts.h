// Turns the flat layouts into the offsets that the kernels trust.
#pragma once

#include "arguments.h"

namespace tailrl {

// True when offsets[0..groups] run from 0 to `rollouts` in steps of 0 to `max_group_size`.
bool offsets_are_valid(const int64_t* offsets, int64_t groups, int64_t rollouts,
                       int64_t max_group_size);

// For a batch in which each id's rollouts are already together. Writes the bounds of the runs to
// `offsets` (room for size + 1) and their ids to `run_ids` (room for size), and returns how many
// there are. Returns -1 if the batch needs sort_by_id.
int64_t find_runs(const int64_t* ids, int64_t size, int64_t* run_ids, int64_t* offsets,
                  int threads);

// Sorts positions stably by id into order[0..size), writes the bounds of the runs of equal ids to
// `offsets` (room for size + 1), and returns how many runs there are.
int64_t sort_by_id(const int64_t* ids, int64_t size, int64_t* order, int64_t* offsets, int threads);

}  // namespace tailrl
