// This instruction set's entries in the Kernels table.
#pragma once

#include "vector.h"

namespace tailrl::TAILRL_ISA {

std::remove_pointer_t<decltype(Kernels::rank)> rank;
std::remove_pointer_t<decltype(Kernels::moments)> moments;
std::remove_pointer_t<decltype(Kernels::cdf)> cdf;
std::remove_pointer_t<decltype(Kernels::tails)> tails;
std::remove_pointer_t<decltype(Kernels::summarize)> summarize;
std::remove_pointer_t<decltype(Kernels::key_stats)> key_stats;
std::remove_pointer_t<decltype(Kernels::select)> select;
std::remove_pointer_t<decltype(Kernels::group_extremes)> group_extremes;
std::remove_pointer_t<decltype(Kernels::penalize)> penalize;
std::remove_pointer_t<decltype(Kernels::bin)> bin;
std::remove_pointer_t<decltype(Kernels::broadcast)> broadcast;
std::remove_pointer_t<decltype(Kernels::broadcast_backward)> broadcast_backward;
std::remove_pointer_t<decltype(Kernels::square_totals)> square_totals;
std::remove_pointer_t<decltype(Kernels::multiply)> multiply;
std::remove_pointer_t<decltype(Kernels::normalize_backward)> normalize_backward;
std::remove_pointer_t<decltype(Kernels::deviation_totals)> deviation_totals;
std::remove_pointer_t<decltype(Kernels::combine)> combine;
std::remove_pointer_t<decltype(Kernels::combine_backward)> combine_backward;
std::remove_pointer_t<decltype(Kernels::mean_probability)> mean_probability;
std::remove_pointer_t<decltype(Kernels::likelihood)> likelihood;
std::remove_pointer_t<decltype(Kernels::bin_masses)> bin_masses;
std::remove_pointer_t<decltype(Kernels::spread_bins)> spread_bins;

}  // namespace tailrl::TAILRL_ISA
