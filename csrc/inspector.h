// Looks at a call's arguments for tailrl_kernels/_dispatch, in half the time that Python takes.
// shortcut.py says what makes a call plain, and plans.py what its signature is for.
#pragma once

#include <string>
#include <vector>

#include "attribute.h"

namespace tailrl {

class Inspector {
 public:
  // `dispatcher` is the Dispatcher of internals.py.
  explicit Inspector(py::handle dispatcher);

  // Returns None unless the thread and all tensors are plain, and else whether autograd would
  // record a call on them. Absent tensors are None.
  py::object is_tracked(const py::tuple& tensors) const;

  // Returns bytes that tell all of a call but its tensors' contents and strides. None if it is not
  // plain, or if an argument is not a tensor, None, a number or a short list of numbers.
  py::object signature(const py::tuple& given, const py::dict& named) const;

 private:
  // These return the dispatch keys, or 0 for a thread or a tensor that is not plain.
  uint64_t keys_of_thread() const;
  uint64_t keys_of_tensor(py::handle value) const;
  uint64_t if_plain(const py::object& keys) const;

  bool describe(py::handle value, std::string& text) const;

  const py::object tensor_type_, keys_of_thread_, keys_of_tensor_, has_torch_function_;
  const py::object is_profiling_, forward_level_, is_grad_enabled_;
  std::vector<uint64_t> plain_;
  const Attribute raw_repr_{"raw_repr"}, requires_grad_{"requires_grad"};
  const Attribute dtype_{"dtype"}, shape_{"shape"}, get_device_{"get_device"};
};

}  // namespace tailrl
