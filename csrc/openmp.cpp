#include "openmp.h"

#include <dlfcn.h>

#include <stdexcept>

namespace tailrl {
namespace {

// Looks for a function in a library, and in those that it depends on.
template <class Function>
bool find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

bool find_all(void* library) {
  return library && find(library, "GOMP_parallel", openmp.parallel) &&
         find(library, "GOMP_barrier", openmp.barrier) && find(library, "GOMP_task", openmp.task) &&
         find(library, "GOMP_taskwait", openmp.taskwait);
}

}  // namespace

OpenMP openmp;

void find_openmp() {
  if (find_all(dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD))) return;
  if (find_all(dlopen("libgomp.so.1", RTLD_NOW))) return;  // torch was built without OpenMP.
  throw std::runtime_error(
      "neither torch nor this machine has an OpenMP library. Get one with `apt install libgomp1`, "
      "`dnf install libgomp` or `conda install -c conda-forge libgomp`");
}

}  // namespace tailrl
