#include "ops/recurrent/reference.h"

#include <algorithm>
#include <vector>

namespace seqfuse::reference {
namespace {

using T = RecurrentTensors;
using Sequence = std::vector<Row>;  // A row for each step of one sample.

// All layers on one sample. Backward runs it again, and keeps nothing from the forward call.
class SamplePass {
 public:
  SamplePass(const Recurrence& r, const RecurrentTensors& t, TakeStep take, int64_t sample)
      : r_(r), t_(t), take_(take), sample_(sample), length_(r.Length(sample)) {
    Locate();
  }

  void Forward(const RecurrentTensors& out) {
    Sequence below;
    for (const Token& token : tokens_) below.push_back(Read(t_.x, {token.outer, token.inner}));
    for (int64_t layer = 0; layer < r_.layers; ++layer) {
      Drop(layer, below);
      Sequence above(length_, Filled(r_.output_size()));
      for (int64_t direction = 0; direction < r_.directions; ++direction) {
        ForwardUnit({r_, layer, direction}, below, above, out);
      }
      below = above;
      for (int64_t step = 0; step < length_; ++step) {
        Save(out.saved_outputs, layer, step, above[step]);
      }
    }
    WriteAll(out.y, below);
  }

  void Backward(const RecurrentTensors& grad) const {
    Sequence above;
    for (const Token& token : tokens_) above.push_back(Read(grad.y, {token.outer, token.inner}));
    for (int64_t layer = r_.layers - 1; layer >= 0; --layer) {
      Sequence below(length_, Filled(layer == 0 ? r_.input_size : r_.output_size()));
      for (int64_t direction = 0; direction < r_.directions; ++direction) {
        BackwardUnit({r_, layer, direction}, above, below, grad);
      }
      Drop(layer, below);
      above = below;
    }
    WriteAll(grad.x, above);
  }

 private:
  struct Token {
    int64_t outer, inner;  // On the first two axes of x.
    int64_t rank;          // Among all real tokens, by step and then by falling length.
  };

  void Locate() {
    int64_t start = 0, place = 0;
    std::vector<int64_t> ending(length_ + 1);  // The samples that have run out at each step.
    for (int64_t other = 0; other < r_.batch; ++other) {
      const int64_t length = r_.Length(other);
      all_tokens_ += length;
      start += other < sample_ ? length : 0;
      place += length > length_ || (length == length_ && other < sample_) ? 1 : 0;
      ++ending[std::min(length, length_)];
    }
    for (int64_t step = 0, rank = place, running = r_.batch; step < length_; ++step) {
      const int64_t packed = r_.packing == Packing::kByStep ? rank : start + step;
      tokens_.push_back(r_.packing ? Token{0, packed, rank} : Token{step, sample_, rank});
      running -= ending[step];
      rank += running;
    }
  }

  void WriteAll(const Tensor& tensor, const Sequence& rows) const {
    for (int64_t step = 0; step < length_; ++step) {
      Write(tensor, {tokens_[step].outer, tokens_[step].inner}, rows[step]);
    }
  }

  // Where the CPU's kernels look for it: with no gaps, by plane and then by rank.
  void Save(const Tensor& saved, int64_t plane, int64_t step, const Row& values) const {
    const int64_t row = plane * all_tokens_ + tokens_[step].rank, inner = t_.x.shape[1];
    Write(saved, {row / r_.positions, row % r_.positions / inner, row % inner}, values);
  }

  void Drop(int64_t layer, Sequence& rows) const {
    for (int64_t step = 0; step < length_; ++step) {
      rows[step] *= DropoutFactors(r_.InputDropout(layer), {step, sample_}, std::ssize(rows[step]));
    }
  }
  Row RecurrentMask(const RecurrentUnit& unit) const {
    return DropoutFactors(r_.RecurrentDropout(unit.index), {0, sample_}, r_.cell.h_size);
  }
  // Whether the state is zeroed on its way into `step`.
  bool Resets(const SequenceWalk& walk, int64_t step) const {
    const int64_t cut = walk.Cut(step);
    return t_.resets && cut < length_ && t_.resets.at<bool>(tokens_[cut].outer, tokens_[cut].inner);
  }

  void ForwardUnit(const RecurrentUnit& unit, const Sequence& below, Sequence& above,
                   const RecurrentTensors& out) {
    const SequenceWalk walk = unit.Walk(sample_);
    Row h = Read(t_.hx, {unit.index, sample_}, r_.cell.h_size);
    Row c = r_.cell.c_is_h ? h : Read(t_.cx, {unit.index, sample_}, r_.cell.c_size);
    for (int64_t n = 0; n < length_; ++n) {
      const int64_t step = walk.Step(n);
      if (Resets(walk, step)) h = 0, c = 0;
      const Step& taken =
          *steps_.emplace_back(take_({{t_, unit.index}, below[step], h * RecurrentMask(unit), c}));
      h = taken.h_out, c = taken.c_out;
      above[step][Columns(unit.column, r_.cell.h_size)] = h;
      Write(out.cells, {unit.index, tokens_[step].outer, tokens_[step].inner}, c);
      Save(out.saved_cells, unit.index, step, c);
      Save(out.saved_products, unit.index, step, taken.saved);
    }
    Write(out.hy, {unit.index, sample_}, h);
    Write(out.cy, {unit.index, sample_}, c);
  }

