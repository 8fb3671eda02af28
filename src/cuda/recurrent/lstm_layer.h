// One layer of an LSTM as its kernels see it, and the cell. Both directions run at once, each
// sample taking its n-th step in the n-th round, from whichever end it starts.
#pragma once

#include "cuda/runtime/faults.h"
#include "cuda/runtime/functions.h"
#include "ops/lstm/geometry.h"

namespace seqfuse::cuda {

// A unit's vectors side by side in float32, by where each starts in multiples of `hidden`. Their
// gradients are laid out alike.
enum LstmVector : uint8_t {
  kOffset = 0,  // The biases and the gate norms' shifts, summed.
  kGateScale = 4,
  kRecurrentScale = 8,
  kCellScale = 12,
  kCellShift = 13,
  kAllVectors = 14,
};

struct Gates {
  float i, f, g, o;
  float c_in;
  float cell;  // Before any norm.
  bool clipped;

  // The gradients of the four pre-activations and of c_in.
  struct Gradients {
    float gate[4];
    float c_in;
  };
  SEQFUSE_DEVICE Gradients Backward(float grad_cell, float grad_o) const {
    const float of_o = grad_o * o * (1 - o);
    if (clipped) return {{0, 0, 0, of_o}, 0};
    return {{grad_cell * g * i * (1 - i), grad_cell * c_in * f * (1 - f),
             grad_cell * i * (1 - g * g), of_o},
            grad_cell * f};
  }
};

struct LstmLayer {
  // Checks the lengths and resets. Select() must follow.
  LstmLayer(Context& context, const LstmTensors& t, const LstmOptions& options);
  void Select(Queue queue, const LstmTensors& t, const LstmOptions& options, int64_t layer);

  constexpr bool normed() const { return norm != LstmNorm::kNone; }
  constexpr int64_t vector_width() const { return (normed() ? kAllVectors : kGateScale) * hidden; }

  SEQFUSE_DEVICE SequenceWalk Walk(int64_t direction, int64_t sample) const {
    return {lengths[sample].positions.end, direction == 1 || reverse};
  }
  // Whether the state is zeroed on its way into the step after `taken` others.
  SEQFUSE_DEVICE bool Resets(SequenceWalk walk, int64_t taken, int64_t sample) const {
    const int64_t cut = walk.Cut(walk.Step(taken));
    return resets && cut < walk.length && resets.Flag(cut, sample);
  }
  // Whether the state that leaves that step goes into another. -1 stands for the initial state.
  SEQFUSE_DEVICE bool Carries(SequenceWalk walk, int64_t taken, int64_t sample) const {
    return taken + 1 < walk.length && !Resets(walk, taken + 1, sample);
  }
  SEQFUSE_DEVICE float RecurrentFactor(int64_t direction, int64_t sample, int64_t column) const {
    const Dropout& dropout = recurrent_dropout[direction];
    return dropout.active() ? static_cast<float>(dropout.Keyed().Factor({0, sample}, column)) : 1;
  }
  SEQFUSE_DEVICE const float* Vector(int64_t direction, LstmVector which) const {
    return vectors + direction * vector_width() + which * hidden;
  }

  SEQFUSE_DEVICE Gates Cell(const float (&pre_activation)[4], float c_in) const {
    Gates gates = {Sigmoid(pre_activation[0]), Sigmoid(pre_activation[1]), tanhf(pre_activation[2]),
                   Sigmoid(pre_activation[3]), c_in};
    const float cell = gates.f * c_in + gates.i * gates.g;
    const bool below = cell < clip_low || (clips_nan && cell != cell), above = cell > clip_high;
    gates.cell = below ? clip_low : above ? clip_high : cell;
    gates.clipped = below || above;
    return gates;
  }

  int64_t steps, batch, hidden, output, directions;
  bool reverse, projects, clips_nan;
  LstmNorm norm;
  float epsilon, clip_low, clip_high;
  Segments lengths;
  View resets;     // [steps, batch], bool
  float* vectors;  // [directions, vector_width()]

  int64_t first_unit = 0;
  Dropout recurrent_dropout[2];
};

// to = dropout(from) for real tokens, and zero for padding. Both are [steps, batch, width].
void PassTokens(Queue queue, const LstmLayer& layer, const Tensor& from, const Dropout& dropout,
                const Tensor& to);

// [..., steps, batch, width] scratch as [..., tokens, width].
Tensor AsTokens(const Tensor& scratch);

// The layer's entries of a list of weights as [directions, out, in], with rows that cuBLAS's best
// kernels take. It copies them unless a lone one will do.
Tensor StackWeights(Context& context, const LstmLayer& layer, const TensorList& weights);

// The step-wise kernels give a block up to 256 columns of one sample's step, or with a norm all.
class CellBlock {
 public:
  static constexpr int64_t Chunks(const LstmLayer& layer) {
    return layer.normed() ? 1 : DivideUp(layer.hidden, kBlock);
  }
  static constexpr int64_t Count(const LstmLayer& layer) {
    return layer.directions * layer.batch * Chunks(layer);
  }

