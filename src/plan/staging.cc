#include "plan/staging.h"

namespace seqfuse::detail {
namespace {

// Makes the first `count` axes one. Returns false, and changes nothing, if strides do not allow it.
bool MergeLeading(Tensor& tensor, int count) {
  int64_t extent = 1;
  int64_t stride = 1;
  for (int axis = count - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (extent == 1) stride = tensor.strides[axis];
    if (tensor.strides[axis] != stride * extent && tensor.size() > 0) return false;
    extent *= tensor.shape[axis];
  }
  for (int axis = 0; axis < count; ++axis) tensor.shape.erase(0), tensor.strides.erase(0);
  tensor.shape.insert(0, extent);
  tensor.strides.insert(0, stride);
  return true;
}

DType WantedDType(const Slot& slot, const Tensor& given, Staging staging,
                  const Abilities& abilities) {
  if (slot.kind == Kind::kIndex || slot.kind == Kind::kInt64) return DType::kInt64;
  if (slot.kind == Kind::kBool || slot.kind == Kind::kFlag) return DType::kBool;
  if (staging == Staging::kFloat64) return DType::kFloat64;
  const bool keeps =
      (slot.has(kWeight) && slot.role == Role::kInput) || Mentions(abilities.any_dtype, slot.name);
  return keeps ? given.dtype : DType::kFloat32;
}

bool StridesSuit(const Slot& slot, const Tensor& view, Staging staging,
                 const Abilities& abilities) {
  if (staging == Staging::kFloat64) {
    return !view.format.packed() &&
           (IsFloat(view.dtype) || view.ndim() == 0 || view.strides[-1] == 1);
  }
  return view.ndim() == 0 || view.format.packed() || view.strides[-1] == 1 ||
         (slot.has(kWeight) && view.strides[-2] == 1) || Mentions(abilities.any_strides, slot.name);
}

bool StridesSuitGpu(const Slot& slot, const Tensor& view) {
  if (slot.kind > Kind::kAccumulator || slot.has(kBroadcast) || view.ndim() < 2) return true;
  const auto has_rows = [](const Tensor& rows) {
    return rows.strides[-1] == 1 &&
           (rows.ndim() > 2 || rows.shape[0] <= 1 || rows.strides[0] >= rows.shape[1]);
  };
  return has_rows(view) || (slot.has(kWeight) && has_rows(view.Transposed()));
}

// A staged output that is added to is copied in as well as out, so it is rounded only once.
Stage PlanGpuStage(const Slot& slot, const Tensor& view, int leading) {
  Require(!view.format.packed(), slot.name, " is packed, which is for the cpu");
  Stage stage = {.seen = view};
  if ((!slot.has_leading || MergeLeading(stage.seen, leading)) && StridesSuitGpu(slot, stage.seen))
    return stage;
  stage.copies = true;
  stage.outside = view;
  stage.outside.accumulate = false;
  stage.seen = stage.inside = Tensor(nullptr, view.dtype, view.shape, {}, view.device);
  stage.seen.accumulate = view.accumulate;
  stage.bytes = view.size() * SizeOf(view.dtype);
  if (slot.has_leading) MergeLeading(stage.seen, leading);
  return stage;
}

}  // namespace

Stage PlanStage(const Slot& slot, const Tensor& given, const Shape& expected, Staging staging,
                const Abilities& abilities) {
  Stage stage;
  if (slot.role == Role::kSaved && given.size() == 0) return stage;  // These options do not use it.

  Tensor view = given;
  view.data = nullptr;
  view.read_only = false;
  Shape full = expected;
  if (slot.optional_axis >= 0 && view.ndim() < std::ssize(slot.axes)) {
    view = view.Unsqueezed(slot.optional_axis);
    full.insert(slot.optional_axis, 1);
  }
  if (staging == Staging::kNone) {
    stage.seen = std::move(view);
    return stage;
  }
  for (int axis = 0; axis < view.ndim(); ++axis) {
    if (view.shape[axis] == 1) view.strides[axis] = axis == view.ndim() - 1 && full[axis] == 1;
  }
  view.shape = full;

  const int leading = view.ndim() - static_cast<int>(slot.axes.size());
  if (staging == Staging::kGpu) return PlanGpuStage(slot, view, leading);
  const DType dtype = WantedDType(slot, given, staging, abilities);
  stage.seen = view;
  if ((!slot.has_leading || MergeLeading(stage.seen, leading)) && dtype == given.dtype &&
      StridesSuit(slot, stage.seen, staging, abilities) &&
      (!given.accumulate || Mentions(abilities.adds_to, slot.name))) {
    return stage;
  }

  // An input's broadcast axes stay broadcast in scratch, except for its last axis. Axes that are
  // to be merged stay so only together.
  Tensor merged = view;
  const bool merges = slot.has_leading && !MergeLeading(merged, leading);
  stage.copies = true;
  stage.outside = view;
  for (int axis = merges ? leading : 0; axis < view.ndim() - 1; ++axis) {
    const bool merged_with_last = slot.has_leading && slot.axes.empty();
    if (view.strides[axis] == 0 && view.shape[axis] > 1 && !merged_with_last) {
      stage.outside.shape[axis] = 1;
    }
  }
  stage.inside = Tensor(nullptr, dtype, stage.outside.shape);
  stage.bytes = stage.inside.size() * SizeOf(dtype);
  stage.seen = stage.inside;
  for (int axis = 0; axis < view.ndim(); ++axis) {
    if (view.shape[axis] != stage.inside.shape[axis]) stage.seen.strides[axis] = 0;
  }
  stage.seen.shape = view.shape;
  if (slot.has_leading) MergeLeading(stage.seen, leading);
  return stage;
}

}  // namespace seqfuse::detail
