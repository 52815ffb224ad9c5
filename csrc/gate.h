// RLCPR's rewards from its kernels' steps: each group's extremes, the two thresholds, the penalty.
#pragma once

#include <utility>
#include <variant>

#include "arguments.h"

namespace tailrl {

// The decimal digits / 10^places, exactly.
using Quantile = std::pair<uint64_t, int>;

// How a threshold is found: as a quantile of the batch, or as the key that the caller gives.
using Threshold = std::variant<Quantile, int64_t>;

// The keys on either side of a quantile of `count` keys. None of those lies between them.
struct Neighbours {
  int64_t count, below, above;
};

struct GateInputs {
  Array posteriors, lengths, base;
  Threshold length, range;
  double strength;
};

struct GateOutcome {
  bool is_written;  // Not if a bad value leaves a quantile undefined.
  bool bad;
  Neighbours lengths, ranges;
};

GateOutcome apply_gate(const Kernels&, const GateInputs&, const Groups&, Output, uint8_t* gated,
                       int threads);

}  // namespace tailrl
