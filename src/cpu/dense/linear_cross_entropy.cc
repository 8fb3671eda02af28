// An output head with its loss. Both passes gather a chunk of the rows that matter, and take it
// through the classes one slice at a time. So scratch holds one tile of the logits, and an ignored
// row costs nothing unless its logits are wanted.
#include <cmath>
#include <numeric>

#include "cpu/targets.h"
#include "ops/linear_cross_entropy/geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/linear_cross_entropy.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/matmul-inl.h"
#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// A chunk shares one packing of the weight, and one pass over its gradient.
constexpr int64_t kChunkRows = 8 * kWholeTiles;
// Forward, a thread takes so many classes at a time. That fixes the order of a softmax's sum.
constexpr int64_t kSliceClasses = kMostColumns;
// Backward, the team takes so many between barriers. Their gradient fills 6 MB of the last-level
// cache, from which two products read it.
constexpr int64_t kBandClasses = 4 * kSliceClasses;

// Of one row's logits within a slice.
struct Summary {
  float largest;
  float weights;  // The sum of exp(logit - largest).
  float logits;   // Their own sum, for label smoothing.
};

HWY_INLINE Summary Summarize(const float* logits, int64_t size) {
  // It starts finite, so that a slice whose classes are all masked with -infinity weighs nothing.
  Vec top = Splat(std::numeric_limits<float>::lowest()), sum = Zero(), weights = Zero();
  ForEachVector(size, [&](auto at) {
    const Vec x = at.Load(logits);
    top = hn::Max(top, at.Within(x, -kInfinity));
    sum += x;
  });
  top = Splat(MaxOfLanes(top));
  MapVectors(
      size, [&](auto at) { return at.Within(ExpOfNonPositive(at.Load(logits) - top)); },
      [&](auto, Vec terms) { weights += terms; });
  return {hn::GetLane(top), SumOfLanes(weights), SumOfLanes(sum)};
}

// The part that both passes share: which rows they take, and those rows' logits.
class Head {
 public:
  Head(Context& context, const LinearCrossEntropyTensors& t,
       const LinearCrossEntropyOptions& options)
      : multiply(context),
        most_rows(std::min(t.x.shape[0], kChunkRows)),
        classes{0, t.weight.shape[0]},
        t_(t),
        ignore_index_(options.ignore_index),
        data_(context.data()),
        weight_(Matrix::OfWeight(t.weight)),
        x_(SharedMatrix(context, most_rows, t.x.shape[1])),
        narrowed_(multiply.NarrowedIn(SharedMatrix(context, most_rows, NarrowWidth(t.x.shape[1])),
                                      x_, weight_)),
        rows_(context.Shared<int64_t>(t.x.shape[0])) {}

  int64_t label(int64_t row) const { return t_.labels.at<int64_t>(row); }
  bool is_ignored(int64_t row) const { return label(row) == ignore_index_; }

  void ChooseRows(bool ignored_too) {
    for (int64_t row = 0; row < t_.x.shape[0]; ++row) {
      if (ignored_too || !is_ignored(row)) rows_[count_++] = row;
    }
  }
  int64_t chunks() const { return std::max<int64_t>(DivideUp(count_, kChunkRows), 1); }
  double cycles() const { return ProductCycles(count_, x_.columns + 16, classes.end); }

  // Returns the chunk's rows. Whoever reads x() or calls Logits() must first pass a barrier.
  std::span<const int64_t> Gather(const Team& team, int64_t chunk, bool narrows) const {
    const Range part = Range{0, count_}.Part(chunk, chunks());
    const Range mine = team.Share(part.size());
    for (int64_t i = mine.begin; i < mine.end; ++i)
      CopyRow(t_.x.pointer<float>(rows_[part.begin + i]), x_.At(i), x_.columns);
    if (narrows) multiply.Narrow(x_.Rows(mine), weight_, narrowed_.Rows(mine));
    return {rows_ + part.begin, size_t(part.size())};
  }
  const Matrix& x() const { return x_; }

  // The products for some of the chunk's rows. Finish() makes logits of them.
  void Logits(const Team& team, Range some, Range slice, const Matrix& out,
              Epilogue epilogue) const {
    multiply(team, {narrowed_.Rows(some), weight_.Columns(slice), out}, epilogue);
  }

  // Adds the bias, and rounds to the data's dtype, so that the loss is that of the logits as they
  // are returned. They are also stored in `to`, unless that is null.
  HWY_INLINE void Finish(float* logits, Range columns, void* to = nullptr) const {
    if (t_.bias) AddRow(t_.bias.pointer<float>(columns.begin), logits, columns.size());
    WithFloatType(data_, [&]<class T>(T) {
      constexpr bool kRounds = !std::is_same_v<T, float>;
      T room[kMostColumns];
      T* stored = to != nullptr ? static_cast<T*>(to) : room;
      if (kRounds || to != nullptr) CopyRow(logits, stored, columns.size());
      if (kRounds) CopyRow(stored, logits, columns.size());
    });
  }

