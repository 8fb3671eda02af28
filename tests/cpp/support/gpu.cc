#include "support/gpu.h"

#include <gtest/gtest.h>

#include <list>
#include <vector>

#include "plan/signature.h"

namespace seqfuse::test {
namespace {

// One tensor on the GPU. Its allocation ends where it does, for compute-sanitizer to watch.
class Mirror {
 public:
  Mirror(const Tensor& host, bool aligned) : host_(host), layout_(host) {
    layout_.accumulate = host_.accumulate = false;
    const bool broadcast = std::ranges::count(host.strides, 0) > 0;
    if (aligned && !broadcast && host.ndim() > 0) {
      Shape padded = host.shape;
      padded[-1] = RoundUp(padded[-1], 8);
      layout_.strides = Tensor(nullptr, host.dtype, padded).strides;
    }
    Range span = {0, 1};
    for (int axis = 0; axis < host.ndim() && host.size() > 0; ++axis) {
      const int64_t reach = (host.shape[axis] - 1) * layout_.strides[axis];
      (reach < 0 ? span.begin : span.end) += reach;
    }
    const int64_t size = SizeOf(host.dtype);
    origin_ = -span.begin * size +
              (aligned ? 0 : RoundDown(reinterpret_cast<intptr_t>(host.data) % 16, size));
    before_.assign(origin_ + span.end * size, 0xFF);
    CopyView(host_, In(before_.data()));
    memory_ = Array(DType::kBool, {std::ssize(before_)}, kGpu);
    Gpu::Get().Transfer(before_.data(), memory_.data, before_.size());
  }

  bool Mirrors(const Tensor& host) const {
    return host.data == host_.data && host.shape == host_.shape && host.strides == host_.strides;
  }
  Tensor OnGpu(bool accumulate) const {
    Tensor tensor = In(memory_.pointer<uint8_t>());
    tensor.device = kGpu;
    tensor.accumulate = accumulate;
    return tensor;
  }

  // Returns whether only what may be written has changed.
  bool CopyBack() {
    std::vector<uint8_t> after(before_.size());
    Gpu::Get().Transfer(memory_.data, after.data(), after.size());
    if (written) {
      CopyView(In(after.data()), host_);
      CopyView(In(after.data()), In(before_.data()));
    }
    return after == before_;
  }

  std::string name;
  bool written = false;

 private:
  Tensor In(uint8_t* bytes) const {
    Tensor tensor = layout_;
    tensor.data = bytes + origin_;
    return tensor;
  }

  Tensor host_, layout_;
  int64_t origin_;
  std::vector<uint8_t> before_;
  Array memory_;
};

}  // namespace

void RunOnGpu(const detail::Description& description, const void* tensors, const void* options,
              uint64_t seed, size_t implementation) {
  const std::shared_ptr<void> moved = description.new_tensors(tensors);
  std::list<std::vector<Tensor>> lists;
  std::list<Mirror> mirrors;
  for (const detail::Slot& slot : description.slots) {
    if (slot.has(detail::kStamp)) continue;
    const TensorList given = slot.In(tensors);
    for (Tensor& entry :
         slot.Writable(moved.get(), lists.emplace_back(given.begin(), given.end()))) {
      if (!entry) continue;
      auto mirror = std::ranges::find_if(
          mirrors, [&](const Mirror& m) { return entry.size() > 0 && m.Mirrors(entry); });
      if (mirror == mirrors.end()) mirror = mirrors.emplace(mirrors.end(), entry, seed % 3 != 0);
      mirror->name = slot.name;
      mirror->written |= Writes(description, slot, options);
      entry = mirror->OnGpu(entry.accumulate);
    }
  }

  const int index =
      detail::ActiveImplementations(description, DeviceType::kCuda).at(implementation);
  const auto plan =
      detail::MakePlan(description, {.implementation_index = index}, moved.get(), options);
  const std::vector<uint8_t> poison(seed % 5 == 0 ? 0 : detail::WorkspaceSize(*plan, 0), 0xFF);
  const Array workspace(DType::kBool, {std::ssize(poison)}, kGpu);
  if (!poison.empty()) Gpu::Get().Transfer(poison.data(), workspace.data, poison.size());
  const Handle handle = {.workspace = workspace.data, .workspace_size_in_bytes = poison.size()};
  detail::RunPlan(*plan, handle, moved.get());
  for (Mirror& mirror : mirrors)
    EXPECT_TRUE(mirror.CopyBack()) << "memory changed in or round " << mirror.name;
  handle.check();
}

}  // namespace seqfuse::test
