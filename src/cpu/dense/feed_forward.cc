// The feed-forward block. A block of rows goes through both products a slice of hidden columns at
// a time, so that the hidden values go from one product to the other without leaving the cache.
#include "cpu/targets.h"
#include "ops/block_dropout.h"
#include "ops/feed_forward/geometry.h"
#include "plan/sharding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/feed_forward.cc"
#include <hwy/foreach_target.h>

#include "cpu/dense/adapter-inl.h"
#include "cpu/dense/feed_forward-inl.h"
#include "cpu/simd/norm-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// The weights are read once a block, so a block has enough rows to make that cost 1 or 2%.
constexpr int64_t kBlockRows = 8 * kWholeTiles;
// With this many rows each, threads take blocks of their own and never wait for each other.
// Half as many do if the weights are in words, and so cost less to read.
constexpr int64_t kRowsToWorkAlone = 2 * kWholeTiles;
// Otherwise they share each block, and take wide slices so that there are columns for all.
constexpr int64_t kSharedSlice = 16 * kDepthBlock;

// Scratch for one block of rows.
struct Intermediates {
  Matrix normalized;                   // The first products' input, with pre-norm.
  Matrix hidden;                       // A slice.
  Matrix ungated;                      // A slice, if there is a gate.
  Matrix narrow_input, narrow_hidden;  // Room for the products' left operands, once narrowed.
};

HWY_NOINLINE HWY_FLATTEN void Normalize(const RowNorm& norm, const Matrix& x, const Matrix& y,
                                        Range rows) {
  int64_t row = rows.begin;
  for (; row + kGroupRows <= rows.end; row += kGroupRows) {
    const Rows<const float> group(x.At(row), x.row_stride);
    norm.Forward<kGroupRows>(group, norm.Measure<kGroupRows>(group, [](auto, int) {}),
                             Rows<float>(y.At(row), y.row_stride));
  }
  for (; row < rows.end; ++row) norm.Forward(x.At(row), norm.Measure(x.At(row)), y.At(row));
}

class ForwardPass {
 public:
  ForwardPass(const FeedForwardTensors& t, const FeedForwardOptions& options,
              const Multiplier& multiply, const LowRanks& adapters, const Tensor& y, int rank,
              Precision precision)
      : t_(t),
        y_(Matrix::Of(y)),
        options_(options),
        multiply_(multiply),
        adapters_(adapters),
        precision_(precision),
        width_(t.x.shape[1]),
        pre_norm_(options.norm != Norm::kNone && options.normalize_before),
        norm_(width_, options.epsilon, options.norm == Norm::kRms, t.norm_scale.pointer<float>(),
              t.norm_shift.pointer<float>(), options.zero_centered),
        output_norm_(width_, options.epsilon, true, t.output_norm_scale.pointer<float>(), nullptr,
                     options.zero_centered),
        hidden_dropout_(HiddenDropout(t, options, rank)),
        output_dropout_(OutputDropout(t, options)) {}

  // Leaves the second product in y. If it `finishes`, a lone thread also finishes most of the rows
  // while they are in the first-level cache. Returns the others.
  Range Multiply(const Team& team, Range rows, const Intermediates& buffers, bool finishes) const {
    const Range mine = team.Share(rows.size());
    const Matrix x = Matrix::Of(t_.x).Rows(rows);
    const Matrix floats = pre_norm_ ? buffers.normalized.Rows({0, rows.size()}) : x;
    const Operand input = OperandOf(Matrix::OfWeight(t_.weight1), floats, buffers.narrow_input);
    for (int64_t first = mine.begin; first < mine.end; first += 2 * multiply_.tile_rows()) {
      const Range some = mine.From(first, 2 * multiply_.tile_rows());
      if (pre_norm_) Normalize(norm_, x, floats, some);
      Narrow(input, some);
    }
    adapters_.first.Down(team, {floats, rows.begin});
    adapters_.gate.Down(team, {floats, rows.begin});
    if (pre_norm_ || input.narrowed.narrowed()) team.Barrier();
    const Range all = {0, t_.weight1.shape[0]};
    Range unfinished = rows;
    const auto finish = [&](Range strip, Range columns) {
      if (columns.end < width_) return;
      const int64_t end = rows.begin + RoundDown(strip.end, kGroupRows);
      FinishRows({std::exchange(unfinished.begin, end), end});
      for (int64_t row = end; options_.add_residual && row < end + strip.size(); ++row)
        PrefetchRow(t_.x.pointer<float>(row), width_);
    };
    int64_t first = 0;
    do {  // With no hidden columns, one empty slice zeroes the product.
      const Range slice = all.From(first, buffers.hidden.columns);
      const Operand hidden =
          OperandOf(Matrix::OfWeight(t_.weight2).Rows(slice),
                    buffers.hidden.Block({0, rows.size()}, slice - first), buffers.narrow_hidden);
      Expand(team, input, rows.begin, slice, hidden,
             buffers.ungated.Block({0, rows.size()}, slice - first));
      team.Barrier();
      if (team.size() > 1 && hidden.narrowed.narrowed()) {  // Each thread had a part of each row.
        Narrow(hidden, mine);
        team.Barrier();
      }
      adapters_.second.Down(team, {hidden.floats, rows.begin, first});
      const bool ends = finishes && team.size() == 1 && slice.end == all.end && !adapters_.second;
      multiply_(team, {hidden.narrowed, hidden.weight, y_.Rows(rows), first > 0},
                ends ? Epilogue(finish) : Epilogue());
      team.Barrier();
      first = slice.end;
    } while (first < all.end);
    adapters_.second.Up(team, {y_.Rows(rows), rows.begin}, true);
    return unfinished;
  }

