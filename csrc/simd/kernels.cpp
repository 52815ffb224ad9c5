#include "kernels.h"

namespace tailrl::TAILRL_ISA {

extern const Kernels kKernels = {rank,
                                 moments,
                                 cdf,
                                 tails,
                                 summarize,
                                 key_stats,
                                 select,
                                 group_extremes,
                                 penalize,
                                 bin,
                                 broadcast,
                                 broadcast_backward,
                                 square_totals,
                                 multiply,
                                 normalize_backward,
                                 deviation_totals,
                                 combine,
                                 combine_backward,
                                 mean_probability,
                                 likelihood,
                                 bin_masses,
                                 spread_bins};

}  // namespace tailrl::TAILRL_ISA
