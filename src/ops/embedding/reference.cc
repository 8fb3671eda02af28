#include <cmath>
#include <map>
#include <set>

#include "ops/formulas.h"
#include "ops/reference.h"
#include "plan/sharding.h"
#include "seqfuse/embedding.h"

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

}  // namespace

template <>
void Run(Context& context, const EmbeddingRenormTensors& t, const EmbeddingOptions& options) {
  if (context.planning()) return;
  const TableShard shard(context, t.weight.shape[0], options);
  const auto* indices = t.indices.pointer<int64_t>();
  for (const int64_t index : std::set(indices, indices + t.indices.size())) {
    const int64_t row = shard.RowOf(index);
    if (row >= 0) Write(t.weight, {row}, Limited(Read(t.weight, {row}), options));
  }
}

template <>
void Run(Context& context, const EmbeddingTensors& t, const EmbeddingOptions& options) {
  const SumOverRanks y(context, t.y);
  if (context.planning()) return;
  if (options.max_norm && !options.keep_table)
    Run(context, EmbeddingRenormTensors{t.indices, t.weight}, options);
  const TableShard shard(context, t.weight.shape[0], options);
  for (int64_t i = 0; i < t.indices.size(); ++i) {
    const int64_t row = shard.RowOf(t.indices.at<int64_t>(i));
    const Row values = row >= 0 ? Read(t.weight, {row}) : Filled(t.weight.shape[1]);
    Write(y.part(), {i}, options.keep_table ? Limited(values, options) : values);
  }
  y.Reduce();
  y.Deliver();
}

template <>
void Run(Context& context, const Backward<EmbeddingTensors>& t, const EmbeddingOptions& options) {
  if (context.planning() || !t.grad.weight) return;
  const TableShard shard(context, t.grad.weight.shape[0], options);
  const Tensor& indices = t.forward.indices;
  std::map<int64_t, double> counts;
  for (int64_t i = 0; i < indices.size(); ++i) ++counts[shard.RowOf(indices.at<int64_t>(i))];
  Zero({t.grad.weight});
  for (int64_t i = 0; i < indices.size(); ++i) {
    const int64_t row = shard.RowOf(indices.at<int64_t>(i));
    if (row < 0 || row == shard.padding) continue;
    Add(t.grad.weight, {row}, Read(t.grad.y, {i}) / (options.scale_grad_by_freq ? counts[row] : 1));
  }
}

template <>
void Run(Context& context, const SparseEmbeddingGradient& t, const EmbeddingOptions& options) {
  if (context.planning()) return;
  Zero({t.rows, t.values, t.count});
  auto& count = t.count.at<int64_t>();
  for (int64_t i = 0; i < t.indices.size(); ++i) {
    const int64_t index = t.indices.at<int64_t>(i);
    if (index == TableShard(context, options.num_embeddings.value_or(0), options).padding) continue;
    t.rows.at<int64_t>(count) = index;
    Write(t.values, {count++}, Read(t.grad_y, {i}));
  }
}

}  // namespace seqfuse::reference
