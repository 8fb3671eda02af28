// All of a convolution but its sums: the layouts, the activation and the history.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/conv/conv1d.cc"
#include <hwy/foreach_target.h>

#include "cpu/conv/signal-inl.h"
#include "cpu/matmul/transpose-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// Calls body(the part of `tensor`, the part of the window), if it has any of these steps.
void ForPartIn(const Tensor& tensor, int64_t first_step, int64_t sample, Range steps,
               Range channels, const Matrix& window,
               FunctionRef<void(const Matrix&, const Matrix&)> body) {
  const Range some = Intersect(steps, Range{0, tensor.shape[1]} + first_step);
  if (tensor && !some.empty())
    body(Matrix::Of(tensor, sample).Block(some - first_step, channels),
         window.Rows(some - steps.begin));
}

void Clear(const Matrix& matrix) {
  if (matrix.column_stride != 1) return Clear(matrix.Transposed());
  for (int64_t row = 0; matrix.columns > 0 && row < matrix.rows; ++row)
    FillRow(matrix.At(row), matrix.columns);
}

// Calls body(sample, some channels) on this member's share of them.
void ShareChannels(const Team& team, const Convolution& c, FunctionRef<void(int64_t, Range)> body) {
  for (int64_t sample = 0; sample < c.batch; ++sample) body(sample, team.Share(c.in, kPanelWidth));
}

// The steps go in order, so it may be done in place.
void KeepHistory(const Team& team, const Conv1dTensors& t, const Convolution& c) {
  const int64_t held = t.history.shape[1];
  ShareChannels(team, c, [&](int64_t sample, Range channels) {
    for (int64_t step = 0; step < held; ++step) {
      Signal{t.x, t.history}.Read(
          sample, Range{0, 1} + (c.steps - held + step), channels,
          Matrix::Of(t.next_history, sample).Block({step, step + 1}, channels));
    }
  });
}

}  // namespace

HWY_FLATTEN void Move(const Matrix& given, const Matrix& target) {
  const bool turns = target.column_stride != 1 && target.rows > 1;
  const Matrix from = turns ? given.Transposed() : given, to = turns ? target.Transposed() : target;
  const bool is_dense = to.column_stride == 1;
  if (is_dense && from.column_stride == 1) {
    for (int64_t row = 0; row < to.rows; ++row) CopyRow(from.At(row), to.At(row), to.columns);
    return;
  }
  const bool transposes = is_dense && from.row_stride == 1 && to.rows >= 4 && to.columns >= kLanes;
  // The last pieces overlap the ones before them.
  for (int64_t first = 0; transposes && first < to.rows; first += 4) {
    const int64_t row = std::min(first, to.rows - 4);
    for (int64_t next = 0; next < to.columns; next += kLanes) {
      const int64_t column = std::min(next, to.columns - kLanes);
      Vec rows[4];
      LoadTransposed(from.At(row, column), from.column_stride, rows);
      for (int i = 0; i < 4; ++i) Store(to.At(row + i, column), rows[i]);
    }
  }
  for (int64_t row = 0; !transposes && row < to.rows; ++row) {
    const float* source = from.At(row);
    float* place = to.At(row);
    int64_t i = 0;
    for (; is_dense && from.column_stride == 2 && i + kLanes < to.columns; i += kLanes)
      Store(place + i,
            hn::ConcatEven(kFloats, Load(source + 2 * i + kLanes), Load(source + 2 * i)));
    for (; i < to.columns; ++i) place[i * to.column_stride] = source[i * from.column_stride];
  }
}

void Signal::Read(int64_t sample, Range steps, Range channels, const Matrix& window) const {
  const int64_t held = history ? history.shape[1] : 0;
  const Range known = Intersect(steps, {-held, x ? x.shape[1] : 0}) - steps.begin;
  if (known.begin > 0) Clear(window.Rows({0, std::min(known.begin, window.rows)}));
  if (known.end < window.rows) Clear(window.Rows({known.end, window.rows}));
  const auto forth = [](const Matrix& part, const Matrix& values) { Move(part, values); };
  ForPartIn(history, -held, sample, steps, channels, window, forth);
  ForPartIn(x, 0, sample, steps, channels, window, forth);
}

void Signal::Write(const Matrix& window, int64_t sample, Range steps, Range channels) const {
  const auto back = [](const Matrix& part, const Matrix& values) { Move(values, part); };
  ForPartIn(history, -history.shape[1], sample, steps, channels, window, back);
  ForPartIn(x, 0, sample, steps, channels, window, back);
}

