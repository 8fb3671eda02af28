// A convolution whose channels come first, with a step in each lane. A tap of many steps is then a
// piece of one row of the input, so nothing is transposed. The sums have the other forms' order,
// and so their bits.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/conv/along_steps.cc"
#include <hwy/foreach_target.h>

#include "cpu/conv/signal-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kVectors = 4;  // Of steps, in a depthwise sum.
constexpr int64_t kSpill = std::max(kVectors * kLanes, kPanelWidth);

// What a block of steps reads of some channels, a row for each. A stride deals the row's values
// into that many phases, so that one tap of all the steps lies side by side.
class Taps {
 public:
  static constexpr int64_t kChannels = 8;

  Taps(Context& context, const Convolution& c, int64_t steps)
      : c_(c),
        phase_(DivideUp(c.Read({0, steps}).size(), c.stride)),
        windows_(context, c.stride > 1 ? kChannels : 0, phase_ * c.stride),
        phases_(context, kChannels, phase_ * c.stride + kSpill) {}

  Matrix Read(int thread, const Signal& signal, int64_t sample, Range steps, Range channels) const {
    const Range read = c_.Read(steps), rows = {0, channels.size()};
    const Matrix phases = phases_[thread].Rows(rows);
    const Matrix window = (c_.stride > 1 ? windows_[thread] : phases).Block(rows, {0, read.size()});
    signal.Read(sample, read, channels, window.Transposed());
    for (int64_t i = 0; c_.stride > 1 && i < std::min(c_.stride, read.size()); ++i) {
      const int64_t count = DivideUp(read.size() - i, c_.stride);
      Move({window.At(0, i), window.rows, count, window.row_stride, c_.stride},
           phases.Columns(Range{0, count} + i * phase_));
    }
    return phases;
  }

  // Where a tap of the first step is in such a row.
  HWY_INLINE int64_t Start(int64_t tap) const {
    const int64_t at = tap * c_.dilation;
    return c_.stride == 1 ? at : at % c_.stride * phase_ + at / c_.stride;
  }

 private:
  const Convolution& c_;
  int64_t phase_;
  PrivateMatrix windows_, phases_;
};

HWY_NOINLINE HWY_FLATTEN void SumTaps(const Taps& taps, const float* row, const float* weights,
                                      int64_t kernel_size, float* sums, int64_t steps) {
  for (int64_t first = 0; first < steps; first += kVectors * kLanes) {
    Vec totals[kVectors];
    for (Vec& total : totals) total = Zero();
    for (int64_t k = 0; k < kernel_size; ++k) {
      const float* values = row + taps.Start(k) + first;
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i)
        totals[i] = hn::MulAdd(Splat(weights[k]), Load(values + i * kLanes), totals[i]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) Store(sums + first + i * kLanes, totals[i]);
  }
}

// One step of depth, for the product.
HWY_INLINE void ToPanels(const float* values, const Matrix& panels, int64_t line) {
  float* to = panels.At(line);
  for (int64_t step = 0; step < panels.columns; step += kPanelWidth, to += panels.panel_stride) {
    for (int64_t i = 0; i < kPanelWidth; i += kLanes) Store(to + i, Load(values + step + i));
  }
}

// As Deliver(), for sums that are [outputs, steps].
HWY_NOINLINE HWY_FLATTEN void Finish(const Conv1dTensors& t, const Convolution& c,
                                     Precision precision, int64_t sample, Range steps,
                                     Range outputs, const Matrix& sums) {
  const Matrix y = Matrix::Of(t.y, sample).Block(steps, outputs).Transposed();
  for (int64_t i = 0; i < y.rows; ++i) {
    const Vec bias = Splat(t.bias ? t.bias.at<float>(outputs.begin + i) : -0.0F);
    ForEachVector(y.columns, [bias, from = sums.At(i), to = y.At(i)](auto at) {
      at.Store(to, at.Load(from) + bias);
    });
  }
  if (c.activation == Activation::kNone) return;
  if (t.saved_pre_activation)
    Move(y.Transposed(), Matrix::Of(t.saved_pre_activation, sample).Block(steps, outputs));
  for (int64_t i = 0; i < y.rows; ++i)
    ActivateRow(c.activation, precision, y.At(i), nullptr, nullptr, y.columns);
}

}  // namespace

