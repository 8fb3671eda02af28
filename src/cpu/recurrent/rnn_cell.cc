// The RNN on the CPU: its cell, and the two kernels that hand it to the time loops.
#include "cpu/targets.h"
#include "ops/rnn/geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/rnn_cell.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/time_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

class RnnCell final : public Cell {
 public:
  RnnCell(const CellShape& shape, const RecurrentTensors& t, const RnnOptions& options,
          int64_t unit, float* scratch)
      : Cell(shape, t, unit, scratch),
        relu_(options.nonlinearity == Nonlinearity::kRelu),
        norms_(shape, t, unit, options.epsilon) {}

  HWY_FLATTEN void Forward(const ForwardRows& rows) override {
    const EvenRows sums = shape.normed ? EvenRows{normed} : rows.products, bias = {biases};
    if (rows.saved) CopyRow(rows.products[0], rows.saved[0], shape.saved_width);
    if (shape.normed) norms_.Forward(rows.products[0], normed);
    const auto sum = [=](auto at) { return at.Load(sums) + at.Load(bias); };
    const auto store = [output = rows.output](auto at, Vec h) { at.Store(output, h); };
    if (relu_) {
      MapPlaces<1>(
          rows.count, shape.h_size, [=](auto at) { return AtLeast(sum(at), Zero()); }, store);
    } else {
      MapPlaces<4>(rows.count, shape.h_size, [=](auto at) { return Tanh(sum(at)); }, store);
    }
  }

  HWY_FLATTEN void MultiplyAndForward(const ForwardRows& rows, const float* weight) override {
    MapLoneRow<1>(
        rows.output[0], shape.h_size, weight,
        [rows, bias = EvenRows{biases}](auto at, const Vec* from_h) {
          return at.Load(rows.products) + from_h[0] + at.Load(bias);
        },
        [output = rows.output, relu = relu_](auto at, Vec sum) {
          at.Store(output, relu ? AtLeast(sum, Zero()) : Tanh(sum));
        });
  }

  HWY_FLATTEN void Backward(const BackwardRows& rows) override {
    const EvenRows grad_sums = shape.normed ? EvenRows{spare} : rows.products;
    ForEachPlace(rows.count, shape.h_size, [rows, grad_sums, relu = relu_](auto at) {
      const Vec h = at.Load(rows.state);
      const Vec slope = relu ? Activate<Activation::kRelu>(h).slope : hn::NegMulAdd(h, h, Splat(1));
      const Vec gradient = at.Load(rows.grad_output) * slope;
      at.Store(grad_sums, gradient);
      AddAt(at, rows.sums, gradient);
    });
    if (!shape.normed) return;
    norms_.Forward(ProductsIn(rows)[0], normed);
    norms_.Backward(ProductsIn(rows)[0], spare, rows.products[0], rows.sums[0]);
  }

 private:
  bool relu_;
  GateNorms norms_;
};

}  // namespace

void RnnKernel(Context& context, const RnnTensors& t, const RnnOptions& options) {
  RunTimeLoop<RnnCell>(context, options, AsRecurrent(t));
}

void RnnBackwardKernel(Context& context, const Backward<RnnTensors>& t, const RnnOptions& options) {
  RunTimeLoop<RnnCell>(context, options, AsRecurrent(t.forward), AsRecurrent(t.grad));
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Rnn, RnnKernel, .any_dtype = "x y", .any_strides = "resets")
SEQFUSE_EXPORT(seqfuse::RnnBackward, RnnBackwardKernel, .any_dtype = "x", .any_strides = "resets")
#endif
