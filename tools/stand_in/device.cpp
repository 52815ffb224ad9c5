// Gives a CPU build of PyTorch two `cuda` devices, whose memory is the host's.
//
// Tensors have CUDA's own dispatch keys, so all code takes the branches that it takes on a GPU.
// PyTorch's ops run their CPU kernels. What is modelled is what a CPU would forgive: tensors on
// mixed devices, memory that nothing wrote, waits for the device, and the rules of a CUDA graph.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/histc.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <torch/library.h>

#include <cstring>
#include <set>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IntArrayRef;
using c10::kCUDA;
using torch::jit::Stack;

constexpr DeviceIndex kDevices = 2;  // As in libcuda.cpp.
constexpr size_t kJunkBytes = 1 << 20;

struct Graph {
  std::vector<std::function<void()>> steps;
};

thread_local DeviceIndex current_device = 0;
thread_local int depth = 0;  // Above 0 within an op, whose own copies are no waits of the caller's.
Graph* capturing = nullptr;
bool warns_of_waits = false;

struct WithinOp {
  WithinOp() { ++depth; }
  ~WithinOp() { --depth; }
};

void wait_for_device(const std::string& cause) {
  if (depth > 0) return;
  TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing: ", cause);
  if (warns_of_waits) TORCH_WARN("called a synchronizing CUDA operation: ", cause);
}

bool is_recording() { return capturing && depth == 0; }

// ---- Devices and their memory ----

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    static const char* const uncached = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING");
    if (uncached && std::strcmp(uncached, "0") != 0 && capturing) wait_for_device("cudaMalloc");
    void* memory = c10::alloc_cpu(bytes);
    if (memory) std::memset(memory, 0xCD, std::min(bytes, kJunkBytes));
    return {memory, memory, c10::free_cpu, Device(kCUDA, current_device)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return c10::free_cpu; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

void select_device(DeviceIndex index) {
  TORCH_CHECK(index < kDevices, "CUDA error: invalid device ordinal");
  if (index >= 0) current_device = index;
}

// Work is done at once, so streams and events have nothing to order.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  using Stream = c10::Stream;
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void setDevice(Device device) const override { select_device(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device("synchronize"); }
};

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return kDevices; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex current_device() const override { return ::current_device; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &allocator; }
};

// ---- The ops that deal with memory itself ----

using Type = std::optional<c10::ScalarType>;
using Format = std::optional<c10::MemoryFormat>;
using Layout = std::optional<c10::Layout>;
using Place = std::optional<Device>;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA);

Tensor empty(IntArrayRef sizes, Type type, Layout, Place place, std::optional<bool>,
             Format format) {
  const c10::OptionalDeviceGuard guard(place);
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(type), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, Type type, Layout, Place place,
                     std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(place);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           c10::dtype_or_default(type));
}

const Tensor& resize(const Tensor& self, IntArrayRef sizes, Format) {
  if (self.sizes() == sizes) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const c10::Storage& storage = self.storage();
  const size_t needed = (self.storage_offset() + self.numel()) * self.element_size();
  if (needed > storage.nbytes()) {
    const c10::DeviceGuard guard(self.device());
    c10::DataPtr larger = allocator.allocate(needed);
    if (storage.nbytes() > 0) std::memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return self;
}

Tensor& set_whole_storage(Tensor& self, c10::Storage storage) {
  const int64_t size = storage.nbytes() / self.element_size();
  return set_storage(self, std::move(storage), 0, {size}, {1});
}

// The same memory as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  Tensor alias = at::from_blob(tensor.mutable_data_ptr(), tensor.sizes(), tensor.strides(),
                               at::dtype(tensor.dtype()));
  alias._set_neg(tensor.is_neg());
  return alias;
}

void copy_values(const Tensor& to, const Tensor& from) {
  const c10::impl::ExcludeDispatchKeyGuard guard(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  if (to.numel() > 0) on_host(to).copy_(on_host(from));
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta() || to.numel() == 0) return to;
  if (to.is_cuda() != from.is_cuda() && !non_blocking)
    wait_for_device(to.is_cuda() ? "a copy to the device" : "a copy to the host");
  if (is_recording()) capturing->steps.push_back([to, from] { copy_values(to, from); });
  copy_values(to, from);
  return to;
}

// How cpu_fallback writes an `out` argument.
Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  copy_values(to.resize_(from.sizes()), from);
  return to;
}

