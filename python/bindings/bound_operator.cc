#include "bound_operator.h"

#include <nanobind/stl/string_view.h>

#include <bit>

#include "gpu_call.h"
#include "interrupts.h"
#include "items.h"
#include "packed_weight.h"
#include "plan/plan_cache.h"

namespace seqfuse::python {
namespace {

using detail::Option;
using detail::OptionValue;
using detail::Place;
using detail::Slot;

constexpr size_t kRecentForms = 8;

OptionValue ParseValue(const Option& option, nb::handle value) {
  std::string_view text;
  bool flag = false;
  int64_t integer = 0;
  double real = 0;
  if (!option.choices.empty()) {
    const auto found = std::ranges::find(option.choices, nb::try_cast(value, text) ? text : "");
    if (found != option.choices.end()) return int64_t{found - option.choices.begin()};
  } else if (std::holds_alternative<bool>(option.type)) {
    if (nb::try_cast(value, flag)) return flag;
    if (nb::try_cast(value, integer) && Range{0, 2}.contains(integer)) return integer == 1;
  } else if (std::holds_alternative<int64_t>(option.type)) {
    if (PyIndex_Check(value.ptr()) != 0 && nb::try_cast(value, integer)) return integer;
  } else if (nb::try_cast(value, real)) {
    return real;
  }
  Fail(option.name, " must be ", option.Expectation(), ", got ", nb::repr(value).c_str());
}

// Whether an option's value is one that cannot change, and was given before.
bool SameConstant(nb::handle value, nb::handle before) {
  PyObject* object = value.ptr();
  if (PyFloat_CheckExact(object) && PyFloat_CheckExact(before.ptr())) {
    return std::bit_cast<int64_t>(PyFloat_AsDouble(object)) ==
           std::bit_cast<int64_t>(PyFloat_AsDouble(before.ptr()));
  }
  if (!PyLong_CheckExact(object) && !PyUnicode_CheckExact(object))
    return value.is(before) && (value.is_none() || PyBool_Check(object));
  return value.type().is(before.type()) && value.equal(before);
}

}  // namespace

bool BoundOperator::Form::Fits(const nb::dict& other_options, const nb::tuple& other_wanted) const {
  if (options.size() != other_options.size() || !wanted.equal(other_wanted)) return false;
  auto before = options.begin();
  for (const auto [name, value] : other_options) {
    if (!name.equal((*before).first) || !SameConstant(value, (*before).second)) return false;
    ++before;
  }
  return true;
}

BoundOperator::BoundOperator(const detail::Description& description) : description_(description) {
  for (size_t i = 0; i < description.options.size(); ++i) {
    option_indices_[nb::cast(description.options[i].name)] = i;
  }
}

Place BoundOperator::Locate(nb::handle name) {
  const size_t slots = description_.slots.size();
  if (const nb::handle known = Lookup(places_, name)) {
    const auto code = nb::cast<size_t>(known);
    return {static_cast<int>(code % slots), code / slots};
  }
  const Place place = description_.FindEntry(nb::cast<std::string_view>(name));
  places_[name] = place.entry * slots + place.slot;
  return place;
}

std::vector<Place> BoundOperator::LocateAll(const nb::tuple& names) {
  std::vector<Place> places;
  for (const nb::handle name : names) places.push_back(Locate(name));
  return places;
}

std::vector<Given> BoundOperator::ViewAll(const nb::dict& tensors, Viewer view) {
  std::vector<Given> given;
  given.reserve(tensors.size());
  for (const auto [name, array] : tensors) {
    if (array.is_none()) continue;
    const Place place = Locate(name);
    const Slot& slot = description_.slots[place.slot];
    try {
      given.push_back({place, array, view(slot, array)});
    } catch (const Error& error) {
      Fail(slot.EntryName(place.entry), ": ", error.what());
    }
  }
  return given;
}

std::shared_ptr<void> BoundOperator::ParseOptions(const nb::dict& options) const {
  std::shared_ptr<void> parsed = description_.new_options(nullptr);
  for (const auto [name, value] : options) {
    const nb::handle index = Lookup(option_indices_, name);
    if (!index) Fail("there is no option named ", nb::str(name).c_str());
    const Option& option = description_.options[nb::cast<size_t>(index)];
    if (!value.is_none()) option.set(parsed.get(), ParseValue(option, value));
  }
  return parsed;
}

nb::list BoundOperator::Call(const nb::dict& tensors, const nb::dict& options,
                             const nb::tuple& wanted, bool save, const Allocator& allocator,
                             int threads, std::optional<int> implementation) {
  return NamingErrors(description_.name, [&] {
    std::vector<nb::object> keep_alive;
    keep_alive.reserve(tensors.size());
    const std::vector<Given> given = ViewAll(tensors, [&](const Slot& slot, nb::handle array) {
      const bool adds = array.type().is(nb::type<AddedTo>());
      Tensor tensor = ViewOf(adds ? nb::cast<AddedTo&>(array).array : array, keep_alive);
      tensor.accumulate = adds;
      return slot.has(detail::kWeight) && tensor.ndim() == 4 ? FromStoredPanels(tensor) : tensor;
    });
    const auto known = std::ranges::find_if(recent_, [&](Form& form) {
      return form.save == save && form.implementation == implementation &&
             form.arguments.Rebind(given) && form.Fits(options, wanted);
    });
    std::list<Form> taken;
    if (known != recent_.end()) {
      taken.splice(taken.end(), recent_, known);
    } else {
      const std::shared_ptr<void> parsed = ParseOptions(options);
      taken.push_back({Arguments(description_, given, LocateAll(wanted), parsed.get(), save),
                       nb::steal<nb::dict>(PyDict_Copy(options.ptr())), wanted, save,
                       implementation, parsed});
    }

    Form& form = taken.front();
    const void* bound = form.arguments.tensors();
    nb::list outputs = form.arguments.AllocateOutputs(given, allocator);
    if (!form.arguments.BindOutputs(outputs, keep_alive) || form.plan == nullptr)
      form.plan = detail::CachedPlan(description_, implementation, bound, form.parsed.get());
    if (form.plan->device().type == DeviceType::kCpu) {
      form.plan->Run(Interruptible(threads).handle(), bound, save);
    } else {
      RunOnGpu(*form.plan, bound, allocator.gpu_resources);
    }
    recent_.splice(recent_.begin(), taken);
    if (recent_.size() > kRecentForms) recent_.pop_back();
    return outputs;
  });
}

// Every extent of an output is a constant or an extent of an input. So we give each input extent
// a negative placeholder, derive the shapes as usual, and put the real extents back.
nb::list BoundOperator::Allocate(const nb::dict& tensors, const nb::dict& options,
                                 const nb::tuple& wanted, bool save, const Allocator& allocator,
                                 nb::handle dtype_of) {
  return NamingErrors(description_.name, [&] {
    nb::list extents;
    const std::vector<Given> given = ViewAll(tensors, [&](const Slot& slot, nb::handle array) {
      Tensor tensor;
      tensor.dtype = static_cast<DType>(nb::cast<int>(dtype_of(array)));
      // A GPU saves other dtypes.
      if (nb::cast<bool>(array.attr("is_cuda"))) tensor.device.type = DeviceType::kCuda;
      for (const nb::handle extent : nb::tuple(array.attr("shape"))) {
        extents.append(extent);
        tensor.shape.push_back(-static_cast<int64_t>(extents.size()));
      }
      if (slot.has(detail::kWeight) && tensor.ndim() == 4)  // See FromStoredPanels().
        tensor.shape = {tensor.shape[0], tensor.shape[2]};
      return tensor;
    });
    return Arguments(description_, given, LocateAll(wanted), ParseOptions(options).get(), save,
                     extents)
        .AllocateOutputs(given, allocator);
  });
}

void BoundOperator::Check(const nb::dict& tensors, const nb::dict& options, const nb::tuple& wanted,
                          nb::handle dtype_of) {
  NamingErrors(description_.name, [&] {
    const std::vector<Given> given = ViewAll(tensors, [&](const Slot&, nb::handle array) {
      Shape shape;
      for (const nb::handle extent : nb::tuple(array.attr("shape")))
        shape.push_back(nb::cast<int64_t>(extent));
      return Tensor(nullptr, static_cast<DType>(nb::cast<int>(dtype_of(array))), shape);
    });
    const std::shared_ptr<void> parsed = ParseOptions(options);
    Arguments(description_, given, LocateAll(wanted), parsed.get(), false).Check(parsed.get());
  });
}

}  // namespace seqfuse::python