  const Multiplier multiply;
  const int64_t most_rows;  // In a chunk.
  const Range classes;

 private:
  const LinearCrossEntropyTensors& t_;
  int64_t ignore_index_;
  DType data_;
  Matrix weight_, x_, narrowed_;
  int64_t* rows_;
  int64_t count_ = 0;
};

// Joins a row's slices in their order. Returns its loss.
float LossOf(std::span<const Summary> slices, float of_label, int64_t classes, double smoothing,
             float* saved) {
  const float largest = std::ranges::max(slices, {}, &Summary::largest).largest;
  double weights = 0, logits = 0;
  for (const Summary& slice : slices) {
    weights += double(slice.weights) * std::exp(double(slice.largest) - largest);
    logits += slice.logits;
  }
  if (saved != nullptr) saved[0] = largest, saved[1] = float(weights);
  double loss = std::log(weights) + (1 - smoothing) * (double(largest) - of_label);
  if (smoothing > 0) loss += smoothing * (largest - logits / double(classes));
  return float(loss);
}

}  // namespace

void LinearCrossEntropyKernel(Context& context, const LinearCrossEntropyTensors& t,
                              const LinearCrossEntropyOptions& options) {
  Head head(context, t, options);
  const int64_t all_rows = t.x.shape[0], slices = DivideUp(head.classes.end, kSliceClasses);
  const PrivateMatrix tiles(context, head.most_rows, std::min(head.classes.end, kSliceClasses));
  auto* summaries = context.Shared<Summary>(head.most_rows, slices);
  auto* of_labels = context.Shared<float>(head.most_rows);
  auto* losses = t.losses ? t.losses.pointer<float>() : context.Shared<float>(all_rows);
  if (context.planning()) return;

  head.ChooseRows(/*ignored_too=*/bool(t.logits));
  FillRow(losses, all_rows);
  for (int64_t row = 0; t.saved_softmax && row < all_rows; ++row)
    FillRow(t.saved_softmax.pointer<float>(row), 2);

  const auto summarize = [&](const Team& alone, std::span<const int64_t> rows, Range some,
                             int64_t index) {
    const Range slice = head.classes.From(index * kSliceClasses, kSliceClasses);
    const Matrix tile = tiles[alone.thread()].Block(some, {0, slice.size()});
    head.Logits(alone, some, slice, tile, [&](Range strip, Range columns) {
      if (columns.end < slice.size()) return;  // The driver finishes a row from left to right.
      for (int64_t i = some.begin + strip.begin; i < some.begin + strip.end; ++i) {
        float* logits = tile.At(i - some.begin);
        head.Finish(logits, slice, t.logits.pointer(rows[i], slice.begin));
        if (head.is_ignored(rows[i])) continue;
        summaries[i * slices + index] = Summarize(logits, slice.size());
        const int64_t label = head.label(rows[i]);
        if (slice.contains(label)) of_labels[i] = logits[label - slice.begin];
      }
    });
  };
  Parallel(ThreadsFor(context.threads(), head.cycles()), [&](const Team& team) {
    // With few slices, the threads divide each one's rows too.
    const int64_t bands = slices < int64_t{4} * team.size() ? team.size() : 1;
    const Range tasks = team.Share(bands * slices);
    for (int64_t chunk = 0; chunk < head.chunks(); ++chunk) {
      const std::span<const int64_t> rows = head.Gather(team, chunk, /*narrows=*/true);
      const Range all = {0, std::ssize(rows)}, mine = team.Share(all.end);
      team.Barrier();
      for (int64_t task = tasks.begin; task < tasks.end; ++task)
        summarize(team.Subteam(1), rows, all.Part(task / slices, bands), task % slices);
      team.Barrier();
      for (int64_t i = mine.begin; i < mine.end; ++i) {
        if (head.is_ignored(rows[i])) continue;
        losses[rows[i]] =
            LossOf({summaries + i * slices, size_t(slices)}, of_labels[i], head.classes.end,
                   options.label_smoothing, t.saved_softmax.pointer<float>(rows[i]));
      }
    }
  });
  t.y.at<float>() =
      float(std::accumulate(losses, losses + all_rows, 0.0) / LossDivisor(t, options));
}

