#include "dispatch.h"

namespace tailrl {

// clang-format off
namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
// clang-format on

std::vector<std::pair<std::string, const Kernels*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> usable = {{"baseline", &baseline::kKernels}};
#ifdef TAILRL_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2");
#ifdef TAILRL_EMULATE_AVX512
  const bool has_avx512 = has_avx2;
#else
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
#endif
  if (has_avx2) usable.emplace_back("avx2", &avx2::kKernels);
  if (has_avx512) usable.emplace_back("avx512", &avx512::kKernels);
#endif
  return usable;
}

}  // namespace tailrl