  // Everything after that.
  void Finish(const Team& team, Range rows) const {
    const Range mine = team.Share(rows.size()) + rows.begin;
    for (int64_t row = mine.begin; row < mine.end; row += kGroupRows)
      FinishRows(mine.From(row, kGroupRows));
  }

 private:
  // A left operand as it is computed, and as its product with `weight` reads it. The two may be the
  // same.
  struct Operand {
    Matrix floats, narrowed, weight;
  };
  Operand OperandOf(const Matrix& weight, const Matrix& floats, const Matrix& room) const {
    return {floats, multiply_.NarrowedIn(room, floats, weight), weight};
  }
  void Narrow(const Operand& operand, Range rows) const {
    if (operand.narrowed.narrowed())
      multiply_.Narrow(operand.floats.Rows(rows), operand.weight, operand.narrowed.Rows(rows));
  }

  // hidden = dropout(activation(input · weight1')), or its gated form.
  void Expand(const Team& team, const Operand& input, int64_t first_row, Range slice,
              const Operand& hidden, const Matrix& ungated) const {
    if (adapters_.first || adapters_.gate) {
      adapters_.first.Up(team, {t_.gate_weight ? ungated : hidden.floats, first_row, slice.begin});
      adapters_.gate.Up(team, {hidden.floats, first_row, slice.begin});
      team.Barrier();
    }
    const auto product = [&](const Matrix& left, const Matrix& weight, const Tensor& bias,
                             const LowRank& adapter, const Tensor& saved, const Matrix& out,
                             bool last) {
      const auto finish = [&](Range rows, Range columns) {
        const Range global = columns + slice.begin;
        for (int64_t i = rows.begin; i < rows.end; ++i) {
          float* values = out.At(i, columns.begin);
          const float* shift = bias.pointer<float>(global.begin);
          if (saved) {
            if (shift) AddRow(std::exchange(shift, nullptr), values, columns.size());
            Save(values, saved, first_row + i, global);
          }
          ActivateRow(last ? options_.activation : Activation::kNone, precision_, values, shift,
                      nullptr, columns.size());
          if (!last) continue;
          if (t_.gate_weight)
            MultiplyRows(values, ungated.At(i, columns.begin), values, columns.size());
          if (hidden_dropout_.active())
            DropRow(hidden_dropout_, {first_row + i}, global, values, values);
        }
        if (last && team.size() == 1 && columns.end == slice.size()) Narrow(hidden, rows);
      };
      multiply_(team, {left, weight.Columns(slice), out, bool(adapter)}, finish);
    };
    product(input.narrowed, input.weight, t_.bias1, adapters_.first, t_.saved_hidden,
            t_.gate_weight ? ungated : hidden.floats, !t_.gate_weight);
    if (!t_.gate_weight) return;
    const Matrix gate = Matrix::OfWeight(t_.gate_weight);
    const bool alike = multiply_.NarrowsAlike(input.weight, gate);
    // A thread reads only its own part of `ungated` as long as both products are cut alike. They
    // are not if the second half of a stacked weight starts within a panel, or narrows the input
    // for itself.
    if (!alike || !Multiplier::CutsAlike(input.weight, gate)) team.Barrier();
    product(alike ? input.narrowed : input.floats, gate, t_.gate_bias, adapters_.gate,
            t_.saved_gate, hidden.floats, true);
  }

  HWY_NOINLINE void Save(const float* values, const Tensor& saved, int64_t row,
                         Range columns) const {
    WithFloatType(saved.dtype, [&]<class T>(T) {
      PrefetchRow(saved.pointer<T>(row + multiply_.tile_rows(), columns.begin), columns.size());
      CopyRow(values, saved.pointer<T>(row, columns.begin), columns.size());
    });
  }