c10::Scalar item(const Tensor& self) {
  wait_for_device("item");
  return on_host(self).item();
}

// ---- All other ops ----

// On CUDA these read a count or a verdict on the host.
const std::set<std::string> kOpsThatWait = {
    "aten::_unique",       "aten::_unique2", "aten::unique_consecutive",
    "aten::unique_dim",    "aten::bincount", "aten::equal",
    "aten::masked_select", "aten::nonzero",  "aten::repeat_interleave"};

void check_arguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<Device> device;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    const auto check_device = [&](const Tensor& tensor) {
      const bool is_written = parameter.alias_info() && parameter.alias_info()->isWrite();
      if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0 && !is_written)) return;
      TORCH_CHECK(!device || device == tensor.device(),
                  "Expected all tensors to be on the same device, but found ", *device, " and ",
                  tensor.device(), " (", parameter.name(), " of ", schema.name(), ")");
      device = tensor.device();
    };
    const c10::IValue& argument = arguments[i];
    TORCH_CHECK(!argument.isGenerator(), "Expected a 'cuda' device type for generator");
    if (argument.isTensor()) {
      check_device(argument.toTensor());
    } else if (argument.isTensorList()) {
      for (const Tensor& tensor : argument.toTensorVector()) check_device(tensor);
    } else if (argument.isOptionalTensorList()) {  // Indices, which may be on the host.
      for (const std::optional<Tensor>& index : argument.toOptionalTensorVector())
        if (index && index->defined() && (index->is_cpu() || index->scalar_type() == at::kBool))
          wait_for_device("an index");
    }
  }
  if (kOpsThatWait.count(schema.name())) wait_for_device(schema.name());
}

void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  const WithinOp within;
  at::native::cpu_fallback(op, stack);
}

void run_op(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  check_arguments(schema, torch::jit::last(stack, schema.arguments().size()));
  if (!is_recording()) return run_on_cpu(op, stack);

  const Stack arguments = torch::jit::last(stack, schema.arguments().size()).vec();
  run_on_cpu(op, stack);
  const Stack results = torch::jit::last(stack, schema.returns().size()).vec();
  capturing->steps.push_back([op, arguments, results] {  // A replay writes where the capture did.
    Stack again = arguments;
    run_on_cpu(op, &again);
    for (size_t i = 0; i < results.size(); ++i)
      if (results[i].isTensor()) copy_values(results[i].toTensor(), again[i].toTensor());
  });
}

// CUDA's takes integers, and the CPU's does not.
Tensor histogram(const Tensor& self, int64_t bins, const c10::Scalar& low,
                 const c10::Scalar& high) {
  Tensor counts = self.new_empty({bins}, at::kDouble);
  return at::histc_out(counts, self.to(at::kDouble), bins, low, high).to(self.dtype());
}

}  // namespace

REGISTER_ALLOCATOR(kCUDA, &allocator)
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

namespace at {
using CUDAHooks = Hooks;  // PyTorch looks them up by this name.
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", ::empty);
  library.impl("empty_strided", ::empty_strided);
  library.impl("resize_", ::resize);
  library.impl("set_.source_Storage_storage_offset", ::set_storage);
  library.impl("set_.source_Storage", ::set_whole_storage);
  library.impl("copy_", ::copy);
  library.impl("_copy_from_and_resize", ::copy_and_resize);
  library.impl("_local_scalar_dense", ::item);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("histc", ::histogram);
  // Left to itself, it would choose a kernel that only CUDA has.
  library.impl("convolution", torch::CppFunction::makeFromBoxedFunction<&run_op>());
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_op>());
}

PYBIND11_MODULE(_stand_in_device, module) {
  namespace py = pybind11;
  py::class_<Graph>(module, "Graph").def(py::init<>()).def("replay", [](const Graph& graph) {
    for (const auto& step : graph.steps) step();
  });
  module.attr("devices") = int{kDevices};
  module.def("current_device", [] { return int{current_device}; });
  module.def("select_device", [](int index) { select_device(static_cast<DeviceIndex>(index)); });
  module.def("wait", wait_for_device);
  module.def("warn_of_waits", [](bool warns) { warns_of_waits = warns; });
  module.def("capture_into", [](Graph* graph) { capturing = graph; });
  module.def("is_capturing", [] { return capturing != nullptr; });
  module.def("enqueue", [](const std::function<void()>& step) {
    if (is_recording()) capturing->steps.push_back(step);
    step();
  });
}