  SEQFUSE_DEVICE CellBlock(const LstmLayer& layer, int64_t block)
      : direction(block / Chunks(layer) / layer.batch),
        sample(block / Chunks(layer) % layer.batch),
        unit(layer.first_unit + direction),
        walk(layer.Walk(direction, sample)),
        layer_(layer),
        first_(block % Chunks(layer) * kBlock) {}

  template <class Visit>
  SEQFUSE_DEVICE void ForEachColumn(const Visit& visit) const {
    const int64_t end = layer_.normed() ? layer_.hidden : Min(layer_.hidden, first_ + kBlock);
    SEQFUSE_ROLLED
    for (int64_t column = first_ + Thread(); column < end; column += kBlock) visit(column);
  }

  // Takes the step's gate products, and measures what its norms need. `from_h` is null if `from_x`
  // holds their sum.
  SEQFUSE_DEVICE void Begin(const float* from_x, const float* from_h, const View& c_in) {
    from_x_ = from_x, from_h_ = from_h, c_in_ = c_in;
    if (!layer_.normed()) return;
    gate_moments[0] = Measure(4 * layer_.hidden, [&](int64_t at) { return Product(0, at); });
    if (products() == 2)
      gate_moments[1] = Measure(4 * layer_.hidden, [&](int64_t at) { return Product(1, at); });
    cell_moments = Measure(layer_.hidden, [&](int64_t column) { return GatesAt(column).cell; });
  }

  // The products that are normalised apart: the input's and the state's, or just their sum.
  SEQFUSE_DEVICE int products() const { return layer_.norm == LstmNorm::kEachProduct ? 2 : 1; }
  SEQFUSE_DEVICE float Product(int which, int64_t at) const {
    if (which == 1) return from_h_[at];
    return products() == 1 && from_h_ != nullptr ? from_x_[at] + from_h_[at] : from_x_[at];
  }
  SEQFUSE_DEVICE float Normalized(int which, int64_t at) const {
    return gate_moments[which].Normalize(Product(which, at));
  }
  SEQFUSE_DEVICE float Vector(LstmVector which, int64_t at) const {
    return layer_.Vector(direction, which)[at];
  }

  SEQFUSE_DEVICE Gates GatesAt(int64_t column) const {
    float pre_activation[4];
    SEQFUSE_UNROLL
    for (int gate = 0; gate < 4; ++gate) {
      const int64_t at = gate * layer_.hidden + column;
      float sum = layer_.normed() ? Normalized(0, at) * Vector(kGateScale, at) : Product(0, at);
      if (products() == 2) sum += Normalized(1, at) * Vector(kRecurrentScale, at);
      pre_activation[gate] = sum + Vector(kOffset, at);
    }
    return layer_.Cell(pre_activation, c_in_.Get(column));
  }

  // The cell state as the output sees it.
  SEQFUSE_DEVICE float Shown(float cell, int64_t column) const {
    if (!layer_.normed()) return cell;
    return cell_moments.Normalize(cell) * Vector(kCellScale, column) + Vector(kCellShift, column);
  }

  const int64_t direction, sample, unit;
  const SequenceWalk walk;
  Moments gate_moments[2], cell_moments;

 private:
  template <class Read>
  SEQFUSE_DEVICE Moments Measure(int64_t width, const Read& read) const {
    const float inverse_width = 1 / static_cast<float>(width);
    float pivot = 0;
    TwoSums sums;
    SEQFUSE_ROLLED
    for (int pass = 0; pass < 2; ++pass) {
      pivot = sums.first * inverse_width, sums = {};
      SEQFUSE_ROLLED
      for (int64_t at = Thread(); at < width; at += kBlock) {
        const float centred = read(at) - pivot;
        sums.first += centred, sums.second += centred * centred;
      }
      sums = TeamSum(sums, kBlock);
    }
    return Moments::Of(pivot, sums, inverse_width, layer_.epsilon);
  }

  const LstmLayer& layer_;
  int64_t first_;
  const float* from_x_ = nullptr;
  const float* from_h_ = nullptr;
  View c_in_;
};

// An element of a [directions, batch, width] state.
struct StateElement {
  SEQFUSE_DEVICE StateElement(const LstmLayer& layer, int64_t width, int64_t index)
      : direction(index / width / layer.batch),
        sample(index / width % layer.batch),
        column(index % width),
        unit(layer.first_unit + direction),
        walk(layer.Walk(direction, sample)) {}
  SEQFUSE_DEVICE StateElement(const CellBlock& block, int64_t column)
      : direction(block.direction),
        sample(block.sample),
        column(column),
        unit(block.unit),
        walk(block.walk) {}

  int64_t direction, sample, column, unit;
  SequenceWalk walk;
};

}  // namespace seqfuse::cuda
