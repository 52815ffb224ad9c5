// Reads torch tensors through their Python attributes, so that no torch header is needed and one
// build serves every release. tailrl_kernels._backends.cpu has checked their shapes and devices.
//
// These types hold Python objects. A binding that runs without the GIL must take them by reference.
#pragma once

#include "attribute.h"
#include "grouping.h"

namespace tailrl {

// Tells this module torch's types: pairs of a torch.dtype and the number of its DType.
void learn_dtypes(const py::dict& numbers);

// An input with any strides, or None.
struct Tensor {
  void read(py::handle tensor);

  Array array{};
  Rows rows{};             // Of the last dimension.
  Rows rows_of_vectors{};  // Of the dimension before it.
  py::object held;         // A copy, if one was needed.
};

// An input as contiguous memory, or None.
struct Contiguous {
  void read(py::handle tensor);

  template <class T>
  const T* as() const {
    return static_cast<const T*>(data);
  }

  const void* data = nullptr;
  int64_t size = 0;
  py::object held;
};

// A contiguous tensor that has not been written yet, or None.
struct Result {
  void read(py::handle tensor);
  void fill_with_nan() const;
  Output output() const { return {data, dtype == DType::kF64}; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  void* data = nullptr;
  int64_t bytes = 0;
  DType dtype = DType::kF32;
};

// The Layout of tailrl_kernels/_core/types.py.
struct Layout {
  void read(py::handle layout);
  GroupArguments of(Rows rows) const;

  Contiguous offsets, ids;
  Tensor mask;
  int64_t max_group_size = INT64_MAX;
};

// Lets a binding take one of these types as an argument.
template <class Type>
struct ReadingCaster {
  PYBIND11_TYPE_CASTER(Type, py::detail::const_name("object"));
  bool load(py::handle source, bool) {
    value.read(source);
    return true;
  }
};

}  // namespace tailrl

namespace pybind11::detail {
template <>
struct type_caster<tailrl::Tensor> : tailrl::ReadingCaster<tailrl::Tensor> {};
template <>
struct type_caster<tailrl::Contiguous> : tailrl::ReadingCaster<tailrl::Contiguous> {};
template <>
struct type_caster<tailrl::Result> : tailrl::ReadingCaster<tailrl::Result> {};
template <>
struct type_caster<tailrl::Layout> : tailrl::ReadingCaster<tailrl::Layout> {};
}  // namespace pybind11::detail
