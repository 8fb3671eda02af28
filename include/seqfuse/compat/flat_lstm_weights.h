// An LSTM's parameters, laid out as in MXNet.
#pragma once

#include <vector>

#include "seqfuse/lstm.h"

namespace seqfuse {

// Views of MXNet's flat parameter vector, or of its gradient: every unit's weight_ih, weight_hh
// and weight_hr, then every unit's bias_ih and bias_hh.
struct SEQFUSE_API FlatLstmWeights {
  FlatLstmWeights(const Tensor& flat, int64_t input_size, const LstmOptions& options);
  static int64_t size(int64_t input_size, const LstmOptions& options);

  // `others` with these lists filled in. It refers to this object.
  LstmTensors with(LstmTensors others) const&;
  LstmTensors with(LstmTensors others) const&& = delete;

  std::vector<Tensor> weight_ih, weight_hh, weight_hr, bias_ih, bias_hh;
};

}  // namespace seqfuse
