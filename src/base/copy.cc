#include "base/copy.h"

#include <cstring>
#include <numeric>

#include "base/scalar.h"
#include "base/weight_format.h"
#include "platform/team.h"

namespace seqfuse {
namespace {

// Sorts the axes into the destination's order and merges neighbours, to make strips long.
void Simplify(Tensor& from, Tensor& to) {
  for (int axis = to.ndim() - 1; axis >= 0; --axis) {
    if (to.shape[axis] == 1) from = from.Select(axis, 0), to = to.Select(axis, 0);
  }
  for (int sorted = 1; sorted < to.ndim(); ++sorted) {
    for (int axis = sorted; axis > 0; --axis) {
      if (std::abs(to.strides[axis - 1]) >= std::abs(to.strides[axis])) break;
      from = from.Transposed(axis - 1, axis), to = to.Transposed(axis - 1, axis);
    }
  }
  for (int axis = to.ndim() - 1; axis > 0; --axis) {
    const auto adjoins = [&](const Tensor& view) {
      return view.strides[axis - 1] == view.strides[axis] * view.shape[axis];
    };
    if (!adjoins(from) || !adjoins(to)) continue;
    for (Tensor* view : {&from, &to}) {
      view->shape[axis] *= view->shape[axis - 1];
      view->shape.erase(axis - 1);
      view->strides.erase(axis - 1);
    }
  }
  if (to.ndim() == 0) from = from.Unsqueezed(0), to = to.Unsqueezed(0);
}

// The strip that starts at element `position`, counted in row-major order.
Strip StripAt(const Tensor& view, int64_t position) {
  int64_t offset = 0;
  for (int axis = view.ndim() - 1; axis >= 0; --axis) {
    offset += position % view.shape[axis] * view.strides[axis];
    position /= view.shape[axis];
  }
  return {view.pointer<std::byte>() + offset * SizeOf(view.dtype), view.dtype, view.strides[-1]};
}

}  // namespace

void CopyStrip(Strip from, Strip to, int64_t count, bool add) {
  const bool dense = from.stride == 1 && to.stride == 1 && !add;
  if (from.dtype == to.dtype && dense) {
    std::memmove(to.data, from.data, count * SizeOf(to.dtype));
    return;
  }
  // Apart, so that it takes vectors: it is how most checkpoints are read.
  if (from.dtype == DType::kBFloat16 && to.dtype == DType::kFloat32 && dense) {
    const auto* source = static_cast<const BFloat16*>(from.data);
    for (int64_t i = 0; i < count; ++i) static_cast<float*>(to.data)[i] = Widen(source[i]);
    return;
  }
  WithElementType(from.dtype, [&]<class From>(From) {
    WithElementType(to.dtype, [&]<class To>(To) {
      const From* source = static_cast<const From*>(from.data);
      To* target = static_cast<To*>(to.data);
      for (int64_t i = 0; i < count; ++i) {
        const From value = source[i * from.stride];
        To& result = target[i * to.stride];
        result = add ? Convert<To>(Convert<double>(result) + Convert<double>(value))
                     : Convert<To>(value);
      }
    });
  });
}

void CopyView(const Tensor& from, const Tensor& to, int threads, StripCopier copy) {
  if (!to || to.size() == 0) return;
  if (from.format.packed()) return UnpackWeight(from, to, copy);
  Tensor source = from;
  Tensor target = to;
  Simplify(source, target);
  const int64_t length = target.shape[-1];
  Parallel(ThreadsFor(threads, 0.5 * double(target.size())), [&](const Team& team) {
    const Range mine = team.Share(target.size(), 64);
    for (int64_t position = mine.begin; position < mine.end;) {
      const int64_t count = std::min(length - position % length, mine.end - position);
      copy(StripAt(source, position), StripAt(target, position), count, to.accumulate);
      position += count;
    }
  });
}

void ZeroView(const Tensor& view, int threads) {
  Tensor target = view;
  target.accumulate = false;
  CopyView(target, target, threads, [](Strip, Strip to, int64_t count, bool) {
    int64_t zero = 0;
    if (to.stride == 1) {
      std::memset(to.data, 0, count * SizeOf(to.dtype));
    } else {
      CopyStrip({&zero, to.dtype, 0}, to, count, false);
    }
  });
}

void Copy(const Tensor& source, const Tensor& destination) {
  Require(source && destination && source.shape == destination.shape, "copy: cannot copy ", source,
          " to ", destination);
  Require(source.device == Device{} && destination.device == Device{},
          "copy: both tensors must be on the cpu");
  Require(!destination.read_only && !destination.format.packed(),
          "copy: the destination is read-only");
  CopyView(source, destination, ResolveThreads(0));
}

}  // namespace seqfuse
