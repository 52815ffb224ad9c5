#include "kernels.h"

namespace tailrl::TAILRL_ISA {

extern const Kernels kKernels = {rank,   moments,        cdf,      tails, summarize, survey,
                                 select, group_extremes, penalize, bin,   broadcast};

}  // namespace tailrl::TAILRL_ISA
