// A tiny language model, as the bytes of its files.
#pragma once

#include "base/fail.h"
#include "support/checkpoints.h"

namespace seqfuse::test {

// One layer, with 2 heads that share their keys. `more` is any more members of its config, each
// after a comma.
inline TinyEncoder TinyLlama(int64_t width, int64_t words, int64_t context,
                             std::string_view more = "") {
  NamedShapes shapes = {{"model.embed_tokens.weight", {words, width}},
                        {"model.norm.weight", {width}},
                        {"lm_head.weight", {words, width}}};
  const auto add = [&](const char* module, const Shape& shape) {
    shapes.emplace_back(Concat("model.layers.0.", module, ".weight"), shape);
  };
  for (const char* module : {"input_layernorm", "post_attention_layernorm"}) add(module, {width});
  for (const char* module : {"self_attn.k_proj", "self_attn.v_proj"})
    add(module, {width / 2, width});
  for (const char* module :
       {"self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"})
    add(module, {width, width});
  return {
      Concat(R"({"model_type":"llama","num_hidden_layers":1,"num_attention_heads":2,)",
             R"("num_key_value_heads":1,"hidden_size":)", width, R"(,"intermediate_size":)", width,
             R"(,"vocab_size":)", words, R"(,"max_position_embeddings":)", context, more, '}'),
      shapes};
}

}  // namespace seqfuse::test
