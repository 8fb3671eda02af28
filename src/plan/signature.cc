#include "plan/signature.h"

#include <algorithm>
#include <cmath>

#include "base/overlap.h"
#include "base/scalar.h"
#include "base/weight_format.h"

namespace seqfuse::detail {
namespace {

void CheckOption(const Option& option, const void* options) {
  const auto check = [&]<class Value>(Value value) {
    if constexpr (!std::is_same_v<Value, std::monostate>) {
      const auto number = static_cast<double>(value);
      if (number >= option.low && number <= option.high) return;  // NaN fails.
      if (option.high < 1e9) {
        Fail(option.name, " must be from ", option.low, " to ", option.high, ", got ", value);
      }
      if (number < option.low) Fail(option.name, " must be at least ", option.low, ", got ", value);
      Fail(option.name, " is out of range: ", value);
    }
  };
  std::visit(check, option.get(options));
}

// The pattern, as the header writes it: "[batch, steps, input]".
std::string Spell(const Slot& slot) {
  std::string text = "[";
  for (const char letter : slot.pattern.substr(slot.is_list ? slot.pattern.find(':') + 2 : 0)) {
    text += letter == ' ' ? ", " : letter == '|' ? " or " : std::string(1, letter);
  }
  return text + "]";
}

bool DropsOptionalAxis(const Slot& slot, const Tensor& tensor) {
  return slot.optional_axis >= 0 && tensor.ndim() + 1 == std::ssize(slot.axes);
}

// A sufficient test: with the axes sorted by stride, each one steps over all the smaller ones.
bool ElementsAreDistinct(const Tensor& tensor) {
  std::array<std::pair<int64_t, int64_t>, Shape::kMaxDims> axes{};
  for (int axis = 0; axis < tensor.ndim(); ++axis) {
    if (tensor.shape[axis] > 1) axes[axis] = {std::abs(tensor.strides[axis]), tensor.shape[axis]};
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, extent] : axes) {
    if (extent <= 1) continue;
    if (stride <= reach) return false;
    reach += stride * (extent - 1);
  }
  return true;
}

}  // namespace

Extents CheckOptions(const Description& description, const void* options) {
  for (const Option& option : description.options) CheckOption(option, options);
  Extents extents(description.extent_names);
  if (description.bind_options) description.bind_options(options, extents);
  return extents;
}

Signature::Signature(const Description& description, const void* tensors, const void* options)
    : description_(description),
      tensors_(tensors),
      options_(options),
      extents_(CheckOptions(description, options)) {
  for (const Slot& slot : description.slots) {
    const TensorList entries = slot.In(tensors);
    const bool required = slot.role == Role::kInput && !slot.has(kOptional);
    if (required && entries.empty()) Fail(slot.name, " is required");
    if (slot.is_list && !entries.empty() && !Resolve(slot.length)) {
      extents_.values[slot.length.choices[0]] = entries.size();
    }
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      if (entries[entry]) {
        Bind(slot, entry, entries[entry]);
      } else if (required) {
        Fail(slot.EntryName(entry), " is required");
      }
    }
  }
  if (description.bind_tensors) description.bind_tensors(tensors, options, extents_);
}

void Signature::Bind(const Slot& slot, size_t entry, const Tensor& tensor) {
  if (slot.has(kOpaque)) return;
  const bool unbatched = DropsOptionalAxis(slot, tensor);
  if (first_ == nullptr) first_ = &slot, device_ = tensor.device, unbatched_ = unbatched;
  if (data_ == DType::kNone && slot.kind == Kind::kData) {
    if (!IsFloat(tensor.dtype)) {
      Fail(slot.EntryName(entry), " must have a floating-point dtype, got ", tensor.dtype);
    }
    data_ = tensor.dtype;
  }
  Shape shape = tensor.shape;
  if (unbatched) shape.insert(slot.optional_axis, 1);
  const int leading = shape.size() - static_cast<int>(slot.axes.size());
  if (leading < 0 || (leading > 0 && !slot.has_leading)) {
    Fail(slot.EntryName(entry), " must have shape ", Spell(slot), ", got ", tensor.ndim(), " axes");
  }
  if (slot.has(kBroadcast)) return;
  if (slot.has_leading && !extents_.leading) {
    extents_.leading.emplace();
    for (int axis = 0; axis < leading; ++axis) extents_.leading->push_back(shape[axis]);
  }
  for (int axis = leading; axis < shape.size(); ++axis) {
    const Axis& named = slot.axes[axis - leading];
    if (named.choices.size() == 1 && !Resolve(named)) {
      extents_.values[named.choices[0]] = shape[axis];
    }
  }
}

