#include "inspector.h"

#include <algorithm>

namespace tailrl {
namespace {

constexpr Py_ssize_t kLongestList = 64;

py::object call(const py::object& function) { return checked(PyObject_CallNoArgs(function.ptr())); }

py::object call(const py::object& function, py::handle argument) {
  return checked(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

bool is_true(const py::object& flag) { return flag.ptr() == Py_True; }

// Appends a letter for the kind of a value, and then its bytes.
template <class T>
void append(std::string& text, char kind, T value) {
  text.push_back(kind);
  text.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// Appends None, a bool, an int64 or a float. Returns false for anything else, subclasses too.
bool describe_scalar(PyObject* value, std::string& text) {
  int overflow = 0;
  if (value == Py_None || PyBool_Check(value)) {
    text.push_back(value == Py_None ? 'N' : value == Py_True ? 'T' : 'F');
  } else if (PyFloat_CheckExact(value)) {
    append(text, 'f', PyFloat_AS_DOUBLE(value));
  } else if (PyLong_CheckExact(value)) {
    append(text, 'i', PyLong_AsLongLongAndOverflow(value, &overflow));
  } else {
    return false;
  }
  return overflow == 0;
}

// Does the same for a short list or tuple of those.
bool describe_sequence(PyObject* sequence, std::string& text) {
  const Py_ssize_t size = PySequence_Fast_GET_SIZE(sequence);
  PyObject** const items = PySequence_Fast_ITEMS(sequence);
  append(text, 's', size);
  return size <= kLongestList &&
         std::all_of(items, items + size, [&](PyObject* x) { return describe_scalar(x, text); });
}

}  // namespace

Inspector::Inspector(py::handle dispatcher)
    : tensor_type_(dispatcher.attr("tensor_type")),
      keys_of_thread_(dispatcher.attr("keys_of_thread")),
      keys_of_tensor_(dispatcher.attr("keys_of_tensor")),
      has_torch_function_(dispatcher.attr("has_torch_function")),
      is_profiling_(dispatcher.attr("is_profiling")),
      forward_level_(dispatcher.attr("forward_level")),
      is_grad_enabled_(dispatcher.attr("is_grad_enabled")) {
  for (const py::handle keys : dispatcher.attr("plain")) plain_.push_back(keys.cast<uint64_t>());
}

uint64_t Inspector::if_plain(const py::object& keys) const {
  const uint64_t bits = PyLong_AsUnsignedLongLongMask(raw_repr_.call(keys).ptr());
  return std::find(plain_.begin(), plain_.end(), bits) == plain_.end() ? 0 : bits;
}

uint64_t Inspector::keys_of_thread() const {
  if (is_true(call(is_profiling_)) || PyLong_AsLong(call(forward_level_).ptr()) >= 0) return 0;
  return if_plain(call(keys_of_thread_));
}

uint64_t Inspector::keys_of_tensor(py::handle value) const {
  if (!py::type::handle_of(value).is(tensor_type_)) return 0;
  return is_true(call(has_torch_function_, value)) ? 0 : if_plain(call(keys_of_tensor_, value));
}

py::object Inspector::is_tracked(const py::tuple& tensors) const {
  if (!keys_of_thread()) return py::none();
  bool requires_grad = false;
  for (const py::handle value : tensors) {
    if (value.is_none()) continue;
    if (!keys_of_tensor(value)) return py::none();
    requires_grad |= is_true(requires_grad_.of(value));
  }
  return py::bool_(requires_grad && is_true(call(is_grad_enabled_)));
}

bool Inspector::describe(py::handle value, std::string& text) const {
  if (describe_scalar(value.ptr(), text)) return true;
  if (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr())) {
    return describe_sequence(value.ptr(), text);
  }
  const uint64_t keys = keys_of_tensor(value);
  if (!keys) return false;
  const bool is_tracked = is_true(requires_grad_.of(value)) && is_true(call(is_grad_enabled_));
  append(text, is_tracked ? 'g' : 't', keys);
  append(text, 'd', dtype_.of(value).ptr());  // torch keeps its types alive.
  return describe_scalar(get_device_.call(value).ptr(), text) &&
         describe_sequence(shape_.of(value).ptr(), text);
}

py::object Inspector::signature(const py::tuple& given, const py::dict& named) const {
  const uint64_t keys = keys_of_thread();
  if (!keys) return py::none();
  std::string text;
  text.reserve(256);
  append(text, 'k', keys);
  for (const py::handle value : given) {
    if (!describe(value, text)) return py::none();
  }
  for (const auto& [name, value] : named) {
    Py_ssize_t size;
    const char* const letters = PyUnicode_AsUTF8AndSize(name.ptr(), &size);
    if (!letters) throw py::error_already_set();
    append(text, 'n', size);
    text.append(letters, size);
    if (!describe(value, text)) return py::none();
  }
  return py::bytes(text);
}

}  // namespace tailrl