void LinearCrossEntropyBackwardKernel(Context& context,
                                      const Backward<LinearCrossEntropyTensors>& t,
                                      const LinearCrossEntropyOptions& options) {
  const LinearCrossEntropyTensors& forward = t.forward;
  const LinearCrossEntropyTensors& grad = t.grad;
  Head head(context, forward, options);
  const int64_t width = forward.x.shape[1];
  const Matrix tile =
      SharedMatrix(context, head.most_rows, std::min(head.classes.end, kBandClasses));
  const Matrix grad_chunk = SharedMatrix(context, grad.x ? head.most_rows : 0, width);
  if (context.planning()) return;

  head.ChooseRows(/*ignored_too=*/bool(grad.logits));
  const auto of_y = float(grad.y.at<float>() / LossDivisor(forward, options));
  const auto of_label = float(1 - options.label_smoothing);
  const auto of_each = float(options.label_smoothing / double(head.classes.end));

  // to = the gradient of these logits, which may lie there themselves.
  const auto differentiate = [&](int64_t row, Range columns, const auto* logits, float* to) {
    if (head.is_ignored(row)) {
      FillRow(to, columns.size());
    } else {
      const float* saved = forward.saved_softmax.pointer<float>(row);
      const float grad_loss = of_y + (grad.losses ? grad.losses.at<float>(row) : 0);
      const Vec largest = Splat(saved[0]), share = Splat(1 / saved[1]), each = Splat(of_each);
      const Vec factor = Splat(grad_loss);
      MapVectors(
          columns.size(), [&](auto at) { return ExpOfNonPositive(at.Load(logits) - largest); },
          [&](auto at, Vec weights) { at.Store(to, hn::MulSub(weights, share, each) * factor); });
      if (columns.contains(head.label(row)))
        to[head.label(row) - columns.begin] -= grad_loss * of_label;
    }
    if (!grad.logits) return;
    CopyFloats({grad.logits.pointer(row, columns.begin), grad.logits.dtype}, {to, DType::kFloat32},
               columns.size(), /*add=*/true);
  };
  const auto fill = [&](const Team& team, std::span<const int64_t> rows, Range band) {
    const Range all = {0, std::ssize(rows)}, mine = team.Share(all.end);
    if (forward.logits) {
      return WithFloatType(forward.logits.dtype, [&]<class T>(T) {
        for (int64_t i = mine.begin; i < mine.end; ++i)
          differentiate(rows[i], band, forward.logits.pointer<T>(rows[i], band.begin), tile.At(i));
      });
    }
    head.Logits(team, all, band, tile.Block(all, {0, band.size()}), [&](Range strip, Range part) {
      for (int64_t i = strip.begin; i < strip.end; ++i) {
        float* logits = tile.At(i, part.begin);
        head.Finish(logits, part + band.begin);
        differentiate(rows[i], part + band.begin, logits, logits);
      }
    });
  };

  Parallel(ThreadsFor(context.threads(), 2 * head.cycles()), [&](const Team& team) {
    const Range own = team.Share(forward.x.shape[0]);
    for (int64_t row = own.begin; grad.x && row < own.end; ++row)
      FillRow(grad.x.pointer<float>(row), width);
    // With no rows there is still one chunk, whose empty products are the parameters' gradients.
    for (int64_t chunk = 0; chunk < head.chunks(); ++chunk) {
      const std::span<const int64_t> rows = head.Gather(team, chunk, !forward.logits);
      const Range all = {0, std::ssize(rows)}, mine = team.Share(all.end);
      team.Barrier();
      for (int64_t first = 0; first < head.classes.end; first += kBandClasses) {
        const Range band = head.classes.From(first, kBandClasses);
        const Matrix gradient = tile.Block(all, {0, band.size()});
        fill(team, rows, band);
        team.Barrier();
        if (grad.x) {
          head.multiply(team, {gradient, Matrix::Of(forward.weight).Rows(band),
                               grad_chunk.Rows(all), first > 0});
        }
        if (grad.weight) {
          head.multiply(
              team, {gradient.Transposed(), head.x().Rows(all), Matrix::Of(grad.weight).Rows(band),
                     chunk > 0 || grad.weight.accumulate});
        }
        SumRows(team, gradient, grad.bias.pointer<float>(first), chunk > 0);
        team.Barrier();
      }
      for (int64_t i = mine.begin; grad.x && !head.classes.empty() && i < mine.end; ++i)
        CopyRow(grad_chunk.At(i), grad.x.pointer<float>(rows[i]), width);
    }
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::LinearCrossEntropy, LinearCrossEntropyKernel, .any_dtype = "logits")
SEQFUSE_EXPORT(seqfuse::LinearCrossEntropyBackward, LinearCrossEntropyBackwardKernel,
               .any_dtype = "logits grad.logits", .adds_to = "grad.weight")
#endif
