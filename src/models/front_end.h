// All that a model's stack needs from its token ids: embeddings, rotary angles and a position bias.
#pragma once

#include <optional>
#include <vector>

#include "models/reader.h"
#include "models/rotary.h"

namespace seqfuse::models {

// The tensors of one call. Indices are int32 or int64.
struct TransformerStep {
  Tensor ids;          // [batch, tokens], or [tokens] for one sample or a packed batch
  Tensor token_types;  // Like ids, optional: zeros
  Tensor positions;    // Like ids, optional: they count on from each sample's cached tokens

  // Optional, and as in a StackStep. Ids past a sample's length must be in the vocabulary too.
  Tensor token_lengths, token_offsets, rows, key_rows;
  Tensor hide_keys;  // [batch, tokens], or with a cache [samples, capacity]; bool, optional
  Tensor y;          // Like ids with a last axis of output_size(), or [rows, output_size()]
  StackCache* cache = nullptr;

  // Some rotary scalings depend on a sample's length, which by default is where this step ends it.
  // With this, a token goes by the greater of it and its own position + 1. Give the prompts'
  // lengths, and no angle depends on how the samples are cut into steps.
  Tensor prompt_lengths;  // [samples], optional
  // Optional, in place of the config's angles: for each of layer_types(), the cosines and then the
  // sines, each [positions, rotated features].
  std::vector<Tensor> angles;
};

class FrontEnd {
 public:
  FrontEnd(const Family& family, Weights& weights, bool has_tied_head = false);

  // The same attention, but that it takes its mask, angles and bias from the step.
  StackBlock Wire(Block attention, const Family& family);
  // Gives attention that has been wired the step's angles, for a call outside a stack.
  void GiveAngles(Block& attention, const Family& family, const StackStep& step) const;
  // The views in it are of `memory`, or of the given step's tensors.
  StackStep Prepare(const Handle& handle, const TransformerStep& step,
                    std::vector<Array>& memory) const;

  DType dtype() const { return dtype_; }  // Of the hidden states, of y and of a cache.
  int64_t vocabulary_size() const { return words_.shape[0]; }
  int64_t embedding_width() const { return words_.shape[1]; }
  int64_t token_type_count() const { return token_types_ ? token_types_.shape[0] : 0; }
  // The longest sample that the model is meant for. A step checks only what its tables need.
  int64_t max_positions() const { return max_positions_; }
  // A sample that is longer than this has other rotary angles, even for its first tokens.
  int64_t steady_length() const;
  // If this is set, positions count the tokens of any other id, from this + 1 on.
  std::optional<int64_t> padding_id() const { return padding_id_; }
  bool has_relative_bias() const { return bool(bias_by_bucket_); }
  // Whether a window or a bias goes by how far apart two tokens lie, whatever their positions.
  bool measures_distances() const { return measures_distances_; }
  // Those that have rotary angles, in the order of their first layers.
  const std::vector<std::string>& layer_types() const { return layer_types_; }

 private:
  struct Indices;

  void Count(const TransformerStep& step, Indices& indices) const;
  void Embed(const Handle& handle, const Indices& indices, const Tensor& x) const;
  Array Angles(const Handle& handle, const TransformerStep& step, const Indices& indices,
               size_t type) const;

  DType dtype_;
  Tensor words_, token_types_, positions_, bias_by_bucket_;  // A family may have only the first.
  double word_scale_ = 1;
  int64_t max_positions_;
  std::optional<int64_t> padding_id_;
  bool measures_distances_ = false;
  std::vector<std::string> layer_types_;
  std::vector<Rotary> rotaries_;  // For each of those.
};

}  // namespace seqfuse::models
