#include "quick_checks.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "items.h"

namespace seqfuse::python {
namespace {

enum Verdict : uint8_t { kPlain, kNeedsGradient, kNotPlain };

nb::handle Name(const char* text) { return PyUnicode_InternFromString(text); }

bool IsTrue(nb::handle value) { return value.is(nb::handle(Py_True)); }

// The places of the Python objects in the tuple `known`.
enum Known : uint8_t { kTensor, kParameter, kFrozenWeight, kStrided, kFloats };

bool IsOrdinary(nb::handle tensor, const nb::tuple& known) {
  return tensor.type().is(Item(known, kTensor)) || tensor.type().is(Item(known, kParameter));
}

bool IsOnCpu(nb::handle tensor) {
  static const nb::handle is_cpu = Name("is_cpu");
  return IsTrue(tensor.attr(is_cpu));
}

bool IsDenseOnCpu(nb::handle data, const nb::tuple& known) {
  static const nb::handle is_nested = Name("is_nested"), layout = Name("layout"),
                          dtype = Name("dtype");
  return IsOrdinary(data, known) && IsOnCpu(data) && !IsTrue(data.attr(is_nested)) &&
         nb::getattr(data, layout).is(Item(known, kStrided)) &&
         PySequence_Contains(Item(known, kFloats).ptr(), nb::getattr(data, dtype).ptr()) == 1;
}

// What a kernel reads for this entry in a frozen weight's place: its packed matrix, or the values
// that it keeps. Null if it has no such thing now, or if `is_packable` does not know the entry yet.
nb::object OperandOf(nb::handle weight, nb::handle entry, const nb::dict& is_packable) {
  static const nb::handle packed = Name("packed"), kept = Name("kept");
  const nb::handle packable = PyDict_GetItem(is_packable.ptr(), entry.ptr());
  return packable ? FormOf(weight, IsTrue(packable) ? packed : kept) : nb::object();
}

// Whether the kernels can take these tensors as they are. The first is the data. If the verdict is
// kPlain, each frozen weight in `tensors` has been replaced with its operand.
int Survey(const nb::dict& tensors, const nb::tuple& known, const nb::dict& is_packable,
           bool grad_enabled) {
  static const nb::handle requires_grad = Name("requires_grad");
  struct Replacement {
    nb::handle name, weight;
    nb::object operand;
  };
  std::vector<Replacement> replacements;
  bool is_data = true, needs_gradient = false;
  const auto note_gradient = [&](nb::handle tensor) {
    if (grad_enabled && !needs_gradient) needs_gradient = IsTrue(tensor.attr(requires_grad));
  };
  for (const auto [name, tensor] : tensors) {
    if (tensor.is_none()) continue;
    if (tensor.type().is(Item(known, kFrozenWeight))) {
      replacements.reserve(tensors.size());
      replacements.push_back({name, tensor, OperandOf(tensor, name, is_packable)});
      if (!replacements.back().operand) return kNotPlain;
      continue;
    }
    if (!IsOrdinary(tensor, known) || IsNegated(tensor)) return kNotPlain;
    if (std::exchange(is_data, false) && !IsOnCpu(tensor)) return kNotPlain;
    note_gradient(tensor);
  }
  // Last, as a frozen weight answers through Python.
  for (const Replacement& frozen : replacements) note_gradient(frozen.weight);
  if (needs_gradient) return kNeedsGradient;
  for (const auto& [name, weight, operand] : replacements)
    PyDict_SetItem(tensors.ptr(), name.ptr(), operand.ptr());
  return kPlain;
}

// The fields of a Guard; see guard/_guard.py.
enum GuardField : uint8_t { kMethods, kAttributes, kContents, kInner, kTables };

nb::tuple FieldOf(const nb::tuple& guard, GuardField field) {
  return nb::borrow<nb::tuple>(Item(guard, field));
}

// It compares addresses alone, and looks ahead, since none of this is likely to be in a cache.
bool HasContents(const nb::tuple& guard, nb::handle module, nb::handle own) {
  constexpr size_t kLookahead = 8;
  const nb::tuple contents = FieldOf(guard, kContents), tables = FieldOf(guard, kTables);
  size_t next = 0;
  const auto matches = [&, count = contents.size()](nb::handle now) {
    const size_t place = next++;
    return place < count &&
           (Item(contents, place).is(now) || Item(contents, place).is(Py_Ellipsis));
  };
  const auto table_matches = [&](nb::handle table) {
    if (PyDict_Check(table.ptr()) == 0) {
      if (PyList_Check(table.ptr()) == 0) return false;
      const auto list = nb::borrow<nb::list>(table);
      return std::all_of(list.begin(), list.end(), matches) && matches(Py_None);
    }
    PyObject *key = nullptr, *value = nullptr;
    Py_ssize_t at = 0;
    for (Py_ssize_t left = NB_DICT_GET_SIZE(table.ptr()); left > 0; --left) {
      PyDict_Next(table.ptr(), &at, &key, &value);
      if (!matches(key) || !matches(value)) return false;
    }
    return matches(Py_None);
  };
  if (!matches(module.type())) return false;
  for (const nb::handle inner : FieldOf(guard, kInner)) {
    if (!matches(inner.type())) return false;
  }
  if (!table_matches(own)) return false;
  for (size_t i = 0, count = tables.size(); i < count; ++i) {
    if (i + kLookahead < count) __builtin_prefetch(Item(tables, i + kLookahead).ptr());
    if (!table_matches(Item(tables, i))) return false;
  }
  return true;
}

// The __get__ of a classmethod that gives its `other` to code at its `places`, each a (code object,
// line). PyTorch drops an exception from the look-up, so one that ran Python could lose Ctrl-C.
nb::object GetExceptAt(nb::handle method, nb::handle /*instance*/, nb::handle type) {
  static const nb::handle places = Name("places"), other = Name("other"),
                          function = Name("__func__"), get = Name("__get__");
  if (PyFrameObject* frame = PyEval_GetFrame()) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    for (const nb::handle place : nb::tuple(method.attr(places))) {
      if (Item(place, 0).is(code) && nb::cast<int>(Item(place, 1)) == PyFrame_GetLineNumber(frame))
        return method.attr(other);
    }
  }
  return method.attr(function).attr(get)(type);
}

}  // namespace

