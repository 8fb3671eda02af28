// A caller's batch, checked and with its padding taken out.
#pragma once

#include <vector>

#include "base/copy.h"
#include "models/transformer.h"
#include "seqfuse/models.h"

namespace seqfuse::models {

struct Tokens {
  Tokens(const Transformer& model, const TokenBatch& batch);
  Tokens(const Tokens& all, Range samples);  // They keep their places.

  int64_t size() const { return std::ssize(places); }
  int64_t samples() const { return std::ssize(offsets) - 1; }

  // An entry for each real token. A place is an index into the flattened input_ids.
  std::vector<int64_t> places, ids, types, positions;
  std::vector<int64_t> offsets = {0};  // Where each sample starts among them, and the last ends.
  int64_t longest = 0;
  bool has_holes = false;  // Some sample has padding between two of its tokens.
};

// Of a batch whose shapes may be wrong.
int64_t SampleCount(const TokenBatch& batch);

// `step` has y, a matrix with a row for each real token. If it has rows, those are int64 indices
// among the real tokens, and y has only them.
void Encode(const Transformer& model, const Handle& handle, const Tokens& tokens,
            TransformerStep step);
// Here y is dense, with a row for each of the batch's places. It gets zeros for the padding and for
// any row that is not asked for. The rows must rise.
void EncodeToPlaces(const Transformer& model, const Handle& handle, const Tokens& tokens,
                    TransformerStep step);

// A copy of a caller's tensor, which must have this shape. Empty if it is left out.
template <class Value>
std::vector<Value> Flattened(const char* name, const Tensor& tensor, const Shape& shape) {
  if (!tensor) return {};
  Require(tensor.device == Device{} && !tensor.format.packed(), name, " must be on the cpu");
  Require(tensor.shape == shape, name, " must have shape ", shape, ", got ", tensor.shape);
  Require(std::is_floating_point_v<Value> || tensor.dtype == DType::kInt32 ||
              tensor.dtype == DType::kInt64,
          name, " must be int32 or int64, got ", tensor.dtype);
  Require(tensor.data != nullptr || tensor.size() == 0, name, " has no data");
  std::vector<Value> values(tensor.size());
  CopyView(tensor, Tensor(values.data(), shape));
  return values;
}

}  // namespace seqfuse::models
