#include "scaling.h"

#include <cmath>
#include <vector>

#include "runtime.h"

namespace tailrl {
namespace {

constexpr int kLimbsOfNorms = 4;

// Returns the values' own scale, and sets `kept` to their number.
Scale scale_of(const Kernels& kernels, const Array& values, const Array& mask, int64_t size,
               int64_t& kept, int threads) {
  SquareTotals totals{};
  kernels.square_totals(values, mask, size, &totals, threads);
  kept = totals.count;
  return inverse_scale(totals, values.dtype == DType::kF64 ? 4 : 3);
}

// The functions' scales and weights, padded with zeros to a multiple of 4.
struct Factors {
  Factors(const Kernels& kernels, const SeveralRewards& given, const Groups& groups,
          const WeightedSum& how, int threads)
      : padded((given.functions + 3) / 4 * 4), storage(3 * padded) {
    std::vector<SquareTotals> totals(how.scales ? 0 : given.functions);
    if (!how.scales) kernels.deviation_totals(given, groups, totals.data(), threads);
    for (int64_t f = 0; f < given.functions; ++f) {
      const Scale scale = how.scales ? how.scales[f] : inverse_scale(totals[f], kLimbsOfNorms);
      units[f] = scale.unit;
      gains[f] = scale.gain;
      weights[f] = how.weights ? how.weights[f] : 1;
    }
  }

  const int64_t padded;
  std::vector<double> storage;
  double* const units = storage.data();
  double* const gains = units + padded;
  double* const weights = gains + padded;
};

}  // namespace

Scale inverse_scale(const SquareTotals& totals, int limbs) {
  const DefaultArithmetic arithmetic;
  if (totals.bad) return {NAN, NAN};
  int top = std::extent_v<decltype(totals.limbs)> - 1;
  while (top >= limbs && !totals.limbs[top]) --top;
  if (!totals.limbs[top] || !totals.count) return {0, 0};
  double squares = 0;
  for (int i = limbs - 1; i >= 0; --i) {
    squares = squares * 0x1p-26 + static_cast<double>(totals.limbs[top - i]);
  }
  const int exponent = 13 * (SquareTotals::kLimbOfOne - 2 - top);
  const int half = exponent >> 1;
  const double gain = std::sqrt(static_cast<double>(totals.count) / squares);
  return {std::ldexp(1, half), std::ldexp(gain, exponent - half)};
}

bool rescale(const Kernels& kernels, const Array& values, const Array& mask, int64_t size,
             const Scale* given, Output out, int threads) {
  int64_t kept;
  const Scale scale = given ? *given : scale_of(kernels, values, mask, size, kept, threads);
  kernels.multiply(values, mask, size, scale, out, threads);
  return std::isnan(scale.gain);
}

void rescale_backward(const Kernels& kernels, const Array& values, const Array& mask,
                      const Array& grad, int64_t size, Output out, int threads) {
  int64_t kept;
  const Scale scale = scale_of(kernels, values, mask, size, kept, threads);
  kernels.normalize_backward(values, mask, grad, size, kept, scale, out, threads);
}

bool combine(const Kernels& kernels, const SeveralRewards& given, const Groups& groups,
             const WeightedSum& how, Output out, int threads) {
  const DefaultArithmetic arithmetic;
  Factors factors(kernels, given, groups, how, threads);
  for (int64_t f = 0; f < given.functions; ++f) {
    const bool is_good_weight = std::fabs(factors.weights[f]) <= TAILRL_LARGEST_FLOAT32;
    if (std::isnan(factors.gains[f]) || !is_good_weight) return true;
    factors.gains[f] *= factors.weights[f];
  }
  kernels.combine(given, groups, {factors.units, factors.gains, how.center}, out, threads);
  return false;
}

void combine_backward(const Kernels& kernels, const SeveralRewards& given, const Array& grad,
                      const Groups& groups, const WeightedSum& how, Output out, int threads) {
  const DefaultArithmetic arithmetic;
  const Factors factors(kernels, given, groups, how, threads);
  const Combination scales{factors.units, factors.gains, how.center};
  kernels.combine_backward(given, grad, groups, scales, factors.weights, out, threads);
}

}  // namespace tailrl
