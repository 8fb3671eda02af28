#include "seqfuse/compat/flat_lstm_weights.h"

#include "base/arithmetic.h"
#include "base/dropout.h"

namespace seqfuse {
namespace {

// Calls visit(list, shape) for each part of MXNet's flat vector, in order.
void ForEachFlatPart(int64_t input_size, const LstmOptions& options, const auto& visit) {
  using Flat = FlatLstmWeights;
  Require(input_size >= 0 && Range{1, kMaxElements}.contains(options.state_size) &&
              Range{1, options.state_size + 1}.contains(options.output_size()) &&
              Range{1, Dropout::kMaxLayers / 2 + 1}.contains(options.num_layers),
          "lstm: input_size, state_size, projection_size or num_layers is out of range");
  const int64_t units = options.num_layers * options.directions();
  const int64_t gates = 4 * options.state_size;
  const int64_t output = options.output_size();
  for (int64_t unit = 0; unit < units; ++unit) {
    const bool first_layer = unit < options.directions();
    visit(&Flat::weight_ih, Shape{gates, first_layer ? input_size : options.directions() * output});
    visit(&Flat::weight_hh, Shape{gates, output});
    if (options.projection_size) visit(&Flat::weight_hr, Shape{output, options.state_size});
  }
  for (int64_t unit = 0; unit < units; ++unit) {
    visit(&Flat::bias_ih, Shape{gates});
    visit(&Flat::bias_hh, Shape{gates});
  }
}

}  // namespace

int64_t FlatLstmWeights::size(int64_t input_size, const LstmOptions& options) {
  int64_t total = 0;
  ForEachFlatPart(input_size, options, [&](auto, const Shape& shape) {
    total = CheckedProduct({total + CheckedProduct(shape)});
  });
  return total;
}

FlatLstmWeights::FlatLstmWeights(const Tensor& flat, int64_t input_size,
                                 const LstmOptions& options) {
  const Shape expected = {size(input_size, options)};
  Require(flat && flat.shape == expected, "lstm: the flat weights must have shape ", expected,
          ", got ", flat.shape);
  int64_t offset = 0;
  ForEachFlatPart(input_size, options, [&](auto list, const Shape& shape) {
    const Tensor part = flat.Slice(0, offset, CheckedProduct(shape));
    (this->*list).push_back(shape.size() == 2 ? part.Unflattened(0, shape[0], shape[1]) : part);
    offset += part.size();
  });
}

LstmTensors FlatLstmWeights::with(LstmTensors others) const& {
  others.weight_ih = weight_ih;
  others.weight_hh = weight_hh;
  others.weight_hr = weight_hr;
  others.bias_ih = bias_ih;
  others.bias_hh = bias_hh;
  return others;
}

}  // namespace seqfuse
