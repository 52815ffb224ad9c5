// A stand-in for NVIDIA's driver, under which Triton's own driver and C launcher run. It has two
// H100s that load any module and run nothing. A launch is counted, and shown to a hook.
#include <atomic>
#include <cstdint>

namespace {

struct Config {  // The start of CUlaunchConfig.
  unsigned grid[3], block[3], shared;
  void* stream;
};
using Hook = void (*)(const Config*, void* function, void** parameters);

std::atomic<uintptr_t> last_handle{0};

int give(int* result, int value) { return *result = value, 0; }

}  // namespace

extern "C" {

long launches;
Hook hook;

int cuLaunchKernelEx(const Config* config, void* function, void** parameters, void**) {
  __atomic_add_fetch(&launches, 1, __ATOMIC_RELAXED);
  if (hook) hook(config, function, parameters);
  return 0;
}

int cuDeviceGetAttribute(int* result, int attribute, int) {
  switch (attribute) {
    case 10:
      return give(result, 32);  // Threads per warp.
    case 12:
      return give(result, 65536);  // Registers per block.
    case 16:
      return give(result, 132);  // Multiprocessors.
    case 75:
      return give(result, 9);  // The capability,
    case 76:
      return give(result, 0);  // and its minor number.
    case 81:
      return give(result, 233472);  // Shared memory per multiprocessor,
    case 97:
      return give(result, 232448);  // and per block.
    default:
      return give(result, 1);
  }
}

// Attribute 0 is the most threads per block.
int cuFuncGetAttribute(int* result, int attribute, void*) {
  return give(result, attribute == 0 ? 1024 : 0);
}

int cuModuleLoadData(uintptr_t* module, const void*) { return *module = ++last_handle, 0; }
int cuModuleGetFunction(uintptr_t* found, uintptr_t module, const char*) {
  return *found = module, 0;
}
int cuPointerGetAttribute(uint64_t* found, int, uint64_t pointer) { return *found = pointer, 0; }
int cuCtxGetCurrent(uintptr_t* context) { return *context = 1, 0; }
int cuGetErrorString(int, const char** text) { return *text = "an error of the stand-in", 0; }
int cuDeviceGet(int* device, int index) { return give(device, index); }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuStreamIsCapturing(void*, int* status) { return give(status, 0); }

int cuCtxGetDevice() { return 0; }
int cuCtxGetLimit() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuCtxSetLimit() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuFuncSetCacheConfig() { return 0; }
int cuInit() { return 0; }
int cuModuleUnload() { return 0; }

}  // extern "C"
