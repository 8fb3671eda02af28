#include "replay.h"

#include <algorithm>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <nanobind/stl/string_view.h>

#include "bound_operator.h"
#include "items.h"
#include "plan/plan_cache.h"
#include "platform/huge_pages.h"
#include "quick_checks.h"

namespace seqfuse::python {
namespace {

// The fields are those of _Recording and _Library in _replay.py. It holds no tensor, so it keeps no
// memory alive, and nothing that leads to its module, which the collector could not see.
class Replay {
 public:
  Replay(const BoundOperator& op, nb::handle recording, nb::handle library)
      : description_(op.description()),
        tensors_(description_),
        arguments_(recording.attr("arguments")),
        result_(recording.attr("result")),
        mirror_name_(recording.attr("mirror_name")),
        guard_(recording.attr("guard")),
        parameters_(recording.attr("parameters")),
        parameters_name_(library.attr("parameters_name")),
        allocate_(library.attr("allocate")),
        count_threads_(library.attr("count_threads")),
        obstacles_(library.attr("obstacles")) {
    for (const nb::handle input : recording.attr("inputs"))
      layouts_.push_back(ViewOf(input, held_));
    std::vector<detail::Place> places;
    const nb::object entries = recording.attr("entries");
    for (const nb::handle entry : entries)
      places.push_back(description_.FindEntry(nb::cast<std::string_view>(Item(entry, 0))));
    tensors_.MakeRoom(places);
    for (const nb::handle entry : entries) {
      Tensor& view = tensors_[places[feeds_.size()]] = ViewOf(Item(entry, 1), held_);
      feeds_.push_back({&view, nb::cast<size_t>(Item(entry, 2))});
    }
    const std::shared_ptr<void> options = op.ParseOptions(recording.attr("options"));
    plan_ = detail::CachedPlan(description_, std::nullopt, tensors_.get(), options.get());
    held_.clear();
  }

  // None if this call is not like the recorded one, or fails. The ordinary way then deals with it.
  nb::object Run(nb::handle module, nb::handle arguments) {
    if (std::exchange(is_running_, true)) return nb::none();  // On another thread.
    const auto finish = [](Replay* replay) {
      replay->addresses_.clear();
      replay->held_.clear();
      replay->is_running_ = false;
    };
    const std::unique_ptr<Replay, decltype(finish)> running(this);
    try {
      if (!(TakeArguments(arguments_, arguments) && Holds(guard_, module) &&
            TakeParameters(module) && IsUndisturbed()))
        return nb::none();
      nb::object result = Allocate(result_);
      for (const Feed& feed : feeds_) feed.view->data = addresses_[feed.source];
      const int threads = nb::cast<int>(count_threads_());
      {
        const nb::gil_scoped_release unlocked;
        plan_->Run({.threads = threads}, tensors_.get());
      }
      return result;
    } catch (const Error&) {
      return nb::none();
    }
  }

 private:
  // An operand of the kernel, which starts where one of the call's inputs or results does.
  struct Feed {
    Tensor* view;
    size_t source;
  };

  bool TakeInput(nb::handle input) {
    const Tensor view = ViewOf(input, held_);
    if (!SameButForAddress(view, layouts_[addresses_.size()])) return false;
    held_.push_back(nb::borrow(input));
    addresses_.push_back(view.data);
    return true;
  }

  // `pattern` is the value's type, or for a tuple, its items' patterns.
  bool TakeArguments(nb::handle pattern, nb::handle value) {
    if (PyTuple_CheckExact(pattern.ptr())) {
      const size_t count = nb::len(pattern);
      if (!PyTuple_CheckExact(value.ptr()) || nb::len(value) != count) return false;
      for (size_t i = 0; i < count; ++i) {
        if (!TakeArguments(Item(pattern, i), Item(value, i))) return false;
      }
      return true;
    }
    return value.type().is(pattern) && (value.is_none() || (!IsNegated(value) && TakeInput(value)));
  }

  bool TakeParameter(nb::handle expected, nb::handle parameter) {
    const nb::handle kind = Item(expected, 1), form = Item(expected, 2);
    if (form.is_none()) return TakeArguments(kind, parameter);
    const nb::object operand = parameter.type().is(kind) ? FormOf(parameter, form) : nb::object();
    return operand && TakeInput(operand);
  }

  bool TakeParameters(nb::handle module) {
    const nb::object own = DictOf(module), table = nb::borrow(Lookup(own, parameters_name_)),
                     mirror = nb::borrow(Lookup(own, mirror_name_));
    const size_t count = parameters_.size();
    if (!table || !nb::isinstance<nb::dict>(table) || nb::len(table) != count) return false;
    if (mirror && !(PyList_CheckExact(mirror.ptr()) && nb::len(mirror) == count)) return false;
    Py_ssize_t at = 0, index = 0;
    return std::all_of(parameters_.begin(), parameters_.end(), [&](nb::handle expected) {
      PyObject *name = nullptr, *parameter = nullptr;
      return PyDict_Next(table.ptr(), &at, &name, &parameter) != 0 && Item(expected, 0).is(name) &&
             (!mirror || parameter == PyList_GetItem(mirror.ptr(), index++)) &&
             TakeParameter(expected, nb::borrow(parameter));  // Held, as other threads may run.
    });
  }

  bool IsUndisturbed() const {
    return std::none_of(obstacles_.begin(), obstacles_.end(),
                        [](nb::handle ask) { return PyObject_IsTrue(ask().ptr()) != 0; });
  }

  // `pattern` is a list of the allocator's arguments, or for a tuple, its items' patterns.
  nb::object Allocate(nb::handle pattern) {
    if (PyTuple_CheckExact(pattern.ptr())) {
      nb::list items;
      for (const nb::handle item : nb::borrow<nb::tuple>(pattern)) items.append(Allocate(item));
      return nb::tuple(items);
    }
    nb::object tensor = nb::steal(PyObject_CallObject(allocate_.ptr(), nb::tuple(pattern).ptr()));
    if (!tensor) throw nb::python_error();
    const Tensor view = ViewOfNew(tensor, held_);
    AskForHugePages(view.data, view.size() * SizeOf(view.dtype));
    addresses_.push_back(view.data);
    return tensor;
  }

  const detail::Description& description_;
  detail::LooseTensors tensors_;
  std::shared_ptr<const detail::Plan> plan_;
  std::vector<Tensor> layouts_;  // Of the inputs.
  std::vector<Feed> feeds_;

  nb::object arguments_, result_, mirror_name_;
  nb::tuple guard_, parameters_;
  nb::object parameters_name_, allocate_, count_threads_;
  nb::tuple obstacles_;

  // Of the call that is running.
  bool is_running_ = false;
  std::vector<void*> addresses_;  // The inputs', and then the results'.
  std::vector<nb::object> held_;
};

}  // namespace

void BindReplay(nb::module_& module) {
  nb::class_<Replay>(module, "Replay")
      .def(nb::init<const BoundOperator&, nb::handle, nb::handle>())
      .def("run", &Replay::Run);
}

}  // namespace seqfuse::python