std::optional<int64_t> Signature::Resolve(const Axis& axis) const {
  for (const int choice : axis.choices) {
    if (extents_.values[choice]) return extents_.values[choice];
  }
  return axis.otherwise;
}

const Tensor& Signature::Model(const Slot& slot, size_t entry) const {
  const TensorList models =
      slot.like < 0 ? TensorList() : description_.slots[slot.like].In(tensors_);
  return Entry(entry < models.size() ? models : TensorList(), static_cast<int64_t>(entry));
}

// Axes that the pattern leaves open are taken from `given`.
Shape Signature::PatternShape(const Slot& slot, const Tensor& given) const {
  Shape shape = slot.has_leading ? extents_.leading.value_or(Shape()) : Shape();
  const int ndim = static_cast<int>(slot.axes.size());
  const bool unbatched = given ? DropsOptionalAxis(slot, given) : unbatched_;
  for (int axis = 0; axis < ndim; ++axis) {
    const std::optional<int64_t> extent = Resolve(slot.axes[axis]);
    if (axis == slot.optional_axis && unbatched && (extent == 1 || slot.has(kBroadcast))) continue;
    if (!extent && !given) Fail("nothing gives the shape of ", slot.name, ", ", Spell(slot));
    shape.push_back(extent ? *extent : given.shape[axis - ndim]);
  }
  return shape;
}

Shape Signature::ExpectedShape(const Slot& slot, size_t entry) const {
  if (slot.is_gradient && slot.like >= 0) {
    const Tensor& model = Model(slot, entry);
    if (!model) Fail(slot.EntryName(entry), " is the gradient of a tensor that is left out");
    return model.shape;
  }
  return PatternShape(slot, slot.In(tensors_)[entry]);
}

DType Signature::ExpectedDType(const Slot& slot, size_t entry) const {
  switch (slot.kind) {
    case Kind::kData:
      return data_;
    case Kind::kDataOrFloat32:
      return Model(slot, entry) ? Model(slot, entry).dtype : data_;
    case Kind::kAccumulator: {
      const bool narrows = slot.has(kNarrows) && device_.type == DeviceType::kCpu &&
                           data_ != DType::kFloat64 && description_.AllowsBFloat16(data_, options_);
      return narrows ? DType::kBFloat16 : AccumulatorOf(data_);
    }
    case Kind::kIndex:
    case Kind::kInt64:
      return DType::kInt64;
    case Kind::kBool:
    case Kind::kFlag:
      break;
  }
  return DType::kBool;
}

void Signature::Check() const {
  // Backward needs all of the saved state, so forward writes all of it or none.
  const bool saving = std::ranges::any_of(description_.slots, [&](const Slot& slot) {
    return slot.is_gradient || (slot.role == Role::kSaved && slot.In(tensors_)[0]);
  });
  for (const Slot& slot : description_.slots) {
    CheckPresence(slot, saving);
    const TensorList entries = slot.In(tensors_);
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      if (entries[entry].allocate) Fail(slot.EntryName(entry), " cannot be allocated here");
      if (!entries[entry]) continue;
      CheckMemory(slot, entry, entries[entry]);
      CheckDType(slot, entry, entries[entry]);
      if (!slot.has(kOpaque)) CheckShape(slot, entry, entries[entry]);
    }
  }
  if (description_.check) description_.check(tensors_, options_);
}

void Signature::CheckPresence(const Slot& slot, bool saving) const {
  const TensorList entries = slot.In(tensors_);
  if (slot.is_list) {
    const int64_t length = Resolve(slot.length).value_or(0);
    Require(entries.empty() || std::ssize(entries) == length, slot.name, " must have ", length,
            " entries, got ", entries.size());
  } else if (!entries[0] && !slot.has(kOptional)) {
    const bool needless =
        slot.role == Role::kSaved && (!saving || CheckedProduct(ExpectedShape(slot, 0)) == 0);
    Require(needless, slot.name, " is required");
  }
}

void Signature::CheckShape(const Slot& slot, size_t entry, const Tensor& tensor) const {
  const Shape expected = ExpectedShape(slot, entry);
  const bool broadcasts = slot.has(kBroadcast) && slot.role == Role::kInput;
  if (std::ranges::equal(tensor.shape, expected, [&](int64_t given, int64_t wanted) {
        return given == wanted || (broadcasts && given == 1);
      })) {
    return;
  }
  Fail(slot.EntryName(entry), " must have shape ", Spell(slot), " = ", expected,
       broadcasts ? ", or 1 on any axis" : "", ", got ", tensor.shape);
}

