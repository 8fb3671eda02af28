#include "base/weight_format.h"

#include "base/function_ref.h"
#include "platform/huge_pages.h"
#include "seqfuse/packed_weight.h"

namespace seqfuse {
namespace {

// Calls body(some outputs, the [outputs, in] view of them) for each panel.
void ForEachPanel(const Tensor& packed, FunctionRef<void(Range, const Tensor&)> body) {
  const Range all = {0, packed.shape[0]};
  for (int64_t first = 0; first < all.end;) {
    const Tensor rest = SliceOutputs(packed, first, all.end - first);
    const Range outputs = all.From(first, kPanelWidth - rest.format.first_lane);
    const Tensor panel(rest.data, rest.dtype, {kPanelWidth, rest.shape[1]}, {1, kPanelWidth});
    body(outputs, panel.Slice(0, rest.format.first_lane, outputs.size()));
    first = outputs.end;
  }
}

}  // namespace

Tensor PackedLike(const Tensor& weight) {
  Tensor packed(nullptr, weight.dtype, weight.shape);
  packed.format = kExactPanels;
  packed.read_only = true;
  return packed;
}

int64_t PackedBytes(const Tensor& packed) {
  const int64_t lanes = RoundUp(packed.format.first_lane + packed.shape[0], kPanelWidth);
  return CheckedProduct({lanes, packed.shape[1], SizeOf(packed.dtype)});
}

void PackWeight(const Tensor& weight, const Tensor& packed) {
  ForEachPanel(packed, [&](Range outputs, const Tensor& panel) {
    if (outputs.size() < kPanelWidth) {
      ZeroView(Tensor(panel.data, panel.dtype, {panel.shape[1], kPanelWidth}));
    }
    CopyView(weight.Slice(0, outputs.begin, outputs.size()), panel);
  });
}

void UnpackWeight(const Tensor& packed, const Tensor& weight, StripCopier copy) {
  ForEachPanel(packed, [&](Range outputs, const Tensor& panel) {
    CopyView(panel, weight.Slice(0, outputs.begin, outputs.size()), 1, copy);
  });
}

Tensor SliceOutputs(const Tensor& weight, int64_t begin, int64_t count) {
  if (!weight.format.packed()) return weight.Slice(0, begin, count);
  const int64_t lane = weight.format.first_lane + begin;
  Tensor slice = weight;
  slice.data = reinterpret_cast<void*>(reinterpret_cast<intptr_t>(weight.data) +
                                       RoundDown(lane, kPanelWidth) * weight.shape[1] *
                                           SizeOf(weight.dtype));
  slice.shape[0] = count;
  slice.format.first_lane = static_cast<uint8_t>(lane % kPanelWidth);
  return slice;
}

PackedWeight::PackedWeight(const Tensor& weight) {
  Require(IsFloat(weight.dtype) && weight.ndim() == 2 && weight.device == Device{},
          "pack: weight must be a floating-point matrix on the cpu, got ", weight, " on ",
          weight.device);
  view_ = PackedLike(weight);
  storage_ = AllocateOnHugePages(PackedBytes(view_));
  view_.data = storage_.get();
  PackWeight(weight, view_);
}

}  // namespace seqfuse
