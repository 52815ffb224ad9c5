// The functions that scale by a whole batch, each from its kernels' steps: add up squares, turn the
// totals into scales, and apply those.
#pragma once

#include "arguments.h"

namespace tailrl {

// Returns 1 / the root mean square, from the `limbs` leading limbs of the totals. Zeros give zeros,
// and a bad value NaN.
Scale inverse_scale(const SquareTotals&, int limbs);

// Multiplies by a scale or, if that is null, by the values' own. Returns whether one is bad.
bool rescale(const Kernels&, const Array& values, const Array& mask, int64_t size, const Scale*,
             Output, int threads);

// Writes the gradient of the same, with the values' own scale.
void rescale_backward(const Kernels&, const Array& values, const Array& mask, const Array& grad,
                      int64_t size, Output, int threads);

struct WeightedSum {
  const Scale* scales;    // Null for the functions' own.
  const double* weights;  // Null for ones.
  bool center;
};

// Writes the weighted sum of the scaled functions. Returns true, and writes nothing, if a scale or
// a weight is bad.
bool combine(const Kernels&, const SeveralRewards&, const Groups&, const WeightedSum&, Output,
             int threads);

// Writes the gradient of the same in the rewards.
void combine_backward(const Kernels&, const SeveralRewards&, const Array& grad, const Groups&,
                      const WeightedSum&, Output, int threads);

}  // namespace tailrl
