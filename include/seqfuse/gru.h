#pragma once

#include "seqfuse/recurrent.h"

namespace seqfuse {

// Gates are in the order r, z, n. The options that LstmOptions has too mean the same there.
struct SEQFUSE_API GruOptions {
  int64_t state_size = 0;  // Required.
  int64_t num_layers = 1;
  bool bidirectional = false;
  bool reverse = false;

  double p = 0.0;
  double recurrent_dropout = 0.0;  // It spares the h that z carries over.
  bool training = false;

  // r multiplies h before its product for n, as in Cho et al. 2014 and by default in ONNX.
  // Otherwise it multiplies that product, as in PyTorch and cuDNN.
  bool reset_before = false;

  RecurrentNorm norm = RecurrentNorm::kNone;  // Or kEachProduct.
  double epsilon = 1e-5;

  bool low_memory = false;
  Packing packing = Packing::kBySample;

  bool allow_bfloat16 = false;  // Products may round their operands to it, as under autocast.
};

using GruTensors = SingleStateTensors<GruOptions>;
using Gru = Operator<GruTensors, GruOptions>;
using GruBackward = Operator<Backward<GruTensors>, GruOptions>;

}  // namespace seqfuse
