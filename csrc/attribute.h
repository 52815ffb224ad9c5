// Calls into Python with less overhead than pybind11's own way, which a small call would notice.
#pragma once

#include <pybind11/pybind11.h>

namespace tailrl {

namespace py = pybind11;

// Takes over the result of a function of Python's C API, or throws its error.
inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// An attribute's name, which is made once. Making it is most of the cost of reading one.
class Attribute {
 public:
  explicit Attribute(const char* text) : name_(PyUnicode_InternFromString(text)) {}
  py::object of(py::handle owner) const { return checked(PyObject_GetAttr(owner.ptr(), name_)); }
  py::object call(py::handle owner) const {
    return checked(PyObject_CallMethodNoArgs(owner.ptr(), name_));
  }

 private:
  PyObject* const name_;
};

}  // namespace tailrl
