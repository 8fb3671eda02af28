#include "quick_checks.h"

namespace seqfuse::python {
namespace {

enum Verdict : uint8_t { kPlain, kNeedsGradient, kNotPlain };

int Survey(const nb::dict& tensors, nb::handle tensor_type, nb::handle parameter_type,
           bool grad_enabled) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  bool needs_gradient = false;
  for (const auto [name, tensor] : tensors) {
    if (tensor.is_none()) continue;
    if (!tensor.type().is(tensor_type) && !tensor.type().is(parameter_type)) return kNotPlain;
    // DLPack would drop a pending negation.
    if (nb::cast<bool>(tensor.attr(is_neg)())) return kNotPlain;
    if (grad_enabled && !needs_gradient)
      needs_gradient = nb::cast<bool>(tensor.attr(requires_grad));
  }
  return needs_gradient ? kNeedsGradient : kPlain;
}

// Whether `held` is still each object's type, and then each table's keys and values with None after
// them. It compares addresses alone, and looks ahead, since none of this is likely to be in a
// cache.
bool Unchanged(const nb::tuple& objects, const nb::tuple& tables, const nb::tuple& held) {
  constexpr size_t kLookahead = 8;
  size_t next = 0;
  const auto matches = [&, count = held.size()](const void* now) {
    const size_t place = next++;
    return place < count && PyTuple_GET_ITEM(held.ptr(), place) == now;
  };
  for (const nb::handle object : objects) {
    if (!matches(object.type().ptr())) return false;
  }
  for (size_t i = 0, count = tables.size(); i < count; ++i) {
    if (i + kLookahead < count) __builtin_prefetch(PyTuple_GET_ITEM(tables.ptr(), i + kLookahead));
    PyObject* table = PyTuple_GET_ITEM(tables.ptr(), i);
    if (PyDict_Check(table) == 0) return false;
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t at = 0;
         PyDict_GET_SIZE(table) > 0 && PyDict_Next(table, &at, &key, &value) != 0;) {
      if (!matches(key) || !matches(value)) return false;
    }
    if (!matches(Py_None)) return false;
  }
  return true;
}

}  // namespace

void BindQuickChecks(nb::module_& module) {
  module.attr("PLAIN") = int{kPlain};
  module.attr("NEEDS_GRADIENT") = int{kNeedsGradient};
  module.def("survey", Survey);
  module.def("unchanged", Unchanged);
}

}  // namespace seqfuse::python
