#include "quick_checks.h"

#include <utility>
#include <vector>

namespace seqfuse::python {
namespace {

enum Verdict : uint8_t { kPlain, kNeedsGradient, kNotPlain };

nb::handle Name(const char* text) { return PyUnicode_InternFromString(text); }

bool IsTrue(nb::handle value) { return value.is(nb::handle(Py_True)); }

// The packed matrix that a frozen weight has for this entry, or null.
nb::object PackedMatrix(nb::handle weight, nb::handle one_matrix, nb::handle entry,
                        nb::handle packable) {
  static const nb::handle packed = Name("packed"), arrangement = Name("arrangement");
  const nb::object matrices = weight.attr(packed);
  const bool fits = !matrices.is_none() && nb::object(weight.attr(arrangement)).is(one_matrix) &&
                    PySet_Contains(packable.ptr(), entry.ptr()) == 1;
  return fits ? nb::object(matrices[0]) : nb::object();
}

// Whether the kernels can take these tensors as they are. `known` is (Tensor, Parameter,
// FrozenWeight, the layout of one matrix). If the verdict is kPlain, each frozen weight in
// `tensors` has been replaced with its packed matrix.
int Survey(const nb::dict& tensors, const nb::tuple& known, nb::handle packable,
           bool grad_enabled) {
  static const nb::handle is_cpu = Name("is_cpu"), is_complex = Name("is_complex"),
                          is_neg = Name("is_neg"), requires_grad = Name("requires_grad");
  const auto kind = [&](int index) { return nb::handle(PyTuple_GET_ITEM(known.ptr(), index)); };
  std::vector<std::pair<nb::handle, nb::object>> replacements;
  bool is_data = true, needs_gradient = false;
  for (const auto [name, tensor] : tensors) {
    if (tensor.is_none()) continue;
    if (tensor.type().is(kind(2))) {
      replacements.reserve(tensors.size());
      replacements.emplace_back(name, PackedMatrix(tensor, kind(3), name, packable));
      if (!replacements.back().second) return kNotPlain;
    } else if (!tensor.type().is(kind(0)) && !tensor.type().is(kind(1))) {
      return kNotPlain;
    } else if (IsTrue(tensor.attr(is_neg)())) {
      return kNotPlain;  // DLPack would drop a pending negation.
    }
    if (std::exchange(is_data, false) &&
        (!IsTrue(tensor.attr(is_cpu)) || IsTrue(tensor.attr(is_complex)()))) {
      return kNotPlain;
    }
    if (grad_enabled && !needs_gradient) needs_gradient = IsTrue(tensor.attr(requires_grad));
  }
  if (needs_gradient) return kNeedsGradient;
  for (const auto& [name, matrix] : replacements)
    PyDict_SetItem(tensors.ptr(), name.ptr(), matrix.ptr());
  return kPlain;
}

// Whether each (owner, name, value) still holds.
bool AttributesUnchanged(const nb::tuple& attributes) {
  for (const nb::handle attribute : attributes) {
    const auto part = [&](int i) { return nb::handle(PyTuple_GET_ITEM(attribute.ptr(), i)); };
    if (!nb::getattr(part(0), part(1), nb::none()).is(part(2))) return false;
  }
  return true;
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
  module.def("attributes_unchanged", AttributesUnchanged);
}

}  // namespace seqfuse::python
