#include "cpu/targets.h"
#include "ops/block_dropout.h"
#include "plan/sharding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/linear.cc"
#include <hwy/foreach_target.h>

#include "cpu/dense/adapter-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// A dense row is converted inline. The call's arguments would wait for the tile's stores to drain.
HWY_INLINE void Deliver(float* sums, const Tensor& y, int64_t row, Range columns) {
  void* to = y.pointer(row, columns.begin);
  if (y.strides[1] != 1 || y.accumulate) {
    return CopyFloats({sums, DType::kFloat32}, {to, y.dtype, y.strides[1]}, columns.size(),
                      y.accumulate);
  }
  WithFloatType(y.dtype, [&]<class T>(T) { CopyRow(sums, static_cast<T*>(to), columns.size()); });
}

}  // namespace

void LinearKernel(Context& context, const LinearTensors& t, const LinearOptions& options) {
  const Multiplier multiply(context);
  const Matrix weight = Matrix::OfWeight(t.weight);
  const LowRank adapter(context, AdapterOf(t, options), multiply, t.x.shape[0]);
  const bool reads_x = adapter ? t.x.dtype == DType::kFloat32 : multiply.Reads(t.x.dtype, weight);
  const Tensor x = reads_x ? t.x : context.Scratch(DType::kFloat32, t.x.shape);
  const SumOverRanks sum(context, t.y);
  // Unless the sums can lie in y, each strip of them is copied there while it is still in cache.
  const Tensor& part = sum.part();
  const bool copies = part.dtype != DType::kFloat32 || part.strides[1] != 1 || part.accumulate;
  const Tensor sums = copies ? context.Scratch(DType::kFloat32, part.shape) : part;
  if (context.planning()) return;

  if (x.dtype != t.x.dtype) CopyView(t.x, x, context.threads(), CopyFloats);
  const Product product = {Matrix::Of(x), weight, Matrix::Of(sums), bool(adapter)};
  const Dropout dropout = OutputDropout(t, options);
  const auto finish = [&](Range rows, Range columns) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* y = product.out.At(row, columns.begin);
      if (t.bias || t.saved_pre_activation || options.activation != Activation::kNone) {
        ActivateRow(options.activation, context.precision(), y,
                    t.bias.pointer<float>(columns.begin),
                    t.saved_pre_activation.pointer<float>(row, columns.begin), columns.size());
      }
      if (dropout.active()) DropRow(dropout, {row}, columns, y, y);
      if (t.output_scale)
        MultiplyRows(y, t.output_scale.pointer<float>(columns.begin), y, columns.size());
      if (t.residual) AddRow(t.residual.pointer<float>(row, columns.begin), y, columns.size());
      if (copies) Deliver(y, part, row, columns);
    }
  };
  const double cycles = ProductCycles(t.x.shape[0], t.x.shape[1], t.y.shape[1]);
  const int threads = ThreadsFor(context.threads(), cycles);
  Parallel(threads, [&](const Team& team) {
    if (adapter) {
      adapter.Down(team, {product.left});
      adapter.Up(team, {product.out});
      team.Barrier();
    }
    multiply(team, product, context.sharded() ? Epilogue() : finish);
  });
  if (!context.sharded()) return;
  sum.Reduce();
  Parallel(threads, [&](const Team& team) { finish(team.Share(t.y.shape[0]), {0, t.y.shape[1]}); });
  sum.Deliver();
}

void LinearBackwardKernel(Context& context, const Backward<LinearTensors>& t,
                          const LinearOptions& options) {
  const LinearTensors& forward = t.forward;
  const LinearTensors& grad = t.grad;
  const int64_t rows = grad.y.shape[0];
  const int64_t width = grad.y.shape[1];
  const bool activates = options.activation != Activation::kNone || forward.output_scale;
  const bool plain = !activates && !(options.training && options.dropout > 0);
  const Matrix grad_product = plain ? Matrix::Of(grad.y) : SharedMatrix(context, rows, width);
  const Matrix scale_terms = SharedMatrix(context, grad.output_scale ? rows : 0, width);
  const PrivateMatrix derivatives(context, activates ? 2 : 0, width);
  const Multiplier multiply(context);
  const LowRank adapter(context, AdapterOf(forward, options), multiply, rows, true);
  if (context.planning()) return;

  CopyView(grad.y, grad.residual, context.threads(), CopyFloats);
  const Dropout dropout = OutputDropout(forward, options);
  const double cycles = 2 * ProductCycles(rows, forward.x.shape[1], width);
  Parallel(ThreadsFor(context.threads(), cycles), [&](const Team& team) {
    const Range mine = plain ? Range() : team.Share(rows);
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      float* gradient = grad_product.At(row);
      DropRow(dropout, {row}, {0, width}, grad.y.pointer<float>(row), gradient);
      if (!activates) continue;
      const Matrix scratch = derivatives[team.thread()];
      DifferentiateRow(options.activation, forward.saved_pre_activation.pointer<float>(row),
                       scratch.At(0), scratch.At(1), width);
      if (grad.output_scale) MultiplyRows(gradient, scratch.At(0), scale_terms.At(row), width);
      if (forward.output_scale)
        MultiplyRows(gradient, forward.output_scale.pointer<float>(), gradient, width);
      MultiplyRows(gradient, scratch.At(1), gradient, width);
    }
    if (grad.lora_b) adapter.Down(team, {Matrix::Of(forward.x)});
    adapter.BackThroughUp(team, {grad_product});
    if (grad.x) adapter.BackThroughDown(team, {Matrix::Of(grad.x)}, grad.x.accumulate);
    team.Barrier();
    adapter.GradientOfB(team, {grad_product}, grad.lora_b);
    adapter.GradientOfA(team, {Matrix::Of(forward.x)}, grad.lora_a);
    multiply(team, {grad_product, Matrix::Of(forward.weight), Matrix::Of(grad.x),
                    grad.x.accumulate || adapter});
    multiply(team, {grad_product.Transposed(), Matrix::Of(forward.x), Matrix::Of(grad.weight),
                    grad.weight.accumulate});
    SumRows(team, grad_product, grad.bias.pointer<float>());
    SumRows(team, scale_terms, grad.output_scale.pointer<float>());
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Linear, LinearKernel, .any_dtype = "x y", .any_strides = "y",
               .adds_to = "y")
SEQFUSE_EXPORT(seqfuse::LinearBackward, LinearBackwardKernel,
               .adds_to = "grad.x grad.weight grad.residual")
#endif