  void BackwardUnit(const RecurrentUnit& unit, const Sequence& above, Sequence& below,
                    const RecurrentTensors& grad) const {
    const SequenceWalk walk = unit.Walk(sample_);
    Row grad_h = Read(grad.hy, {unit.index, sample_}, r_.cell.h_size);
    Row grad_c = Read(grad.cy, {unit.index, sample_}, r_.cell.c_size);
    for (int64_t n = length_; n-- > 0;) {
      const int64_t step = walk.Step(n);
      grad_h += above[step][Columns(unit.column, r_.cell.h_size)];
      grad_c +=
          Read(grad.cells, {unit.index, tokens_[step].outer, tokens_[step].inner}, r_.cell.c_size);
      below[step] += steps_[unit.index * length_ + n]->Backward({grad, unit.index}, grad_h, grad_c);
      grad_h *= RecurrentMask(unit);
      if (Resets(walk, step)) grad_h = 0, grad_c = 0;
    }
    if (r_.cell.c_is_h) grad_h += grad_c;
    Write(grad.hx, {unit.index, sample_}, grad_h);
    Write(grad.cx, {unit.index, sample_}, grad_c);
  }

  const Recurrence& r_;
  const RecurrentTensors& t_;
  TakeStep take_;
  int64_t sample_;
  int64_t length_;
  int64_t all_tokens_ = 0;
  std::vector<Token> tokens_;                 // By step.
  std::vector<std::unique_ptr<Step>> steps_;  // By unit, and then in the order taken.
};

}  // namespace

Row Joined(std::initializer_list<Row> parts) {
  std::vector<double> values;
  for (const Row& part : parts) values.insert(values.end(), std::begin(part), std::end(part));
  return {values.data(), values.size()};
}

GateSum::GateSum(const StepInputs& step, RecurrentNorm norm, double epsilon)
    : step_(step),
      norm_(norm),
      epsilon_(epsilon),
      from_x_(Affine(step.x, step.p[&T::weight_ih])),
      from_h_(Affine(step.h, step.p[&T::weight_hh])) {}

Row GateSum::Value() const {
  const Parameters& p = step_.p;
  Row sum = from_x_ + from_h_;
  if (each()) {
    sum = Normed(from_x_).Forward(p[&T::gate_norm_scale], p[&T::gate_norm_shift]) +
          Normed(from_h_).Forward(p[&T::recurrent_norm_scale], p[&T::recurrent_norm_shift]);
  } else if (norm_ == RecurrentNorm::kSummedGates) {
    sum = Normed(sum).Forward(p[&T::gate_norm_scale], p[&T::gate_norm_shift]);
  }
  const int64_t gates = std::ssize(sum);
  return sum + (Read(p[&T::bias_ih], {}, gates) + Read(p[&T::bias_hh], {}, gates));
}

Row GateSum::Backward(const Parameters& grad, const Row& grad_gates, Row& grad_h) const {
  const Parameters& p = step_.p;
  Add(grad[&T::bias_ih], {}, grad_gates);
  Add(grad[&T::bias_hh], {}, grad_gates);
  const auto through_norm = [&](const Row& row, auto scale, auto shift) {
    if (norm_ == RecurrentNorm::kNone) return grad_gates;
    return Normed(row).Backward(p[scale], grad_gates, grad[scale], grad[shift]);
  };
  const Row grad_from_x = through_norm(each() ? from_x_ : Row(from_x_ + from_h_),
                                       &T::gate_norm_scale, &T::gate_norm_shift);
  const Row grad_from_h =
      each() ? through_norm(from_h_, &T::recurrent_norm_scale, &T::recurrent_norm_shift)
             : grad_from_x;
  grad_h = AffineBackward(step_.h, p[&T::weight_hh], grad_from_h, grad[&T::weight_hh]);
  return AffineBackward(step_.x, p[&T::weight_ih], grad_from_x, grad[&T::weight_ih]);
}

void Walk(const Recurrence& recurrence, const RecurrentTensors& t, const RecurrentTensors* grad,
          TakeStep take) {
  if (grad == nullptr) {
    Zero({t.y, t.cells, t.saved_products, t.saved_cells, t.saved_outputs});
  } else {
    Zero({grad->x});
    Zero({grad->weight_ih, grad->weight_hh, grad->weight_hr, grad->bias_ih, grad->bias_hh,
          grad->gate_norm_scale, grad->gate_norm_shift, grad->recurrent_norm_scale,
          grad->recurrent_norm_shift, grad->cell_norm_scale, grad->cell_norm_shift});
  }
  const RecurrentTensors nothing;
  for (int64_t sample = 0; sample < recurrence.batch; ++sample) {
    SamplePass pass(recurrence, t, take, sample);
    pass.Forward(grad == nullptr ? t : nothing);
    if (grad != nullptr) pass.Backward(*grad);
  }
}

}  // namespace seqfuse::reference
