#include "arguments.h"

#include <ranges>

#include "platform/huge_pages.h"

namespace seqfuse::python {

using detail::Place;

bool SameButForAddress(const Tensor& a, const Tensor& b) {
  return a.shape == b.shape && a.strides == b.strides && a.dtype == b.dtype &&
         a.device == b.device && a.read_only == b.read_only && a.accumulate == b.accumulate &&
         a.format == b.format;
}

Arguments::Arguments(const detail::Description& description, std::span<const Given> given,
                     std::span<const Place> wanted, const void* options, bool save,
                     nb::handle symbols)
    : tensors_(description), description_(description) {
  const auto name = [&](Place place) {
    return description.slots[place.slot].EntryName(place.entry);
  };
  for (const Given& one : given) given_.push_back(one.place);
  const std::array<std::span<const Place>, 2> all = {given_, wanted};
  tensors_.MakeRoom(std::views::join(all));
  const auto put = [&](Place place, const Tensor& view) {
    Tensor& entry = tensors_[place];
    if (entry || entry.allocate) Fail(name(place), " is given twice");
    entry = view;
  };
  for (const Given& one : given) put(one.place, one.view);
  for (const Place place : wanted) {
    put(place, kAllocate);
    outputs_.push_back({place});
  }

  for (const detail::Allocation& missing :
       detail::MissingOutputs(description, tensors(), options, save)) {
    Output output = Describe(missing, symbols);
    const auto asked = std::ranges::find(outputs_, output.place, &Output::place);
    if (asked != outputs_.end()) {
      *asked = std::move(output);
    } else {
      if (missing.slot->role != detail::Role::kSaved) Fail(name(output.place), " is required");
      outputs_.push_back(std::move(output));
    }
  }
  for (const Output& output : outputs_) {
    if (output.dtype == DType::kNone) Fail(name(output.place), " is not an output");
  }
}

Arguments::Output Arguments::Describe(const detail::Allocation& allocation,
                                      nb::handle symbols) const {
  Output output = {.place = PlaceOf(allocation), .dtype = allocation.dtype};
  // The quickest way is to be like a given array: its model, or if it has none, any dense one.
  for (int i = 0; i < std::ssize(given_); ++i) {
    const Tensor& view = tensors_[given_[i]];
    if (&view == allocation.model) output.model = i;
    if (view.dtype != allocation.dtype || view.shape != allocation.shape || view.format.packed() ||
        view.accumulate || view.strides.size() != view.ndim() ||
        view.device != tensors_[given_[0]].device) {
      continue;
    }
    if (*allocation.model ? &view == allocation.model
                          : view.strides == Tensor(nullptr, view.dtype, view.shape).strides) {
      output.model = i;
      return output;
    }
  }
  nb::list extents;
  for (const int64_t extent : allocation.shape)
    extents.append(extent < 0 ? nb::object(symbols[-extent - 1]) : nb::int_(extent));
  output.shape = nb::tuple(extents);
  return output;
}

bool Arguments::Rebind(std::span<const Given> given) {
  const auto alike = [&](const Given& one, Place place) {
    return one.place == place && SameButForAddress(one.view, tensors_[place]);
  };
  if (!std::ranges::equal(given, given_, alike)) return false;
  for (const Given& one : given) tensors_[one.place].data = one.view.data;
  return true;
}

nb::list Arguments::AllocateOutputs(std::span<const Given> given,
                                    const Allocator& allocator) const {
  nb::list arrays;
  for (const Output& output : outputs_) {
    const nb::handle model = output.model < 0 ? nb::handle(Py_None) : given[output.model].array;
    arrays.append(output.shape ? allocator.make(output.shape, static_cast<int>(output.dtype), model,
                                                given[0].array)
                               : allocator.like(model));
  }
  return arrays;
}

bool Arguments::BindOutputs(const nb::list& outputs, std::vector<nb::object>& keep_alive) {
  bool same = true;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Tensor view = ViewOfNew(outputs[i], keep_alive);
    same &= SameButForAddress(std::exchange(tensors_[outputs_[i].place], view), view);
    if (view.device.type == DeviceType::kCpu)
      AskForHugePages(view.data, view.size() * SizeOf(view.dtype));
  }
  return same;
}

void Arguments::Check(const void* options) {
  for (const detail::Allocation& output :
       detail::MissingOutputs(description_, tensors(), options, false)) {
    tensors_[PlaceOf(output)] = Tensor(nullptr, output.dtype, output.shape);
  }
  detail::Signature(description_, tensors(), options).Check();
}

Place Arguments::PlaceOf(const detail::Allocation& output) const {
  return {static_cast<int>(output.slot - description_.slots.data()), output.entry};
}

}  // namespace seqfuse::python
