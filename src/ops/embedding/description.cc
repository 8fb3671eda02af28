#include "seqfuse/embedding.h"

#include "ops/checks.h"
#include "ops/describe.h"

namespace seqfuse::detail {
namespace {

using Options = EmbeddingOptions;

std::vector<Option> OptionTable() {
  return {Field("padding_idx", &Options::padding_idx, -kMaxCount, kMaxCount),
          Field("max_norm", &Options::max_norm, 0, kInfinity),
          Field("norm_type", &Options::norm_type, -kInfinity, kInfinity),
          Field("keep_table", &Options::keep_table),
          Field("scale_grad_by_freq", &Options::scale_grad_by_freq),
          Field("num_embeddings", &Options::num_embeddings, 0, kMaxCount),
          RankCount(&Options::nranks),
          RingId(&Options::ring_id)};
}

void BindOptions(const Options& options, Extents& extents) {
  if (!options.num_embeddings) return;
  Require(*options.num_embeddings % options.nranks == 0, "nranks must divide num_embeddings ",
          *options.num_embeddings, ", got ", options.nranks);
  extents.Set("vocabulary", *options.num_embeddings / options.nranks);
}

bool UpdatesTable(const Options& options) { return options.max_norm && !options.keep_table; }

int64_t Vocabulary(const Tensor& table, const Options& options) {
  Require(table || options.num_embeddings, "num_embeddings is required when no table is given");
  return table ? CheckedProduct({table.shape[0], options.nranks})
               : options.num_embeddings.value_or(0);
}

void CheckOptions(const Tensor& table, const Options& options) {
  const int64_t vocabulary = Vocabulary(table, options);
  Require(options.max_norm.value_or(1) > 0, "max_norm must be above 0, got 0");
  if (options.padding_idx) {
    Require(Range{-vocabulary, vocabulary}.contains(*options.padding_idx),
            "padding_idx must be from ", -vocabulary, " to ", vocabulary - 1, ", got ",
            *options.padding_idx);
  }
}

void CheckIndices(const Tensor& indices, const Tensor& table, const Options& options) {
  CheckEntries("indices", indices, {0, Vocabulary(table, options)});
}

}  // namespace

template <>
const Description& Describe<EmbeddingTensors>() {
  using T = EmbeddingTensors;
  static const Description description = Build<Embedding>({
      .name = "embedding",
      .slots = {Input("indices", &T::indices, kIndex, "..."),
                Input("weight", &T::weight, kData, "vocabulary width",
                      kLearned | kUpdated | kForwardOnly),
                Output("y", &T::y, kData, "... width")},
      .options = OptionTable(),
      .bind_options = BindOptions,
      .updates = UpdatesTable,
      .check = [](const T& t, const Options& options) { CheckOptions(t.weight, options); },
      .check_data = [](const T& t, const Options& o) { CheckIndices(t.indices, t.weight, o); },
  });
  return description;
}

template <>
const Description& Describe<Backward<EmbeddingTensors>>() {
  using T = Backward<EmbeddingTensors>;
  static const Description description = BuildBackward<EmbeddingBackward>(
      TunedThenReference<EmbeddingBackward>(),
      [](const T& t, const Options& options) { CheckOptions(t.grad.weight, options); },
      [](const T& t, const Options& o) { CheckIndices(t.forward.indices, t.grad.weight, o); });
  return description;
}

template <>
const Description& Describe<SparseEmbeddingGradient>() {
  using T = SparseEmbeddingGradient;
  static const Description description = Build<SparseEmbeddingBackward>({
      .name = "sparse_embedding_backward",
      .slots = {Input("indices", &T::indices, kIndex, "...", kChecked),
                Input("grad_y", &T::grad_y, kData, "... width", kConstant),
                Output("rows", &T::rows, kInt64, "..."),
                Output("values", &T::values, kData, "... width", kConstant),
                Output("count", &T::count, kInt64, "")},
      .options = OptionTable(),
      .check =
          [](const T&, const Options& options) {
            CheckOptions({}, options);
            Require(!options.scale_grad_by_freq, "scale_grad_by_freq needs a dense gradient");
            Require(options.ring_id == -1, "a sharded table needs a dense gradient");
          },
      .check_data = [](const T& t, const Options& o) { CheckIndices(t.indices, {}, o); },
      .gpu_kernels = Embedding::description().gpu_kernels,
  });
  return description;
}

template <>
const Description& Describe<EmbeddingRenormTensors>() {
  using T = EmbeddingRenormTensors;
  static const Description description = Build<EmbeddingRenorm>({
      .name = "embedding_renorm",
      .slots = {Input("indices", &T::indices, kIndex, "..."),
                Input("weight", &T::weight, kData, "vocabulary width", kUpdated | kConstant)},
      .options = OptionTable(),
      .bind_options = BindOptions,
      .updates = UpdatesTable,
      .check =
          [](const T& t, const Options& options) {
            CheckOptions(t.weight, options);
            Require(UpdatesTable(options), "max_norm must be set, and keep_table false");
          },
      .check_data = [](const T& t, const Options& o) { CheckIndices(t.indices, t.weight, o); },
      .gpu_kernels = Embedding::description().gpu_kernels,
  });
  return description;
}

}  // namespace seqfuse::detail
