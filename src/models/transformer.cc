#include "models/transformer.h"

#include "models/relative_tables.h"

namespace seqfuse::models {
namespace {

// A head that is stored wins over the table to which the config ties it, as in transformers.
bool IsTied(const Family& family, const Weights& weights) {
  const Json own = family.model["output"];
  return own && family.Setting("is_tied").FlagOr(false) && !weights.Has(own.Text() + ".weight");
}

Block ReadHead(const Family& family, const Weights& weights, Reader& reader, int64_t words,
               int64_t width) {
  const Json& paths = family.model;
  if (!paths["output"]) {
    Fail<ErrorCode::kUnimplemented>(family.config["model_type"].name(), " is '",
                                    family.config["model_type"].Text(),
                                    "', which is not a language model that generates");
  }
  const std::string own = paths["output"].Text();
  return reader.Linear(IsTied(family, weights) ? paths["words"].Text() : own, words, width,
                       weights.Has(own + ".bias"));
}

}  // namespace

Transformer::Transformer(const Family& family, Weights& weights, Output output)
    : FrontEnd(family, weights, output == Output::kLogits && IsTied(family, weights)),
      is_causal_(family.is_causal()),
      hidden_size_(family.Size("d_model")),
      output_size_(hidden_size_),
      memory_(weights.memory()),
      stack_(ReadBlocks(family, weights, output)) {}

std::vector<StackBlock> Transformer::ReadBlocks(const Family& family, Weights& weights,
                                                Output output) {
  Reader reader(family, weights);
  // It is by far the largest matrix, so its file's pages should come and go while little else is
  // held.
  std::optional<Block> head;
  if (output == Output::kLogits) {
    head.emplace(ReadHead(family, weights, reader, vocabulary_size(), hidden_size_));
    output_size_ = head->tensor("weight").shape[0];
  }

  std::vector<StackBlock> blocks;
  const Json& paths = family.model;
  if (const Json norm = paths["embedding_norm"])
    blocks.push_back(reader.Norm(norm.Text(), embedding_width()));
  if (embedding_width() != hidden_size_) {
    const std::string path = paths["embedding_projection"].Text();
    blocks.push_back(reader.Linear(path, hidden_size_, embedding_width(), true));
  }

  const std::vector<BlockLayout> layouts = BlocksOf(family.layout);
  RelativeTables relative(family, weights, derived_);
  for (int64_t layer = 0; layer < family.Size("num_layers"); ++layer) {
    for (const BlockLayout& layout : layouts) {
      Block block = reader.InLayer(layout, layer);
      if (layout.name == "attention") relative.GiveTo(block, layer);
      blocks.push_back(layout.name == "attention" ? Wire(block, family) : StackBlock(block));
    }
  }
  if (const Json norm = paths["final_norm"])
    blocks.push_back(reader.Norm(norm.Text(), hidden_size_));
  if (head) blocks.push_back(*head);
  return blocks;
}

Tensor Transformer::operator()(const Handle& handle, const TransformerStep& step) const {
  std::vector<Array> memory;
  return stack_.Call(handle, {}, Prepare(handle, step, memory));
}

}  // namespace seqfuse::models