void Signature::CheckDType(const Slot& slot, size_t entry, const Tensor& tensor) const {
  const DType usual = slot.kind == Kind::kDataOrFloat32 ? data_ : ExpectedDType(slot, entry);
  const bool narrows = slot.has(kCache) && slot.has(kConstant) && data_ == DType::kFloat32;
  const bool may_be_wide = slot.kind == Kind::kDataOrFloat32 || slot.has(kNarrows);
  const DType other = narrows                     ? DType::kFloat16
                      : may_be_wide               ? AccumulatorOf(data_)
                      : slot.kind == Kind::kIndex ? DType::kInt32
                                                  : usual;
  if (tensor.dtype == usual || tensor.dtype == other || slot.kind == Kind::kFlag) return;
  Fail(slot.EntryName(entry), " must have dtype ", usual,
       other == usual ? "" : Concat(" or ", other), ", got ", tensor.dtype);
}

void Signature::CheckMemory(const Slot& slot, size_t entry, const Tensor& tensor) const {
  const auto require = [&](bool condition, const auto&... parts) {
    if (!condition) Fail(slot.EntryName(entry), parts...);
  };
  if (slot.has(kStamp)) {
    require(tensor.device == Device(), " must be on the cpu, got ", tensor.device);
  } else {
    require(tensor.device == device_, " must be on ", device_, " like ", first_->name, ", got ",
            tensor.device);
  }
  require(tensor.strides.size() == tensor.ndim(), " has strides ", tensor.strides, " for shape ",
          tensor.shape);
  CheckedProduct(tensor.shape);
  for (const int64_t extent : tensor.shape)
    require(extent >= 0, " has the negative shape ", tensor.shape);
  require(!StridesOverflow(tensor), " has strides ", tensor.strides, " that overflow");

  require(tensor.format == WeightFormat() || IsKnown(tensor.format, tensor.dtype),
          " has a format that no packed weight of its dtype has");
  require(!tensor.format.packed() || slot.has(kOpaque) ||
              (slot.has(kWeight) && !description_.is_backward()),
          " cannot be packed: only the weights of a forward pass can");
  if (Writes(description_, slot, options_)) {
    require(tensor.size() == 0 || ElementsAreDistinct(tensor), " is written to, but its strides ",
            tensor.strides, " overlap");
  }
  require(!tensor.accumulate || (slot.role == Role::kOutput && slot.differentiable()),
          " cannot be added to");
}

bool Writes(const Description& description, const Slot& slot, const void* options) {
  if (slot.role == Role::kSaved) return !description.is_backward();
  return slot.role == Role::kOutput ||
         (slot.has(kUpdated) && description.updates && description.updates(options));
}

Tensor LayoutAfter(const Tensor& model, DType dtype, const Shape& shape) {
  Tensor layout(nullptr, dtype, shape);
  if (layout.ndim() > model.strides.size() || std::ranges::count(model.strides, 0) > 0)
    return layout;
  std::array<std::pair<uint64_t, int>, Shape::kMaxDims> inner_first{};
  for (int axis = 0; axis < layout.ndim(); ++axis) {
    const auto stride = static_cast<uint64_t>(model.strides[axis]);
    inner_first[axis] = {std::min(stride, -stride), -axis};
  }
  const auto axes = std::span(inner_first).first(layout.ndim());
  std::ranges::partial_sort(axes, axes.end());
  int64_t stride = 1;
  for (const auto& [_, negated] : axes) {
    layout.strides[-negated] = stride;
    stride *= std::max<int64_t>(shape[-negated], 1);
  }
  return layout;
}

void GiveMemory(Tensor& layout) {
  layout.data = layout.ownership.emplace<Array>(layout.dtype, layout.shape, layout.device).data;
}

std::vector<Allocation> MissingOutputs(const Description& description, const void* tensors,
                                       const void* options, bool save_for_backward) {
  std::vector<Allocation> missing;
  std::optional<Signature> signature;  // Most calls from C++ bring all their outputs.
  for (const Slot& slot : description.slots) {
    if (slot.role == Role::kInput || !Writes(description, slot, options)) continue;
    const bool wanted = slot.role == Role::kSaved ? save_for_backward : !slot.has(kOptional);
    const TensorList entries = slot.In(tensors);
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      if (entries[entry] || !(wanted || entries[entry].allocate)) continue;
      if (!signature) signature.emplace(description, tensors, options);
      missing.push_back({&slot, entry, signature->ExpectedDType(slot, entry),
                         signature->ExpectedShape(slot, entry), &signature->Model(slot, entry)});
    }
  }
  return missing;
}

}  // namespace seqfuse::detail