Tensor FloatWeight(Context& context, const Tensor& weight) {
  if (!weight.format.packed() && weight.dtype == DType::kFloat32 && weight.strides[1] == 1)
    return weight;
  const Tensor copy = context.Scratch(DType::kFloat32, weight.shape);
  if (!context.planning()) CopyView(weight, copy, context.threads());
  return copy;
}

void Deliver(const Conv1dTensors& t, const Convolution& c, Precision precision, int64_t sample,
             int64_t first_step, int64_t first_output, const Matrix& sums) {
  for (int64_t i = 0; (t.bias || c.activation != Activation::kNone) && i < sums.rows; ++i) {
    ActivateRow(c.activation, precision, sums.At(i), t.bias.pointer<float>(first_output),
                t.saved_pre_activation.pointer<float>(sample, first_step + i, first_output),
                sums.columns);
  }
  Move(sums, Matrix::Of(t.y, sample)
                 .Block(Range{0, sums.rows} + first_step, Range{0, sums.columns} + first_output));
}

void Conv1dKernel(Context& context, const Conv1dTensors& given, const Conv1dOptions& options) {
  const Convolution c(given.x, given.weight, options);
  const Conv1dTensors t = ChannelsLast(given, options);
  const auto by_channels = c.is_depthwise() ? ConvolveDepthwise : ConvolveDense;
  (RunsAlongSteps(context, t, c) ? ConvolveAlongSteps : by_channels)(context, t, c);
  if (context.planning() || !t.next_history) return;
  Parallel(ThreadsFor(context.threads(), double(t.next_history.size())),
           [&](const Team& team) { KeepHistory(team, t, c); });
}

void Conv1dBackwardKernel(Context& context, const Backward<Conv1dTensors>& given,
                          const Conv1dOptions& options) {
  constexpr int64_t kRows = 64;
  const Convolution c(given.forward.x, given.forward.weight, options);
  const Backward<Conv1dTensors> t = {ChannelsLast(given.forward, options),
                                     ChannelsLast(given.grad, options)};
  const Conv1dTensors &forward = t.forward, &grad = t.grad;
  const Matrix grad_sums = SharedMatrix(context, CheckedProduct({c.batch, c.outputs}), c.out);
  const PrivateMatrix derivatives(context, 2, c.out);
  const auto start = [&](const Team& team) {
    const Range mine = team.Share(grad_sums.rows);
    for (int64_t row = mine.begin; row < mine.end;) {
      const int64_t sample = row / c.outputs;
      const Range rows = Intersect(mine.From(row, kRows), Range{0, c.outputs} + sample * c.outputs);
      Move(Matrix::Of(grad.y, sample).Rows(rows - sample * c.outputs), grad_sums.Rows(rows));
      for (const Matrix room = derivatives[team.thread()]; row < rows.end; ++row) {
        if (c.activation == Activation::kNone) continue;
        DifferentiateRow(c.activation,
                         forward.saved_pre_activation.pointer<float>(sample, row % c.outputs),
                         room.At(0), room.At(1), c.out);
        MultiplyRows(grad_sums.At(row), room.At(1), grad_sums.At(row), c.out);
      }
    }
    const int64_t held = grad.next_history.shape[1];
    if (grad.next_history) {
      ShareChannels(team, c, [&](int64_t sample, Range channels) {
        Signal{grad.x, grad.history}.Write(Matrix::Of(grad.next_history, sample).Columns(channels),
                                           sample, {c.steps - held, c.steps}, channels);
      });
    }
    team.Barrier();
    SumRows(team, grad_sums, grad.bias.pointer<float>());
  };
  if (!context.planning()) {
    ZeroView(grad.x, context.threads());
    ZeroView(grad.history);
    Parallel(ThreadsFor(context.threads(), double(grad.y.size())), start);
  }
  c.is_depthwise() ? ConvolveDepthwiseBackward(context, t, c, grad_sums)
                   : ConvolveDenseBackward(context, t, c, grad_sums);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Conv1d, Conv1dKernel, .any_strides = "x history y next_history")
SEQFUSE_EXPORT(seqfuse::Conv1dBackward, Conv1dBackwardKernel,
               .any_strides = "x history grad.x grad.history grad.y grad.next_history")
#endif
