// A convolution in which each channel has a kernel of its own. A lane holds a channel, so a tap is
// one multiply-add whatever the stride and the dilation are.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/conv/depthwise.cc"
#include <hwy/foreach_target.h>

#include "cpu/conv/signal-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// A tile of channels and steps, with its window, stays in the first-level cache. It is long along
// the axis on which x is dense.
struct Tiling {
  Tiling(Context& context, const Conv1dTensors& t, const Convolution& c)
      : channels(t.x.strides[2] == 1 || c.outputs < 16 ? 128 : 16),
        steps(std::clamp<int64_t>(c.outputs, 1, 4096 / channels)),
        strips(DivideUp(c.in, channels)),
        taps(context, c.kernel_size, channels),
        windows(context, c.Read({0, steps}).size(), channels),
        weight(FloatWeight(context, t.weight)) {}

  // [kernel_size, some channels]
  Matrix TapsOf(int thread, Range some) const {
    const Matrix turned = taps[thread].Columns({0, some.size()});
    Move(Matrix::Of(weight).Rows(some).Transposed(), turned);
    return turned;
  }

  int64_t channels, steps, strips;
  PrivateMatrix taps, windows;
  Tensor weight;
};

// Calls body(a place in the rows, the first of some rows, how many as a constant). Several sums
// share each load of the other operand, and hide the multiply-add's latency.
template <class Body>
HWY_INLINE void ForEachFewRows(const Matrix& sums, const Body& body) {
  ForEachVector(sums.columns, [&](auto at) {
    int64_t row = 0;
    for (; row + 8 <= sums.rows; row += 8) body(at, row, std::integral_constant<int, 8>());
    for (; row < sums.rows; ++row) body(at, row, std::integral_constant<int, 1>());
  });
}

// sums[i] (+)= the sum over j of factors[j] * window[i * outer + j * inner]. With the taps as the
// factors that is the convolution, and with the sums' gradient it is the taps' gradient.
HWY_NOINLINE HWY_FLATTEN void Correlate(const Matrix factors, const Matrix window, int64_t outer,
                                        int64_t inner, const Matrix sums, bool add) {
  outer *= window.row_stride, inner *= window.row_stride;
  ForEachFewRows(sums, [&](auto at, int64_t row, auto count) {
    Vec totals[count.value];
    for (Vec& total : totals) total = Zero();
    const float *values = window.At(0) + row * outer, *factor = factors.At(0);
    for (int64_t j = 0; j < factors.rows; ++j, values += inner, factor += factors.row_stride) {
#pragma GCC unroll 8
      for (int i = 0; i < count.value; ++i)
        totals[i] = hn::MulAdd(at.Load(factor), at.Load(values + i * outer), totals[i]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < count.value; ++i)
      at.Store(sums.At(row + i), add ? at.Load(sums.At(row + i)) + totals[i] : totals[i]);
  });
}

// The gradient of the window. Each tap goes through all the steps, so no sum waits for another.
HWY_NOINLINE HWY_FLATTEN void Spread(const Convolution& c, const Matrix taps, const Matrix gradient,
                                     const Matrix window) {
  const int64_t outer = c.stride * window.row_stride;
  for (int64_t k = 0; k < taps.rows; ++k) {
    ForEachVector(gradient.columns, [&](auto at) {
      const Vec tap = at.Load(taps.At(k));
      const float* from = gradient.At(0);
      float* to = window.At(k * c.dilation);
      for (int64_t i = 0; i < gradient.rows; ++i, from += gradient.row_stride, to += outer)
        at.Store(to, hn::MulAdd(tap, at.Load(from), at.Load(to)));
    });
  }
}

double Cycles(const Convolution& c) {
  return double(c.batch * c.outputs + 8) * double(c.in) * double(c.kernel_size + 8) / kLanes;
}

}  // namespace

void ConvolveDepthwise(Context& context, const Conv1dTensors& t, const Convolution& c) {
  const Tiling tiling(context, t, c);
  const PrivateMatrix sums(context, tiling.steps, tiling.channels);
  if (context.planning()) return;
  const int64_t blocks = DivideUp(c.outputs, tiling.steps);
  Parallel(ThreadsFor(context.threads(), Cycles(c)), [&](const Team& team) {
    const Range mine = team.Share(c.batch * tiling.strips * blocks);
    Matrix taps;
    for (int64_t task = mine.begin; task < mine.end; ++task) {
      const int64_t sample = task / blocks / tiling.strips, block = task % blocks;
      const Range channels =
          Range{0, c.in}.From(task / blocks % tiling.strips * tiling.channels, tiling.channels);
      const Range steps = Range{0, c.outputs}.From(block * tiling.steps, tiling.steps),
                  read = c.Read(steps);
      if (task == mine.begin || block == 0) taps = tiling.TapsOf(team.thread(), channels);
      const Matrix window =
          tiling.windows[team.thread()].Block({0, read.size()}, {0, channels.size()});
      const Matrix out = sums[team.thread()].Block({0, steps.size()}, {0, channels.size()});
      Signal{t.x, t.history}.Read(sample, read, channels, window);
      Correlate(taps, window, c.stride, c.dilation, out, false);
      Deliver(t, c, context.precision(), sample, steps.begin, channels.begin, out);
    }
  });
}

void ConvolveDepthwiseBackward(Context& context, const Backward<Conv1dTensors>& t,
                               const Convolution& c, const Matrix& grad_sums) {
  const Conv1dTensors &forward = t.forward, &grad = t.grad;
  const Tiling tiling(context, forward, c);
  const PrivateMatrix grad_taps(context, c.kernel_size, tiling.channels);
  if (context.planning()) return;
  const auto run = [&](int thread, Range channels) {
    const Matrix taps = tiling.TapsOf(thread, channels),
                 sums = grad_taps[thread].Columns({0, channels.size()});
    FillRow(sums.At(0), sums.rows * sums.row_stride);
    for (int64_t sample = 0; sample < c.batch; ++sample) {
      for (int64_t first = 0; first < c.outputs; first += tiling.steps) {
        const Range steps = Range{0, c.outputs}.From(first, tiling.steps), read = c.Read(steps);
        const Matrix gradient = grad_sums.Block(steps + sample * c.outputs, channels);
        const Matrix window = tiling.windows[thread].Block({0, read.size()}, {0, channels.size()});
        if (grad.weight) {
          Signal{forward.x, forward.history}.Read(sample, read, channels, window);
          Correlate(gradient, window, c.dilation, c.stride, sums, true);
        }
        if (!grad.x && !grad.history) continue;
        const Signal signal = {grad.x, grad.history};
        signal.Read(sample, read, channels, window);
        Spread(c, taps, gradient, window);
        signal.Write(window, sample, read, channels);
      }
    }
    if (grad.weight) Move(sums.Transposed(), Matrix::Of(grad.weight).Rows(channels));
  };
  Parallel(ThreadsFor(context.threads(), 3 * Cycles(c)), [&](const Team& team) {
    const Range mine = team.Share(c.in, kPanelWidth);
    for (int64_t first = mine.begin; first < mine.end; first += tiling.channels)
      run(team.thread(), mine.From(first, tiling.channels));
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
