// A convolution as the matrix product of its weight with the unfolded input, in which each step has
// a row: for each channel in turn, the values under the kernel. Only a block of rows and one run of
// the depth is ever unfolded, so that it goes to the product from the second-level cache.
#include <cstring>

#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/conv/dense.cc"
#include <hwy/foreach_target.h>

#include "cpu/conv/signal-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// A block's rows may be of several samples. Calls body(sample, its steps, their rows in the block).
void ForEachSample(const Convolution& c, Range rows,
                   FunctionRef<void(int64_t, Range, Range)> body) {
  for (int64_t row = rows.begin; row < rows.end;) {
    const int64_t sample = row / c.outputs;
    const Range some = Intersect(rows, Range{0, c.outputs} + sample * c.outputs);
    body(sample, some - sample * c.outputs, some - rows.begin);
    row = some.end;
  }
}

// Between a signal and its unfolded rows, by way of a window in which each channel's steps lie side
// by side. The taps of a kernel without dilation are then one short copy.
class Unfolder {
 public:
  Unfolder(Context& context, const Convolution& c, int64_t rows)
      : c_(c),
        windows_(context, kChannels,
                 rows == 0 ? 0 : c.Read({0, std::min(rows, c.outputs)}).size() + kSpill) {}

  // `unfolded` has kSpill floats to spare after each row.
  HWY_NOINLINE void Unfold(int thread, const Signal& signal, Range rows, Range channels,
                           const Matrix& unfolded) const {
    ForEachWindow(thread, signal, rows, channels, unfolded, false,
                  [&](const float* first, int64_t pitch, int64_t count, float* to) {
                    const int64_t taps = c_.kernel_size, dilation = c_.dilation;
                    if (dilation > 1) {
                      for (int64_t i = 0; i < count; ++i) {
                        for (int64_t k = 0; k < taps; ++k)
                          to[i * taps + k] = first[i * pitch + k * dilation];
                      }
                    } else if (taps <= kSpill) {  // The next channel overwrites what is too much.
                      for (int64_t i = 0; i < count; ++i)
                        std::memcpy(to + i * taps, first + i * pitch, kSpill * sizeof(float));
                    } else {
                      for (int64_t i = 0; i < count; ++i)
                        CopyRow(first + i * pitch, to + i * taps, taps);
                    }
                  });
  }

  // Adds the rows to the signal, in their order.
  HWY_NOINLINE void Fold(int thread, const Signal& signal, Range rows, Range channels,
                         const Matrix& unfolded) const {
    ForEachWindow(thread, signal, rows, channels, unfolded, true,
                  [&](float* first, int64_t pitch, int64_t count, const float* from) {
                    const int64_t taps = c_.kernel_size, dilation = c_.dilation;
                    if (dilation == 1 && taps >= kLanes) {
                      for (int64_t i = 0; i < count; ++i)
                        AddRow(from + i * taps, first + i * pitch, taps);
                      return;
                    }
                    for (int64_t k = 0; k < taps; ++k) {
                      for (int64_t i = 0; i < count; ++i)
                        first[i * pitch + k * dilation] += from[i * taps + k];
                    }
                  });
  }

  static constexpr int64_t kSpill = 4;

 private:
  static constexpr int64_t kChannels = 16;

  // Calls body(a step's first tap, the window's pitch, its channels, their place in the step's
  // row).
  template <class Body>
  HWY_INLINE void ForEachWindow(int thread, const Signal& signal, Range rows, Range channels,
                                const Matrix& unfolded, bool writes, const Body& body) const {
    ForEachSample(c_, rows, [&](int64_t sample, Range steps, Range places) {
      const Range read = c_.Read(steps);
      for (int64_t first = channels.begin; first < channels.end; first += kChannels) {
        const Range some = channels.From(first, kChannels);
        const Matrix window = windows_[thread].Block({0, some.size()}, {0, read.size()});
        signal.Read(sample, read, some, window.Transposed());
        float* const start = window.At(0);
        float* const corner = unfolded.At(places.begin, (first - channels.begin) * c_.kernel_size);
        for (int64_t i = 0, stride = c_.stride, pitch = unfolded.row_stride; i < steps.size(); ++i)
          body(start + i * stride, window.row_stride, some.size(), corner + i * pitch);
        if (writes) signal.Write(window.Transposed(), sample, read, some);
      }
    });
  }

  const Convolution& c_;
  PrivateMatrix windows_;
};

}  // namespace

