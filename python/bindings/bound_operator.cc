#include "bound_operator.h"

#include <nanobind/stl/string_view.h>

#include <ranges>

#include "core/function_ref.h"
#include "core/huge_pages.h"
#include "core/loose_tensors.h"
#include "core/plan_cache.h"
#include "core/signature.h"
#include "gpu_call.h"

namespace seqfuse::python {
namespace {

using detail::Option;
using detail::OptionValue;
using detail::Place;
using detail::Slot;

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

nb::handle Lookup(const nb::dict& dict, nb::handle key) {
  return PyDict_GetItem(dict.ptr(), key.ptr());
}

}  // namespace

// An operator's Tensors struct, and the Python objects that its views come from.
class BoundOperator::Arguments {
 public:
  using Viewer = FunctionRef<void(const Slot&, nb::handle array, Tensor& view)>;

  Arguments(BoundOperator& op, const nb::dict& tensors, const nb::tuple& wanted, Viewer view)
      : description_(op.description_), tensors_(description_), view_(view) {
    given_.reserve(tensors.size() + wanted.size() + 8);
    for (const auto [name, array] : tensors) {
      if (!array.is_none()) given_.push_back({op.Locate(name), nb::borrow(array)});
    }
    first_wanted_ = given_.size();
    for (const nb::handle name : wanted) given_.push_back({op.Locate(name), nb::object()});
    tensors_.MakeRoom(std::views::transform(given_, &Given::place));
    for (const Given& given : given_) {
      Tensor& entry = tensors_[given.place];
      if (entry || entry.allocate) Fail(Name(given.place), " is given twice");
      if (given.array) {
        Fill(given);
      } else {
        entry = kAllocate;
      }
    }
  }

  const void* tensors() const { return tensors_.get(); }

  // A negative extent -n stands for symbols[n - 1].
  nb::list AllocateOutputs(const void* options, bool save, const Allocator& allocator,
                           nb::handle symbols = {}) {
    for (const detail::Allocation& output :
         detail::MissingOutputs(description_, tensors(), options, save)) {
      const Place place = {static_cast<int>(output.slot - description_.slots.data()), output.entry};
      nb::object array;
      if (const Given* twin = FindTwin(output)) {
        array = allocator.like(twin->array);
      } else {
        auto shape = nb::steal<nb::tuple>(PyTuple_New(output.shape.size()));
        for (int axis = 0; axis < output.shape.size(); ++axis) {
          const int64_t extent = output.shape[axis];
          nb::object made = extent < 0 ? nb::object(symbols[-extent - 1]) : nb::int_(extent);
          PyTuple_SET_ITEM(shape.ptr(), axis, made.release().ptr());
        }
        const Given* model = *output.model ? Find({output.slot->like, output.entry}) : nullptr;
        array = allocator.make(shape, static_cast<int>(output.dtype),
                               model != nullptr ? model->array : nb::none(), given_[0].array);
      }
      Given* given = Find(place);
      if (given == nullptr) {
        if (output.slot->role != detail::Role::kSaved) Fail(Name(place), " is required");
        given = &given_.emplace_back(Given{place, {}});
      }
      given->array = std::move(array);
    }
    nb::list outputs;
    for (const Given& given : std::span(given_).subspan(first_wanted_)) {
      if (!given.array) Fail(Name(given.place), " is not an output");
      outputs.append(given.array);
    }
    return outputs;
  }

  void ViewOutputs() {
    for (const Given& given : std::span(given_).subspan(first_wanted_)) {
      Fill(given);
      if (tensors_[given.place].device.type != DeviceType::kCpu) continue;
      AskForHugePages(tensors_[given.place].data,
                      tensors_[given.place].size() * SizeOf(tensors_[given.place].dtype));
    }
  }

 private:
  struct Given {
    Place place;
    nb::object array;  // Null until it is allocated.
  };

  void Fill(const Given& given) {
    try {
      view_(description_.slots[given.place.slot], given.array, tensors_[given.place]);
    } catch (const Error& error) {
      Fail(Name(given.place), ": ", error.what());
    }
  }

  // A given array that the output can simply be like: its model, or else any dense one.
  const Given* FindTwin(const detail::Allocation& output) const {
    for (const Given& given : std::span(given_).first(first_wanted_)) {
      const Tensor& view = tensors_[given.place];
      if (view.dtype != output.dtype || view.shape != output.shape || view.packed ||
          view.accumulate || view.strides.size() != view.rank() ||
          view.device != tensors_[given_[0].place].device) {
        continue;
      }
      if (*output.model ? &view == output.model
                        : view.strides == Tensor(nullptr, view.dtype, view.shape).strides) {
        return &given;
      }
    }
    return nullptr;
  }

  Given* Find(Place place) {
    const auto found = std::ranges::find(given_, place, &Given::place);
    return found == given_.end() ? nullptr : &*found;
  }
  std::string Name(Place place) const {
    return description_.slots[place.slot].EntryName(place.entry);
  }

  const detail::Description& description_;
  detail::LooseTensors tensors_;
  Viewer view_;

  std::vector<Given> given_;  // The given tensors, then the outputs in the order of return.
  size_t first_wanted_ = 0;
};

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
    const auto view = [&](const Slot& slot, nb::handle array, Tensor& tensor) {
      const bool adds = array.type().is(nb::type<AddedTo>());
      tensor = ViewOf(adds ? nb::cast<AddedTo&>(array).array : array, keep_alive);
      tensor.accumulate = adds;
      if (slot.has(detail::kWeight) && tensor.rank() == 4) tensor = AsPacked(tensor);
    };
    const std::shared_ptr<void> parsed = ParseOptions(options);
    Arguments arguments(*this, tensors, wanted, view);
    nb::list outputs = arguments.AllocateOutputs(parsed.get(), save, allocator);
    arguments.ViewOutputs();
    const auto plan =
        detail::CachedPlan(description_, implementation, arguments.tensors(), parsed.get());
    if (plan->device().type == DeviceType::kCpu) {
      const nb::gil_scoped_release unlocked;
      plan->Run({.threads = threads}, arguments.tensors());
    } else {
      RunOnGpu(*plan, arguments.tensors(), allocator.gpu_resources);
    }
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
    const auto view = [&](const Slot& slot, nb::handle array, Tensor& tensor) {
      tensor.dtype = static_cast<DType>(nb::cast<int>(dtype_of(array)));
      for (const nb::handle extent : nb::tuple(array.attr("shape"))) {
        extents.append(extent);
        tensor.shape.push_back(-static_cast<int64_t>(extents.size()));
      }
      if (slot.has(detail::kWeight) && tensor.rank() == 4)
        tensor.shape = {tensor.shape[0], tensor.shape[2]};
    };
    const std::shared_ptr<void> parsed = ParseOptions(options);
    return Arguments(*this, tensors, wanted, view)
        .AllocateOutputs(parsed.get(), save, allocator, extents);
  });
}

}  // namespace seqfuse::python
