// The reference of every recurrent operator, but for the formulas of one step.
#pragma once

#include <memory>

#include "ops/formulas.h"
#include "ops/recurrence.h"
#include "ops/reference.h"

namespace seqfuse::reference {

// A unit's entry in one of the lists of parameters, or of their gradients.
struct Parameters {
  const RecurrentTensors& tensors;
  int64_t unit;
  const Tensor& operator[](TensorList RecurrentTensors::* list) const {
    return Entry(tensors.*list, unit);
  }
};

// What one step of one sample starts from. `h` has been through dropout.
struct StepInputs {
  Parameters p;
  Row x, h, c;
};

// A step that has been taken.
struct Step : StepInputs {
  explicit Step(const StepInputs& inputs) : StepInputs(inputs) {}
  virtual ~Step() = default;

  // Turns the gradients of h_out and c_out into those of h and c, and returns that of x.
  virtual Row Backward(const Parameters& grad, Row& grad_h, Row& grad_c) const = 0;

  Row h_out, c_out;
  Row saved;  // Its row of saved_products.
};

inline std::slice Columns(int64_t first, int64_t count) {
  return {size_t(first), size_t(count), 1};
}
Row Joined(std::initializer_list<Row> parts);

// x · weight_ih' + h · weight_hh' + bias_ih + bias_hh, with the norms in their places.
class GateSum {
 public:
  GateSum(const StepInputs& step, RecurrentNorm norm, double epsilon);

  Row Value() const;
  // Returns the gradient of x, and sets that of h.
  Row Backward(const Parameters& grad, const Row& grad_gates, Row& grad_h) const;
  // As the time loops hold them: summed, unless each has a norm.
  Row Products() const { return each() ? Joined({from_x_, from_h_}) : Row(from_x_ + from_h_); }

 private:
  bool each() const { return norm_ == RecurrentNorm::kEachProduct; }
  Normalization Normed(const Row& row) const { return {row, epsilon_}; }

  const StepInputs& step_;
  RecurrentNorm norm_;
  double epsilon_;
  Row from_x_, from_h_;
};

using TakeStep = FunctionRef<std::unique_ptr<Step>(const StepInputs&)>;

// The forward pass, or with `grad` the backward one.
void Walk(const Recurrence& recurrence, const RecurrentTensors& t, const RecurrentTensors* grad,
          TakeStep take);

template <class Kind, class Tensors, class Options>
void RunRecurrent(Context& context, const Options& options, const Tensors& forward,
                  const Tensors* grad = nullptr) {
  if (context.planning()) return;
  const RecurrentTensors t = AsRecurrent(forward), gradients = AsRecurrent(grad ? *grad : forward);
  Walk(RecurrenceOf(t, options), t, grad ? &gradients : nullptr,
       [&](const StepInputs& inputs) { return std::make_unique<Kind>(inputs, options); });
}

}  // namespace seqfuse::reference
