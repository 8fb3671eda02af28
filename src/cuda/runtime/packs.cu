#include "cuda/runtime/packs.h"

namespace seqfuse::cuda {
namespace {

struct LoadPack {
  View matrix;
  SEQFUSE_DEVICE Pack operator()(int64_t row, int64_t column) const {
    return matrix.Load(row, column);
  }
};

// Two views of one shape as rows that are as long as their strides allow.
struct CopyKernel {
  struct Axis {
    int64_t extent, from, to;  // Strides in bytes.
  };
  Axis outer[Shape::kMaxDims];  // The fastest first.
  int ndim = 0;
  View from, to;
  float constant = 0;  // Stands in for `from` if that is left out.

  SEQFUSE_DEVICE void operator()(int64_t row, int64_t column) const {
    View source = from, target = to;
    for (int axis = 0; axis < ndim; ++axis) {
      const int64_t rest = axis + 1 < ndim ? row / outer[axis].extent : 0;
      source.data += (row - rest * outer[axis].extent) * outer[axis].from;
      target.data += (row - rest * outer[axis].extent) * outer[axis].to;
      row = rest;
    }
    if (from.dtype == to.dtype && !to.adds) {
      target.Put(source.Fetch(0, column), 0, column);  // Bit for bit.
    } else {
      target.Store(from ? source.Load(0, column) : Splat(constant), 0, column);
    }
  }
};

void CopyOrFill(Queue queue, const Tensor& from, const Tensor& to, float constant) {
  if (queue.discards || !to || to.size() == 0) return;
  // Integers move as the bits of one or two floats.
  const bool floats = IsFloat(to.dtype);
  const DType from_type = floats ? from.dtype : DType::kFloat32;
  const DType to_type = floats ? to.dtype : DType::kFloat32;
  std::vector<CopyKernel::Axis> axes;
  for (int axis = 0; axis < to.ndim(); ++axis) {
    if (to.shape[axis] == 1) continue;
    axes.push_back({to.shape[axis], from ? from.strides[axis] * SizeOf(from.dtype) : 0,
                    to.strides[axis] * SizeOf(to.dtype)});
  }
  if (to.dtype == DType::kInt64) axes.push_back({2, sizeof(float), sizeof(float)});
  std::ranges::sort(axes, {}, [](const CopyKernel::Axis& axis) { return std::abs(axis.to); });

  CopyKernel kernel = {.constant = constant};
  CopyKernel::Axis row = axes.empty() ? CopyKernel::Axis{1, 0, 0} : axes[0];
  CopyKernel::Axis* last = &row;
  for (size_t i = 1; i < axes.size(); ++i) {
    if (axes[i].from == last->from * last->extent && axes[i].to == last->to * last->extent) {
      last->extent *= axes[i].extent;
    } else {
      *(last = &kernel.outer[kernel.ndim++]) = axes[i];
    }
  }
  if (from)
    kernel.from = Tensor(from.data, from_type, {row.extent}, {row.from / SizeOf(from_type)});
  kernel.to = Tensor(to.data, to_type, {row.extent}, {row.to / SizeOf(to_type)});
  kernel.to.adds = to.accumulate;
  const int64_t elements = to.size() * SizeOf(to.dtype) / SizeOf(to_type);
  ForEachPack(queue, elements / row.extent, row.extent, kernel);
}

}  // namespace

void SumPartials(Queue queue, const Tensor& partials, const Tensor& total) {
  if (!total) return;
  const PackGrid grid(partials.shape[0], partials.shape[1], kQuad);  // Narrow, for many blocks.
  Launch<kBlock, 3>(queue, grid.across, ColumnSumKernel<LoadPack>{grid, 1, total, {partials}},
                    kBlock * sizeof(Pack));
}

void SumRows(Context& context, const Tensor& matrix, const Tensor& total) {
  if (total) SumEachPack(context, matrix.shape[0], matrix.shape[1], total, LoadPack{matrix});
}

void Copy(Queue queue, const Tensor& from, const Tensor& to) { CopyOrFill(queue, from, to, 0); }
void Fill(Queue queue, const Tensor& to, float value) { CopyOrFill(queue, {}, to, value); }

}  // namespace seqfuse::cuda
