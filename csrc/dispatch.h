// Which instruction sets this machine can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "arguments.h"

namespace tailrl {

// Slowest first. "baseline" is always there.
std::vector<std::pair<std::string, const Kernels*>> usable_kernels();

}  // namespace tailrl
