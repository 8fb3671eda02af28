// The feed-forward block's gradients. Forward saved only the hidden pre-activations; the epilogue
// of the first product here recomputes the activation along with its slope.
#include "cpu/targets.h"
#include "ops/block_dropout.h"
#include "ops/feed_forward/geometry.h"
#include "plan/sharding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/feed_forward_backward.cc"
#include <hwy/foreach_target.h>

#include "cpu/dense/adapter-inl.h"
#include "cpu/dense/feed_forward-inl.h"
#include "cpu/simd/norm-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// The hidden values and their gradients exist for one block of rows and one slice of columns at a
// time. Both are whole blocks of depth, so the sums over them split where one long product's would.
constexpr int64_t kBlockRows = 4 * kDepthBlock;
constexpr int64_t kSlice = 4 * kDepthBlock;

// The gradients of everything between the two ends of the residual.
class Branch {
 public:
  Branch(Context& context, const Backward<FeedForwardTensors>& t, const FeedForwardOptions& options)
      : forward_(t.forward),
        grad_(t.grad),
        options_(options),
        rank_(context.ring().rank()),
        rows_(t.forward.x.shape[0]),
        width_(t.forward.x.shape[1]),
        hidden_width_(t.forward.weight1.shape[0]),
        grad_output_(SharedMatrix(context, std::min(rows_, kBlockRows), width_)),
        hidden_(SharedMatrix(context, grad_output_.rows, std::min(hidden_width_, kSlice))),
        grad_hidden_(SharedMatrix(context, grad_output_.rows, hidden_.columns)),
        grad_gate_(SharedMatrix(context, forward_.gate_weight ? hidden_.rows : 0, hidden_.columns)),
        scale_terms_(SharedMatrix(context, grad_.output_scale ? grad_output_.rows : 0, width_)),
        multiply_(context),
        adapters_(context, {forward_, options}, multiply_, rows_, true) {}

  // `grad_input` may be `grad_sum`, and is added to if it says so.
  void Run(int threads, const Tensor& input, const Tensor& grad_sum,
           const Tensor& grad_input) const {
    const Dropout output_dropout = OutputDropout(forward_, options_);
    const double cycles = 4 * ProductCycles(rows_, width_, hidden_width_);
    Parallel(ThreadsFor(threads, cycles), [&](const Team& team) {
      // Even with no rows or no hidden columns, there is one turn that writes the zeros.
      for (int64_t first = 0; first < std::max<int64_t>(rows_, 1); first += kBlockRows) {
        const Range rows = Range{0, rows_}.From(first, kBlockRows);
        const Range mine = team.Share(rows.size());
        for (int64_t i = mine.begin; i < mine.end; ++i) {
          const float* gradient = ThroughScale(grad_sum.pointer<float>(first + i), i, first + i);
          DropRow(output_dropout, {first + i}, {0, width_}, gradient, grad_output_.At(i));
        }
        const Window x = {Matrix::Of(input).Rows(rows), first};
        const Window grad_output = {grad_output_.Rows(rows - first), first};
        if (grad_.lora_b1) adapters_.first.Down(team, x);
        if (grad_.gate_lora_b) adapters_.gate.Down(team, x);
        adapters_.second.BackThroughUp(team, grad_output);
        team.Barrier();
        SumRows(team, grad_output_.Rows(rows - first), grad_.bias2.pointer<float>(), first > 0);
        if (grad_.output_scale)
          SumRows(team, scale_terms_.Rows(rows - first), grad_.output_scale.pointer<float>(),
                  first > 0);
        for (int64_t column = 0; column < std::max<int64_t>(hidden_width_, 1); column += kSlice) {
          RunSlice(team, rows, Range{0, hidden_width_}.From(column, kSlice), input, grad_input);
        }
        if (adapters_.first || adapters_.gate || adapters_.second)
          FinishAdapters(team, x, grad_output, grad_input);
      }
    });
  }

 private:
  // The gradient of a row before the layer scale. `i` places it in scratch, and `row` in the whole.
  const float* ThroughScale(const float* gradient, int64_t i, int64_t row) const {
    if (!forward_.output_scale) return gradient;
    if (grad_.output_scale)
      MultiplyRows(gradient, forward_.saved_unscaled.pointer<float>(row), scale_terms_.At(i),
                   width_);
    MultiplyRows(gradient, forward_.output_scale.pointer<float>(), grad_output_.At(i), width_);
    return grad_output_.At(i);
  }

