#include "seqfuse/tensor.h"

#include <new>
#include <ostream>
#include <utility>

#include "base/arithmetic.h"
#include "platform/huge_pages.h"
#include "seqfuse/operator.h"

namespace seqfuse {
namespace {

int ResolveAxis(int axis, int ndim) {
  Require(-ndim <= axis && axis < ndim, "axis ", axis, " does not exist in ", ndim, " axes");
  return axis < 0 ? axis + ndim : axis;
}

// Packed weights have no strides to make a view from. Each caller returns this one object on every
// path, so that it is built in place.
Tensor ViewOf(const Tensor& tensor) {
  if (!tensor) return {};
  Require(!tensor.format.packed(), "a packed weight cannot be sliced or transposed");
  return tensor;
}

}  // namespace

void Ownership::Retain(Shared* shared) noexcept {
  shared->shares.fetch_add(1, std::memory_order_relaxed);
}

void Ownership::Release(Shared* shared) noexcept {
  if (shared->shares.fetch_sub(1, std::memory_order_acq_rel) == 1) delete shared;
}

void Shape::FailTooManyAxes() { Fail("a tensor has at most ", kMaxDims, " axes"); }

Tensor::Tensor(void* data, DType dtype, const Shape& shape, const Shape& strides, Device device)
    : data(data), shape(shape), strides(strides), dtype(dtype), device(device) {
  for (const int64_t extent : shape) Require(extent >= 0, "shape ", shape, " is negative");
  CheckedProduct(shape);
  if (strides.size() == ndim()) return;
  Require(strides.size() == 0, "strides ", strides, " do not go with shape ", shape);
  this->strides = shape;
  int64_t stride = 1;
  for (int axis = ndim() - 1; axis >= 0; --axis) {
    this->strides[axis] = std::exchange(stride, stride * std::max<int64_t>(shape[axis], 1));
  }
}

Tensor Tensor::Slice(int axis, int64_t begin, int64_t count) const {
  Tensor view = ViewOf(*this);
  if (!view) return view;
  axis = ResolveAxis(axis, ndim());
  Require(begin >= 0 && count >= 0 && count <= shape[axis] - begin, "a slice of ", count, " from ",
          begin, " does not fit axis ", axis, " of ", shape);
  view.data = reinterpret_cast<void*>(reinterpret_cast<intptr_t>(data) +
                                      begin * strides[axis] * SizeOf(dtype));
  view.shape[axis] = count;
  return view;
}

Tensor Tensor::Select(int axis, int64_t index) const {
  Tensor view = Slice(axis, index, 1);
  if (!view) return view;
  axis = ResolveAxis(axis, ndim());
  view.shape.erase(axis);
  view.strides.erase(axis);
  return view;
}

Tensor Tensor::Unsqueezed(int axis) const {
  Tensor view = ViewOf(*this);
  if (!view) return view;
  axis = ResolveAxis(axis, ndim() + 1);
  view.shape.insert(axis, 1);
  view.strides.insert(axis, 0);
  return view;
}

Tensor Tensor::Unflattened(int axis, int64_t outer, int64_t inner) const {
  Tensor view = ViewOf(*this);
  if (!view) return view;
  axis = ResolveAxis(axis, ndim());
  Require(outer >= 0 && inner >= 0 && CheckedProduct({outer, inner}) == shape[axis], "axis ", axis,
          " of ", shape, " is not ", outer, " x ", inner);
  view.shape[axis] = inner;
  view.shape.insert(axis, outer);
  view.strides.insert(axis, inner * strides[axis]);
  return view;
}

Tensor Tensor::Transposed(int first, int second) const {
  Tensor view = ViewOf(*this);
  if (!view) return view;
  first = ResolveAxis(first, ndim());
  second = ResolveAxis(second, ndim());
  std::swap(view.shape[first], view.shape[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

Array::Array(DType dtype, const Shape& shape) : view_(nullptr, dtype, shape) {
  static constexpr std::align_val_t kAlignment{kWorkspaceAlignment};
  view_.data = operator new(size() * SizeOf(dtype), kAlignment);
  AskForHugePages(data, size() * SizeOf(dtype));
  storage_.reset(data, [](void* memory) { operator delete(memory, kAlignment); });
}

std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr std::array kNames = {"none",    "bool",     "int32",   "int64",
                                 "float16", "bfloat16", "float32", "float64"};
  return out << kNames.at(static_cast<size_t>(dtype));
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.type == DeviceType::kCpu ? out << "cpu" : out << "cuda:" << device.index;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.size(); ++axis) out << (axis > 0 ? ", " : "") << shape[axis];
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return tensor ? out << tensor.dtype << tensor.shape : out << "none";
}

}  // namespace seqfuse