bool IsNegated(nb::handle tensor) {
  static const nb::handle is_neg = Name("is_neg");
  return IsTrue(tensor.attr(is_neg)());
}

nb::object FormOf(nb::handle weight, nb::handle form) {
  static const nb::handle fold = Name("fold");
  if (nb::bool_(weight.attr(fold))) return {};  // Its rows are not the matrix's.
  const nb::object operand = weight.attr(form);
  return operand.is_none() ? nb::object() : operand;
}

nb::object DictOf(nb::handle object) {
  nb::object own = nb::steal(PyObject_GenericGetDict(object.ptr(), nullptr));
  if (!own) throw nb::python_error();
  return own;
}

bool Holds(const nb::tuple& guard, nb::handle module) {
  const nb::object own = DictOf(module);
  bool is_first = true;
  for (const nb::handle method : FieldOf(guard, kMethods)) {
    const nb::handle name = Item(method, 0);
    if (!nb::getattr(module.type(), name).is(Item(method, 1))) return false;
    if (!std::exchange(is_first, false) && Lookup(own, name)) return false;
  }
  if (!FieldOf(guard, kContents).empty() && !HasContents(guard, module, own)) return false;
  const nb::tuple attributes = FieldOf(guard, kAttributes);
  return std::all_of(attributes.begin(), attributes.end(), [](nb::handle attribute) {
    return nb::getattr(Item(attribute, 0), Item(attribute, 1), nb::none()).is(Item(attribute, 2));
  });
}

void BindQuickChecks(nb::module_& module) {
  module.attr("PLAIN") = int{kPlain};
  module.attr("NEEDS_GRADIENT") = int{kNeedsGradient};
  module.def("get_except_at", GetExceptAt, nb::arg(), nb::arg().none(), nb::arg());
  module.def("survey", Survey);
  module.def("is_dense_on_cpu", IsDenseOnCpu);
  module.def("holds", Holds);
}

}  // namespace seqfuse::python
