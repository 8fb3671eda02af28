#include <cmath>
#include <map>
#include <set>

#include "reference/formulas.h"
#include "reference/kernels.h"

namespace seqfuse::reference {
namespace {

double NormOf(const Row& row, double p) {
  if (row.size() == 0) return 0;
  const Row magnitudes = std::abs(row);
  if (p == 0) return Sum(row.apply([](double value) { return value != 0 ? 1.0 : 0.0; }));
  if (std::isnan(Sum(magnitudes))) return Sum(magnitudes);
  if (std::isinf(p)) return p > 0 ? magnitudes.max() : magnitudes.min();
  return std::pow(Sum(std::pow(magnitudes, p)), 1 / p);
}

Row Limited(const Row& row, const EmbeddingOptions& options) {
  const double norm = NormOf(row, options.norm_type);
  if (options.max_norm && norm > *options.max_norm)
    return row * (*options.max_norm / (norm + 1e-7));
  return row;
}

bool IsPadding(int64_t index, int64_t vocabulary, const EmbeddingOptions& options) {
  return options.padding_idx == index || options.padding_idx == index - vocabulary;
}

}  // namespace

void Run(Context& context, const EmbeddingRenormTensors& t, const EmbeddingOptions& options) {
  if (context.planning()) return;
  const auto* indices = t.indices.pointer<int64_t>();
  for (const int64_t index : std::set(indices, indices + t.indices.size())) {
    Write(t.weight, {index}, Limited(Read(t.weight, {index}), options));
  }
}

void Run(Context& context, const EmbeddingTensors& t, const EmbeddingOptions& options) {
  if (context.planning()) return;
  if (options.max_norm && !options.keep_table) {
    Run(context, EmbeddingRenormTensors{t.indices, t.weight}, options);
  }
  for (int64_t i = 0; i < t.indices.size(); ++i) {
    const Row row = Read(t.weight, {t.indices.at<int64_t>(i)});
    Write(t.y, {i}, options.keep_table ? Limited(row, options) : row);
  }
}

void Run(Context& context, const Backward<EmbeddingTensors>& t, const EmbeddingOptions& options) {
  if (context.planning() || !t.grad.weight) return;
  const Tensor& indices = t.forward.indices;
  std::map<int64_t, double> counts;
  for (int64_t i = 0; i < indices.size(); ++i) ++counts[indices.at<int64_t>(i)];
  Zero({t.grad.weight});
  for (int64_t i = 0; i < indices.size(); ++i) {
    const int64_t index = indices.at<int64_t>(i);
    if (IsPadding(index, t.grad.weight.shape[0], options)) continue;
    Add(t.grad.weight, {index},
        Read(t.grad.y, {i}) / (options.scale_grad_by_freq ? counts[index] : 1));
  }
}

void Run(Context& context, const SparseEmbeddingGradient& t, const EmbeddingOptions& options) {
  if (context.planning()) return;
  Zero({t.rows, t.values, t.count});
  auto& count = t.count.at<int64_t>();
  for (int64_t i = 0; i < t.indices.size(); ++i) {
    const int64_t index = t.indices.at<int64_t>(i);
    if (IsPadding(index, options.num_embeddings.value_or(0), options)) continue;
    t.rows.at<int64_t>(count) = index;
    Write(t.values, {count++}, Read(t.grad_y, {i}));
  }
}

}  // namespace seqfuse::reference