  void FinishRows(Range rows) const {
    const bool post_norm = options_.norm != Norm::kNone && !options_.normalize_before;
    const float* bias = t_.bias2.pointer<float>();
    // Most blocks have nothing between the bias and the residual, which then take one pass.
    const bool joins_bias = bias && options_.add_residual && !output_dropout_.active() &&
                            !t_.saved_unscaled && !t_.output_scale && !t_.output_norm_scale;
    for (int64_t row = rows.begin; !joins_bias && row < rows.end; ++row) {
      float* y = y_.At(row);
      if (bias) AddRow(bias, y, width_);
      DropRow(output_dropout_, {row}, {0, width_}, y, y);
      if (t_.saved_unscaled) CopyRow(y, t_.saved_unscaled.pointer<float>(row), width_);
      if (t_.output_scale) MultiplyRows(y, t_.output_scale.pointer<float>(), y, width_);
    }
    if (t_.output_norm_scale) Normalize(output_norm_, y_, y_, rows);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* y = y_.At(row);
      const float* x = t_.x.pointer<float>(row);
      if (joins_bias) {
        ForEachVector(width_,
                      [=](auto at) { at.Store(y, at.Load(y) + at.Load(bias) + at.Load(x)); });
      } else if (options_.add_residual) {
        AddRow(x, y, width_);
      }
      if (post_norm && t_.saved_sum) CopyRow(y, t_.saved_sum.pointer<float>(row), width_);
    }
    if (post_norm) Normalize(norm_, y_, y_, rows);
  }

  const FeedForwardTensors& t_;
  Matrix y_;
  const FeedForwardOptions& options_;
  const Multiplier& multiply_;
  const LowRanks& adapters_;
  Precision precision_;
  int64_t width_;
  bool pre_norm_;
  RowNorm norm_, output_norm_;
  Dropout hidden_dropout_, output_dropout_;
};

}  // namespace

void FeedForwardKernel(Context& context, const FeedForwardTensors& given,
                       const FeedForwardOptions& options) {
  const FeedForwardTensors t = Unstacked(given, options);
  const int64_t rows = t.x.shape[0], width = t.x.shape[1], hidden = t.weight1.shape[0];
  const Multiplier multiply(context);
  const bool in_words = NarrowsActivations(t.weight1) || NarrowsActivations(t.weight2);
  const int64_t most_rows = in_words ? kNarrowedRows : kBlockRows;
  const int64_t block = std::min(rows, most_rows);
  const int64_t narrow_rows = context.allows_bfloat16() ? block : 0;
  const int64_t normalized_rows = options.normalize_before ? block : 0;
  const int64_t ungated_rows = t.gate_weight ? block : 0;
  // Slices are whole runs of the second product, so that its sums do not depend on their width.
  const int64_t own_slice = std::min(hidden, in_words ? kLongestRun : kDepthBlock),
                shared_slice = std::min(hidden, kSharedSlice);
  const PrivateMatrix own_normalized(context, normalized_rows, width);
  const PrivateMatrix own_hidden(context, block, own_slice);
  const PrivateMatrix own_ungated(context, ungated_rows, own_slice);
  const PrivateMatrix own_narrow_input(context, narrow_rows, NarrowWidth(width));
  const PrivateMatrix own_narrow_hidden(context, narrow_rows, NarrowWidth(own_slice));
  const Intermediates shared = {SharedMatrix(context, normalized_rows, width),
                                SharedMatrix(context, block, shared_slice),
                                SharedMatrix(context, ungated_rows, shared_slice),
                                SharedMatrix(context, narrow_rows, NarrowWidth(width)),
                                SharedMatrix(context, narrow_rows, NarrowWidth(shared_slice))};
  const LowRanks adapters(context, {t, options}, multiply, rows);
  const SumOverRanks sum(context, t.y);
  if (context.planning()) return;

  const ForwardPass pass(t, options, multiply, adapters, sum.part(), context.ring().rank(),
                         context.precision());
  const int64_t rows_to_work_alone = in_words ? kRowsToWorkAlone / 2 : kRowsToWorkAlone;
  const int threads = ThreadsFor(context.threads(), 2 * ProductCycles(rows, width, hidden));
  Parallel(threads, [&](const Team& all) {
    const int thread = all.thread();
    const bool alone =
        all.size() == 1 || rows >= rows_to_work_alone * all.size() || multiply.KeepsRows(all, rows);
    const Team team = alone ? all.Subteam(1) : all;
    const Range mine = alone ? all.Share(rows) : Range{0, rows};
    const Intermediates own = {own_normalized[thread], own_hidden[thread], own_ungated[thread],
                               own_narrow_input[thread], own_narrow_hidden[thread]};
    for (int64_t i = 0, blocks = DivideUp(mine.size(), most_rows); i < blocks; ++i) {
      const Range some = mine.Part(i, blocks, multiply.tile_rows());
      const Range rest = pass.Multiply(team, some, alone ? own : shared, !context.sharded());
      if (!context.sharded()) pass.Finish(team, rest);
    }
  });
  if (!context.sharded()) return;
  sum.Reduce();
  Parallel(threads, [&](const Team& team) { pass.Finish(team, {0, rows}); });
  sum.Deliver();
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::FeedForward, FeedForwardKernel, .any_dtype = "saved_hidden saved_gate")
#endif
