#include "kernels.h"

namespace tailrl::TAILRL_ISA {

extern const Kernels kKernels = {rank,       moments,
                                 cdf,        tails,
                                 summarize,  key_stats,
                                 select,     group_extremes,
                                 penalize,   bin,
                                 broadcast,  square_totals,
                                 multiply,   deviation_totals,
                                 combine,    mean_probability,
                                 likelihood, bin_masses,
                                 spread_bins};

}  // namespace tailrl::TAILRL_ISA