bool RunsAlongSteps(const Context& context, const Conv1dTensors& t, const Convolution& c) {
  if (t.y.strides[1] != 1 || c.outputs < 2 * kLanes) return false;
  // The weight is the left operand, so it cannot be rounded, and a packed one is copied.
  return c.is_depthwise() || (!context.allows_bfloat16() && c.batch * c.outputs >= 256 &&
                              (!t.weight.format.packed() || c.batch * c.outputs >= 2048));
}

void ConvolveAlongSteps(Context& context, const Conv1dTensors& t, const Convolution& c) {
  const bool depthwise = c.is_depthwise();
  const Range depth = {0, t.weight.shape[1]};
  // A part is a group, or a few of them if they are depthwise.
  const int64_t width = depthwise ? Taps::kChannels : std::max<int64_t>(c.out / c.groups, 1);
  const int64_t parts = DivideUp(c.out, width);
  // The panels stay in the second-level cache, or in the first if few outputs read them.
  const int64_t most_steps = depthwise ? 512 : width < 16 ? 64 : 256;
  const int64_t blocks = DivideUp(c.outputs, most_steps);
  const Matrix weight = Matrix::Of(FloatWeight(context, t.weight));
  const Multiplier multiply(context, false);
  const Taps taps(context, c, most_steps);
  const PrivateMatrix sums(context, width, most_steps + kSpill);
  const PerThread<float> room = context.Private<float>(PanelFloats(kDepthBlock, most_steps));
  if (context.planning()) return;

  const Signal signal = {t.x, t.history};
  const auto multiply_group = [&](int thread, int64_t sample, Range steps, int64_t group,
                                  const Matrix& out) {
    for (int64_t first = 0; first < std::max<int64_t>(depth.end, 1); first += kDepthBlock) {
      const Range piece = depth.From(first, kDepthBlock);
      const Range channels = {piece.begin / c.kernel_size, DivideUp(piece.end, c.kernel_size)};
      const Matrix panels = Matrix::Panels(room[thread], piece.size(), steps.size());
      for (int64_t channel = channels.begin; channel < channels.end; channel += Taps::kChannels) {
        const Range some = channels.From(channel, Taps::kChannels);
        const Matrix rows =
            taps.Read(thread, signal, sample, steps, some + c.InputsOf(group).begin);
        for (int64_t i = 0; i < rows.rows; ++i) {
          const int64_t line = (channel + i) * c.kernel_size - first;
          const Range own = Intersect({0, c.kernel_size}, Range{0, piece.size()} - line);
          for (int64_t k = own.begin; k < own.end; ++k)
            ToPanels(rows.At(i, taps.Start(k)), panels, line + k);
        }
      }
      multiply.InCache(thread, {weight.Block(c.OutputsOf(group), piece), panels, out, first > 0});
    }
  };
  const double cycles = ProductCycles(c.out + 4, depth.end + 8, c.batch * c.outputs);
  TaskQueue queue(c.batch * parts * blocks);
  Parallel(ThreadsFor(context.threads(), cycles), [&](const Team& team) {
    const int thread = team.thread();
    for (Range tasks; queue.Take(team, tasks);) {
      for (int64_t task = tasks.begin; task < tasks.end; ++task) {
        const int64_t sample = task / blocks / parts, part = task / blocks % parts;
        const Range steps = Range{0, c.outputs}.Part(task % blocks, blocks, kPanelWidth);
        const Range outputs = Range{0, c.out}.From(part * width, width);
        const Matrix out = sums[thread].Block({0, outputs.size()}, {0, steps.size()});
        if (depthwise) {
          const Matrix rows = taps.Read(thread, signal, sample, steps, outputs);
          for (int64_t i = 0; i < out.rows; ++i)
            SumTaps(taps, rows.At(i), weight.At(outputs.begin + i), depth.end, out.At(i),
                    out.columns);
        } else {
          multiply_group(thread, sample, steps, part, out);
        }
        Finish(t, c, context.precision(), sample, steps, outputs, out);
      }
    }
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