void ConvolveDense(Context& context, const Conv1dTensors& t, const Convolution& c) {
  constexpr int64_t kRowsToWorkAlone = kWholeTiles / 2;
  // A weight that is not in words is packed again for each block, so that has more rows.
  const bool in_words = NarrowsActivations(t.weight);
  const int64_t run = in_words ? kLongestRun : kDepthBlock;
  const int64_t most_rows = in_words ? kNarrowedRows : 2 * kNarrowedRows;
  const Range rows = {0, CheckedProduct({c.batch, c.outputs})}, depth = {0, t.weight.shape[1]};
  const int64_t block = std::min(rows.end, most_rows), width = c.out / c.groups;
  const Multiplier multiply(context);
  const Unfolder unfolder(context, c, block);
  const PrivateMatrix unfolded(context, block, run + 2 * c.kernel_size + Unfolder::kSpill);
  const PrivateMatrix sums(context, block, width);
  if (context.planning() || rows.empty()) return;

  const auto convolve = [&](const Team& alone, int64_t group, Range some, Range outputs) {
    const Matrix weight = Matrix::OfWeight(SliceOutputs(t.weight, outputs.begin, outputs.size()));
    const Matrix left = unfolded[alone.thread()].Rows({0, some.size()});
    const Matrix out = sums[alone.thread()].Block({0, some.size()}, {0, outputs.size()});
    for (int64_t first = 0; first < std::max<int64_t>(depth.end, 1); first += run) {
      const Range piece = depth.From(first, run);
      const Range channels = {piece.begin / c.kernel_size, DivideUp(piece.end, c.kernel_size)};
      unfolder.Unfold(alone.thread(), {t.x, t.history}, some, channels + c.InputsOf(group).begin,
                      left);
      Product product = {left.Columns(piece - channels.begin * c.kernel_size), weight.Rows(piece),
                         out, first > 0};
      product.right.too_narrow = Matrix::OfWeight(t.weight).too_narrow;  // However it is cut.
      multiply(alone, product);
    }
    ForEachSample(c, some, [&](int64_t sample, Range steps, Range places) {
      Deliver(t, c, context.precision(), sample, steps.begin, outputs.begin, out.Rows(places));
    });
  };
  const double cycles = ProductCycles(rows.end, depth.end + 8, c.out);
  Parallel(ThreadsFor(context.threads(), cycles), [&](const Team& team) {
    // With few rows, threads take the columns, so that each weight is read once.
    const bool by_rows = rows.end >= kRowsToWorkAlone * team.size() && c.groups % team.size() != 0;
    const Range mine = by_rows ? team.Share(rows.end) : rows;
    const Range columns =
        by_rows ? Range{0, c.out}
                : team.Share(c.out, c.groups > 1 ? std::max<int64_t>(width, 1) : kPanelWidth);
    for (int64_t group = 0; group < c.groups; ++group) {
      const Range outputs = Intersect(columns, c.OutputsOf(group));
      for (int64_t i = 0, blocks = DivideUp(mine.size(), most_rows); !outputs.empty() && i < blocks;
           ++i)
        convolve(team.Subteam(1), group, mine.Part(i, blocks, multiply.tile_rows()), outputs);
    }
  });
}

// Each thread takes some of the input's channels through all the rows. It alone then adds to their
// gradients, and to their columns of the weight's.
void ConvolveDenseBackward(Context& context, const Backward<Conv1dTensors>& t, const Convolution& c,
                           const Matrix& grad_sums) {
  constexpr int64_t kRows = 2 * kDepthBlock, kColumns = 384;
  const Conv1dTensors &forward = t.forward, &grad = t.grad;
  const int64_t most_channels = DivideUp(kColumns, c.kernel_size),
                block = std::min(grad_sums.rows, kRows);
  const Multiplier multiply(context);
  const Unfolder unfolder(context, c, block);
  const PrivateMatrix unfolded(context, block, most_channels * c.kernel_size + Unfolder::kSpill);
  if (context.planning()) return;

  const auto run = [&](int thread, int64_t group, Range channels) {
    const Range outputs = c.OutputsOf(group), inputs = channels - c.InputsOf(group).begin;
    const Range columns = {inputs.begin * c.kernel_size, inputs.end * c.kernel_size};
    for (int64_t first = 0; first < std::max<int64_t>(grad_sums.rows, 1); first += kRows) {
      const Range rows = Range{0, grad_sums.rows}.From(first, kRows);
      const Matrix gradient = grad_sums.Block(rows, outputs);
      const Matrix room = unfolded[thread].Block({0, rows.size()}, {0, columns.size()});
      if (grad.weight) {
        unfolder.Unfold(thread, {forward.x, forward.history}, rows, channels, room);
        multiply(thread, {gradient.Transposed(), room,
                          Matrix::Of(grad.weight).Block(outputs, columns), first > 0});
      }
      if (!grad.x && !grad.history) continue;
      multiply(thread, {gradient, Matrix::Of(forward.weight).Block(outputs, columns), room});
      unfolder.Fold(thread, {grad.x, grad.history}, rows, channels, room);
    }
  };
  const double cycles = 2 * ProductCycles(grad_sums.rows, forward.weight.shape[1], c.out);
  Parallel(ThreadsFor(context.threads(), cycles), [&](const Team& team) {
    for (int64_t group = 0; group < c.groups; ++group) {
      const Range mine = Intersect(team.Share(c.in), c.InputsOf(group));
      for (int64_t first = mine.begin; first < mine.end; first += most_channels)
        run(team.thread(), group, mine.From(first, most_channels));
    }
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
