// What the recurrent operators share.
#pragma once

#include "seqfuse/operator.h"

namespace seqfuse {

// Where a cell has layer norms. Each operator's page gives the formulas.
enum class RecurrentNorm : uint8_t {
  kNone,
  kEachProduct,  // On the input product and on the recurrent one, as in Ba et al. 2016.
  kSummedGates,  // On the sum of the two.
};

// With packed_lengths, the sequences have no padding: x is [1, tokens, input], and every other
// tensor has [1, tokens] in the place of [steps, batch]. This is the order of those tokens.
enum class Packing : uint8_t {
  kBySample,  // One whole sample after another.
  kByStep,    // One step of all samples after another, as in a PackedSequence. No length may rise.
};

// The tensors of a GRU or an RNN, whose only state is h. Below, `hidden` is state_size, `gates` is
// 3 hidden for a GRU and hidden for an RNN, and `units` is layers x directions. Lists have an entry
// per unit, at layer * directions + direction; an optional list may be empty. Weights are
// [out, in]. For a single step of a single unit, x, y and the states may leave out their first
// axis.
template <class Options>
struct SEQFUSE_API SingleStateTensors {
  Tensor x;   // [steps, batch, input]
  Tensor hx;  // [units, batch, hidden], optional; may be float32 with 16-bit data

  TensorList weight_ih;  // [gates, input] in layer 0, then [gates, directions x hidden]
  TensorList weight_hh;  // [gates, hidden]
  TensorList bias_ih;    // [gates], optional
  TensorList bias_hh;    // [gates], optional

  // The parameters of a layer-norm cell, all optional and [gates].
  TensorList gate_norm_scale;  // Of the input product, or of the summed products.
  TensorList gate_norm_shift;
  TensorList recurrent_norm_scale;  // Of the recurrent product, for kEachProduct.
  TensorList recurrent_norm_shift;

  Tensor lengths;         // [batch], optional, in any order, from 0 to steps; y is zero past them
  Tensor packed_lengths;  // [batch], optional, in the place of lengths; see Packing
  Tensor resets;  // [steps, batch], bool or 0/1 floats, optional: true starts a new sequence
  Tensor seed;    // [], int64; needed when dropout is active

  Tensor y;   // [steps, batch, directions x hidden]
  Tensor hy;  // Like hx, optional. May be hx itself, unless state is saved.

  Tensor saved_products;
  Tensor saved_outputs;
  Tensor saved_plan;  // [], int64 in host memory, optional: backward refuses another plan's state
};

}  // namespace seqfuse
