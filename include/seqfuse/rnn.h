#pragma once

#include "seqfuse/recurrent.h"

namespace seqfuse {

enum class Nonlinearity : uint8_t { kTanh, kRelu };

// Elman's cell. The options that LstmOptions has too mean the same there.
struct SEQFUSE_API RnnOptions {
  int64_t state_size = 0;  // Required.
  int64_t num_layers = 1;
  bool bidirectional = false;
  bool reverse = false;

  double p = 0.0;
  double recurrent_dropout = 0.0;
  bool training = false;

  Nonlinearity nonlinearity = Nonlinearity::kTanh;

  RecurrentNorm norm = RecurrentNorm::kNone;
  double epsilon = 1e-5;

  bool low_memory = false;  // With no norm it changes nothing, since only h is saved anyway.
  Packing packing = Packing::kBySample;

  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.
};

using RnnTensors = SingleStateTensors<RnnOptions>;
using Rnn = Operator<RnnTensors, RnnOptions>;
using RnnBackward = Operator<Backward<RnnTensors>, RnnOptions>;

}  // namespace seqfuse