  void RunSlice(const Team& team, Range rows, Range slice, const Tensor& input,
                const Tensor& grad_input) const {
    const auto corner = [&](const Matrix& scratch) {
      return scratch.Block({0, rows.size()}, {0, slice.size()});
    };
    const Matrix grad_output = grad_output_.Rows({0, rows.size()});
    const Dropout dropout = HiddenDropout(forward_, options_, rank_);
    const auto window = [&](const Matrix& values) {
      return Window{values, rows.begin, slice.begin};
    };
    if (adapters_.second) {
      adapters_.second.BackThroughDown(team, window(corner(grad_hidden_)));
      team.Barrier();
    }
    multiply_(team,
              {grad_output, Matrix::Of(forward_.weight2).Columns(slice), corner(grad_hidden_),
               bool(adapters_.second)},
              [&](Range some, Range columns) {
                for (int64_t i = some.begin; i < some.end; ++i) {
                  ThroughActivation(dropout, i, columns, rows.begin + i, columns + slice.begin);
                }
              });
    team.Barrier();

    const bool later_rows = rows.begin > 0;
    if (grad_.weight2) {
      multiply_(team, {grad_output.Transposed(), corner(hidden_),
                       Matrix::Of(grad_.weight2).Columns(slice), later_rows});
    }
    if (grad_.lora_b2) adapters_.second.Down(team, window(corner(hidden_)));
    adapters_.second.GradientOfA(team, window(corner(hidden_)), grad_.lora_a2);
    adapters_.first.BackThroughUp(team, window(corner(grad_hidden_)));
    adapters_.first.GradientOfB(team, window(corner(grad_hidden_)), grad_.lora_b1);
    adapters_.gate.BackThroughUp(team, window(corner(grad_gate_)));
    adapters_.gate.GradientOfB(team, window(corner(grad_gate_)), grad_.gate_lora_b);
    const auto first_product = [&](const Matrix& gradient, const Tensor& weight,
                                   const Tensor& grad_weight, const Tensor& grad_bias, bool add) {
      if (grad_weight) {
        multiply_(team, {gradient.Transposed(), Matrix::Of(input).Rows(rows),
                         Matrix::Of(grad_weight).Rows(slice), later_rows});
      }
      SumRows(team, gradient, grad_bias.pointer<float>(slice.begin), later_rows);
      if (grad_input) {
        multiply_(team, {gradient, Matrix::Of(weight).Rows(slice),
                         Matrix::Of(grad_input).Rows(rows), add});
      }
    };
    first_product(corner(grad_hidden_), forward_.weight1, grad_.weight1, grad_.bias1,
                  grad_input.accumulate || slice.begin > 0);
    if (forward_.gate_weight) {
      first_product(corner(grad_gate_), forward_.gate_weight, grad_.gate_weight, grad_.gate_bias,
                    true);
    }
    team.Barrier();
  }

  // What needs a sum over all the slices.
  void FinishAdapters(const Team& team, const Window& x, const Window& grad_output,
                      const Tensor& grad_input) const {
    adapters_.second.GradientOfB(team, grad_output, grad_.lora_b2);
    adapters_.first.GradientOfA(team, x, grad_.lora_a1);
    adapters_.gate.GradientOfA(team, x, grad_.gate_lora_a);
    if (grad_input) {
      const Window grad_x = {Matrix::Of(grad_input).Rows(x.rows()), x.first_row};
      adapters_.first.BackThroughDown(team, grad_x, true);
      adapters_.gate.BackThroughDown(team, grad_x, true);
    }
    team.Barrier();
  }

  // A piece of a saved row as floats, in `room` if it has to be widened.
  const float* Saved(const Tensor& saved, int64_t row, Range columns, float* room) const {
    if (!saved) return nullptr;
    WithFloatType(saved.dtype, [&]<class T>(T) {
      PrefetchRow(saved.pointer<T>(row + multiply_.tile_rows(), columns.begin), columns.size());
      if constexpr (sizeof(T) == 2)
        CopyRow(saved.pointer<T>(row, columns.begin), room, columns.size());
    });
    return saved.dtype == DType::kFloat32 ? saved.pointer<float>(row, columns.begin) : room;
  }

