#include "tensors.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "runtime.h"

namespace tailrl {
namespace {

struct Known {
  Attribute contiguous{"contiguous"}, data_ptr{"data_ptr"}, dtype{"dtype"};
  Attribute is_contiguous{"is_contiguous"}, nbytes{"nbytes"}, numel{"numel"}, shape{"shape"};
  std::vector<std::pair<PyObject*, DType>> dtypes;  // torch keeps these alive.
};

const Known* known = nullptr;

void* address_of(py::handle tensor) { return PyLong_AsVoidPtr(known->data_ptr.call(tensor).ptr()); }

int64_t integer(py::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

DType dtype_of(py::handle tensor) {
  const py::object given = known->dtype.of(tensor);
  for (const auto& [torchs, ours] : known->dtypes) {
    if (torchs == given.ptr()) return ours;
  }
  throw py::type_error("no kernel reads " + std::string(py::str(given)));
}

}  // namespace

void learn_dtypes(const py::dict& numbers) {
  auto* const learnt = new Known;  // It lives as long as the process.
  for (const auto& [dtype, number] : numbers) {
    learnt->dtypes.emplace_back(dtype.ptr(), static_cast<DType>(integer(number)));
  }
  known = learnt;
}

void Tensor::read(py::handle tensor) {
  if (tensor.is_none()) return;
  const py::tuple shape = known->shape.of(tensor);
  rows = rows_of_vectors = {1, 1};
  for (const py::handle size : shape) {
    rows_of_vectors = rows;
    rows = {rows.count * rows.width, integer(size)};
  }
  if (known->is_contiguous.call(tensor).ptr() == Py_True) {
    array = {address_of(tensor), dtype_of(tensor), 1, 1, 1};
    return;
  }
  held = tensor.attr("reshape")(-1, rows.width);  // A view, unless the rows have no common stride.
  const py::tuple strides = held.attr("stride")();
  array = {address_of(held), dtype_of(held), rows.width, integer(strides[0]), integer(strides[1])};
}

void Contiguous::read(py::handle tensor) {
  if (tensor.is_none()) return;
  held = known->contiguous.call(tensor);
  data = address_of(held);
  size = integer(known->numel.call(held));
}

void Result::read(py::handle tensor) {
  if (tensor.is_none()) return;
  data = address_of(tensor);
  bytes = integer(known->nbytes.of(tensor));
  dtype = dtype_of(tensor);
  advise_huge_pages(data, bytes);
}

void Result::fill_with_nan() const {
  if (dtype == DType::kF64) {
    std::fill_n(as<double>(), bytes / sizeof(double), std::numeric_limits<double>::quiet_NaN());
  } else {
    std::fill_n(as<float>(), bytes / sizeof(float), std::numeric_limits<float>::quiet_NaN());
  }
}

void Layout::read(py::handle layout) {
  const auto fields = py::cast<py::tuple>(layout);
  if (fields.size() != 4) throw py::type_error("a layout has four fields");
  auto field = [&](int i) { return py::handle(PyTuple_GET_ITEM(fields.ptr(), i)); };
  offsets.read(field(0));
  ids.read(field(1));
  mask.read(field(2));
  if (!field(3).is_none()) max_group_size = integer(field(3));
}

GroupArguments Layout::of(Rows rows) const {
  const GroupsBy kind = ids.held       ? GroupsBy::kIds
                        : offsets.held ? GroupsBy::kOffsets
                                       : GroupsBy::kRows;
  const Contiguous& index = ids.held ? ids : offsets;
  return {kind, rows, index.as<int64_t>(), index.size, mask.array, max_group_size};
}

}  // namespace tailrl