  // Turns the gradient of a piece of a hidden row into those of its pre-activations, and recomputes
  // the piece itself. `i` and `local` place it in scratch; `row` and `columns` in the whole.
  void ThroughActivation(const Dropout& dropout, int64_t i, Range local, int64_t row,
                         Range columns) const {
    float factors[kMostColumns], slopes[kMostColumns], widened[2][kMostColumns];
    float* hidden = hidden_.At(i, local.begin);
    float* gradient = grad_hidden_.At(i, local.begin);
    float* grad_gate = grad_gate_.At(i, local.begin);
    const float* linear = Saved(forward_.saved_hidden, row, columns, widened[0]);
    const float* gate = Saved(forward_.saved_gate, row, columns, widened[1]);
    PrefetchRow(hidden_.At(i + multiply_.tile_rows(), local.begin), columns.size());
    DropRow(dropout, {row}, columns, nullptr, factors);
    DifferentiateRow(options_.activation, gate ? gate : linear, hidden, slopes, columns.size());
    ForEachVector(columns.size(), [&](auto at) {
      const Vec incoming = at.Load(gradient) * at.Load(factors);
      const Vec activated = at.Load(hidden);
      if (gate) {
        at.Store(gradient, incoming * activated);
        at.Store(grad_gate, incoming * at.Load(linear) * at.Load(slopes));
        at.Store(hidden, activated * at.Load(linear) * at.Load(factors));
      } else {
        at.Store(gradient, incoming * at.Load(slopes));
        at.Store(hidden, activated * at.Load(factors));
      }
    });
  }

  const FeedForwardTensors& forward_;
  const FeedForwardTensors& grad_;
  const FeedForwardOptions& options_;
  int rank_;
  int64_t rows_, width_, hidden_width_;
  Matrix grad_output_, hidden_, grad_hidden_, grad_gate_, scale_terms_;
  Multiplier multiply_;
  LowRanks adapters_;
};

}  // namespace

void FeedForwardBackwardKernel(Context& context, const Backward<FeedForwardTensors>& given,
                               const FeedForwardOptions& options) {
  const Backward<FeedForwardTensors> t = Unstacked(given, options);
  const auto& [forward, grad] = t;
  const Branch branch(context, t, options);
  const LayerNormOptions norm = {options.epsilon, options.norm == Norm::kRms,
                                 options.zero_centered};
  Tensor grad_branch = grad.y;
  if (forward.output_norm_scale) {
    grad_branch = context.Scratch(DType::kFloat32, forward.x.shape);
    // An empty problem saves nothing.
    const Tensor& output = forward.saved_unscaled ? forward.saved_unscaled : forward.x;
    LayerNormBackwardKernel(
        context,
        {.forward = {.x = output, .scale = forward.output_norm_scale},
         .grad = {.x = grad_branch, .scale = grad.output_norm_scale, .y = grad.y}},
        {options.epsilon, true, options.zero_centered});
  }
  const auto run_branch = [&](const Tensor& input, const Tensor& grad_sum,
                              const Tensor& grad_input) {
    const SumOverRanks sum(context, grad_input);
    if (context.planning()) return;
    branch.Run(context.threads(), input, grad_sum, sum.part());
    sum.Reduce();
    sum.Deliver();
  };
  const auto through_norm = [&](const Tensor& x, const Tensor& grad_x, const Tensor& grad_y,
                                const Tensor& grad_around) {
    LayerNormBackwardKernel(context,
                            {.forward = {.x = x, .scale = forward.norm_scale},
                             .grad = {.x = grad_x,
                                      .scale = grad.norm_scale,
                                      .shift = grad.norm_shift,
                                      .y = grad_y,
                                      .sum = grad_around}},
                            norm);
  };
  const Tensor onto_residual = options.add_residual ? AddTo(grad.x) : grad.x;

  if (options.norm == Norm::kNone) {
    if (options.add_residual && !context.planning()) CopyView(grad.y, grad.x, context.threads());
    run_branch(forward.x, grad_branch, onto_residual);
  } else if (options.normalize_before) {
    const Tensor normalized = context.Scratch(DType::kFloat32, forward.x.shape);
    const Tensor grad_normalized = context.OrScratch(grad.x, DType::kFloat32, forward.x.shape);
    LayerNormKernel(
        context,
        {.x = forward.x, .scale = forward.norm_scale, .shift = forward.norm_shift, .y = normalized},
        norm);
    run_branch(normalized, grad_branch, grad_normalized);
    through_norm(forward.x, grad.x, grad_normalized, options.add_residual ? grad.y : Tensor());
  } else {
    const Tensor grad_sum = context.OrScratch(grad.x, DType::kFloat32, forward.x.shape);
    // An empty problem saves nothing.
    through_norm(forward.saved_sum ? forward.saved_sum : forward.x, grad_sum, grad.y, {});
    run_branch(forward.x, grad_sum, onto_residual);
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::FeedForwardBackward, FeedForwardBackwardKernel,
               .any_dtype = "saved_hidden saved_gate")
#endif
