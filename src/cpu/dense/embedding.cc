#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/targets.h"
#include "plan/sharding.h"
#include "seqfuse/embedding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense/embedding.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// Rows are scattered, so each is asked for this many lookups ahead.
constexpr int64_t kLookahead = 8;

Strip RowOf(const Tensor& matrix, int64_t row) {
  return {matrix.pointer(row), matrix.dtype, matrix.strides[1]};
}

// Its first lines; the hardware follows a longer row by itself.
void PrefetchStart(const Tensor& matrix, int64_t row) {
  PrefetchRow(matrix.pointer<char>(row),
              std::min<int64_t>(matrix.shape[1] * SizeOf(matrix.dtype), 256));
}

double CyclesToMove(const Tensor& indices, int64_t width) {
  return double(indices.size()) * (20 + 0.3 * double(width));
}

// The lookup with no option. Each line that it copies fetches the two that are 4 KB further on.
void CopyRows(const Tensor& table, const int64_t* indices, Range positions, const Tensor& y) {
  const hn::Repartition<uint8_t, FloatTag> tag;
  const int64_t bytes = table.shape[1] * SizeOf(table.dtype), whole = RoundDown(bytes, 64);
  const int64_t ahead = DivideUp(4096, std::max<int64_t>(bytes, 256));
  for (int64_t i = positions.begin; i < positions.end; ++i) {
    const auto* from = table.pointer<uint8_t>(indices[i]);
    const auto* later = table.pointer<uint8_t>(indices[std::min(i + ahead, positions.end - 1)]);
    auto* to = y.pointer<uint8_t>(i);
    for (int64_t line = 0; line < whole; line += 64) {
      __builtin_prefetch(later + line);
      __builtin_prefetch(to + line + 4096);
      for (int64_t at = line; at < line + 64; at += 4 * kLanes)
        hn::StoreU(hn::LoadU(tag, from + at), tag, to + at);
    }
    if (whole == bytes) continue;
    __builtin_prefetch(later + whole);
    std::memcpy(to + whole, from + whole, bytes - whole);
  }
}

// The indices as rows of this rank's table, or -1 for those that another rank has.
const int64_t* LocalRows(Context& context, const Tensor& indices, const TableShard& shard) {
  if (!context.sharded()) return indices.pointer<int64_t>();
  auto* rows = context.Shared<int64_t>(indices.size());
  for (int64_t i = 0; !context.planning() && i < indices.size(); ++i)
    rows[i] = shard.RowOf(indices.at<int64_t>(i));
  return rows;
}

double NormOf(const float* row, int64_t width, double p) {
  if (p == 2) {
    const float squares = SumOver<1>(
        width, [=](auto at, Vec* sum) { *sum = hn::MulAdd(at.Load(row), at.Load(row), *sum); })[0];
    if (std::isnormal(squares) && squares > 1e-30f) return std::sqrt(squares);
  }
  // In double precision, which also takes the rows whose squares float32 cannot hold.
  double total = p == -HUGE_VAL && width > 0 ? HUGE_VAL : 0;
  for (int64_t i = 0; i < width; ++i) {
    const double magnitude = std::abs(row[i]);
    if (p == 0) {
      total += magnitude != 0 ? 1 : 0;
    } else if (std::isinf(p)) {
      if (std::isnan(magnitude)) return magnitude;
      total = p > 0 ? std::max(total, magnitude) : std::min(total, magnitude);
    } else {
      total += p == 1 ? magnitude : p == 2 ? magnitude * magnitude : std::pow(magnitude, p);
    }
  }
  return p == 0 || std::isinf(p) || width == 0 ? total : std::pow(total, 1 / p);
}

// Copies a row into `scratch` and limits its norm there. Returns whether that changed it.
bool LoadLimited(Strip row, int64_t width, const EmbeddingOptions& options, float* scratch) {
  CopyFloats(row, {scratch, DType::kFloat32}, width);
  const double limit = options.max_norm.value_or(HUGE_VAL);
  const double norm = NormOf(scratch, width, options.norm_type);
  if (!(norm > limit)) return false;
  const Vec factor = Splat(static_cast<float>(limit / (norm + 1e-7)));
  ForEachVector(width, [=](auto at) { at.Store(scratch, at.Load(scratch) * factor); });
  return true;
}

}  // namespace

void EmbeddingRenormKernel(Context& context, const EmbeddingRenormTensors& t,
                           const EmbeddingOptions& options) {
  const int64_t count = t.indices.size(), width = t.weight.shape[1];
  const int64_t* indices = LocalRows(context, t.indices, {context, t.weight.shape[0], options});
  bool* flags = context.Shared<bool>(t.weight.shape[0] + 1);
  auto* distinct = context.Shared<int64_t>(count);
  const PerThread<float> scratch = context.Private<float>(width);
  if (context.planning()) return;

  // Only the flags in use are cleared, so the time does not grow with the vocabulary.
  bool* listed = flags + 1;
  for (int64_t i = 0; i < count; ++i) listed[indices[i]] = false;
  listed[-1] = true;
  int64_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    distinct[found] = indices[i];
    found += std::exchange(listed[indices[i]], true) ? 0 : 1;
  }
  Parallel(ThreadsFor(context.threads(), CyclesToMove(t.indices, width)), [&](const Team& team) {
    float* row = scratch[team.thread()];
    const Range mine = team.Share(found);
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      if (i + kLookahead < mine.end) PrefetchStart(t.weight, distinct[i + kLookahead]);
      const Strip stored = RowOf(t.weight, distinct[i]);
      if (LoadLimited(stored, width, options, row))
        CopyFloats({row, DType::kFloat32}, stored, width);
    }
  });
}

void EmbeddingKernel(Context& context, const EmbeddingTensors& t, const EmbeddingOptions& options) {
  const int64_t width = t.weight.shape[1];
  const bool limits_copies = options.max_norm && options.keep_table;
  const PerThread<float> scratch = context.Private<float>(limits_copies ? width : 0);
  if (options.max_norm && !options.keep_table) {
    EmbeddingRenormKernel(context, {t.indices, t.weight}, options);
  }
  const int64_t* indices = LocalRows(context, t.indices, {context, t.weight.shape[0], options});
  const SumOverRanks sum(context, t.y);
  if (context.planning()) return;

  const Tensor& y = sum.part();
  const bool streams =
      Streams(y) && !y.accumulate && t.weight.dtype == DType::kFloat32 && t.weight.strides[1] == 1;
  const bool plain = !streams && !limits_copies && !context.sharded() && !y.accumulate &&
                     t.weight.dtype == y.dtype && t.weight.strides[1] == 1;
  Parallel(ThreadsFor(context.threads(), CyclesToMove(t.indices, width)), [&](const Team& team) {
    const Range mine = team.Share(t.indices.size());
    if (plain) return CopyRows(t.weight, indices, mine, y);
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      if (i + kLookahead < mine.end) PrefetchStart(t.weight, indices[i + kLookahead]);
      if (indices[i] < 0) {
        FillRow(y.pointer<float>(i), width);
        continue;
      }
      Strip row = RowOf(t.weight, indices[i]);
      if (limits_copies && LoadLimited(row, width, options, scratch[team.thread()])) {
        row = {scratch[team.thread()], DType::kFloat32};
      }
      if (streams) {
        SaveRow(static_cast<const float*>(row.data), y.pointer<float>(i), width, true);
      } else {
        CopyFloats(row, RowOf(y, i), width, y.accumulate);
      }
    }
  });
  sum.Reduce();
  sum.Deliver();
}

// A counting sort groups the positions by index. Each row of the gradient is then summed by one
// thread in the order of its positions, and written once: no atomics, and always the same bits.
void EmbeddingBackwardKernel(Context& context, const Backward<EmbeddingTensors>& t,
                             const EmbeddingOptions& options) {
  const Tensor& table = t.grad.weight;
  if (!table) return;
  const int64_t count = t.forward.indices.size(), vocabulary = table.shape[0],
                width = table.shape[1];
  const TableShard shard(context, vocabulary, options);
  const int64_t* indices = LocalRows(context, t.forward.indices, shard);
  auto* starts = context.Shared<int64_t>(vocabulary + 2);
  auto* positions = context.Shared<int64_t>(count);
  const PrivateMatrix scratch(context, 2, width);
  if (context.planning()) return;

  std::fill_n(starts, vocabulary + 2, 0);
  for (int64_t i = 0; i < count; ++i) ++starts[indices[i] + 2];
  for (int64_t row = 0; row < vocabulary; ++row) starts[row + 2] += starts[row + 1];
  for (int64_t i = 0; i < count; ++i) positions[starts[indices[i] + 1]++] = i;

  const auto sum_of = [&]<class T>(Range group, float* run, float* sum, T) {
    // In runs, like a product's sums: a frequent token may have a million positions.
    for (int64_t first = group.begin; first < group.end; first += kDepthBlock) {
      float* into = first == group.begin ? sum : run;
      for (int64_t i = first; i < group.From(first, kDepthBlock).end; ++i) {
        if (i + kLookahead < count) PrefetchStart(t.grad.y, positions[i + kLookahead]);
        const T* row = t.grad.y.pointer<T>(positions[i]);
        ForEachVector(width, [=](auto at) {
          at.Store(into, i == first ? at.Load(row) : at.Load(into) + at.Load(row));
        });
      }
      if (into == run) AddRow(run, sum, width);
    }
    if (!options.scale_grad_by_freq) return;
    const Vec frequency = Splat(static_cast<float>(group.size()));
    ForEachVector(width, [=](auto at) { at.Store(sum, at.Load(sum) / frequency); });
  };

  constexpr int64_t kRowsPerTask = 64;

  TaskQueue tasks(DivideUp(vocabulary, kRowsPerTask));
  const double cycles = CyclesToMove(t.forward.indices, width) + 0.2 * double(table.size());
  Parallel(ThreadsFor(context.threads(), cycles), [&](const Team& team) {
    const Matrix sums = scratch[team.thread()];
    for (int64_t task = 0; tasks.Take(task);) {
      const Range rows = Range{0, vocabulary}.From(task * kRowsPerTask, kRowsPerTask);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const Range group = {starts[row], starts[row + 1]};
        if (!group.empty() && row != shard.padding) {
          WithFloatType(table.dtype,
                        [&](auto element) { sum_of(group, sums.At(0), sums.At(1), element); });
          CopyFloats({sums.At(1), DType::kFloat32}, RowOf(table, row), width, table.accumulate);
        } else if (!table.accumulate) {
          std::memset(table.pointer(row), 0, width * SizeOf(table.dtype));
        }
      }
    }
  });
}

void SparseEmbeddingBackwardKernel(Context& context, const SparseEmbeddingGradient& t,
                                   const EmbeddingOptions& options) {
  const int64_t count = t.indices.size(), width = t.values.shape[1];
  auto* positions = context.Shared<int64_t>(count);
  if (context.planning()) return;

  const int64_t padding = TableShard(context, options.num_embeddings.value_or(0), options).padding;
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (t.indices.at<int64_t>(i) != padding) positions[kept++] = i;
  }
  t.count.at<int64_t>() = kept;
  ZeroView(t.rows.Slice(0, kept, count - kept));
  ZeroView(t.values.Slice(0, kept, count - kept), context.threads());
  Parallel(ThreadsFor(context.threads(), CyclesToMove(t.indices, width)), [&](const Team& team) {
    const Range mine = team.Share(kept);
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      t.rows.at<int64_t>(i) = t.indices.at<int64_t>(positions[i]);
      CopyFloats(RowOf(t.grad_y, positions[i]), RowOf(t.values, i), width);
    }
  });
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SEQFUSE_EXPORT(seqfuse::Embedding, EmbeddingKernel, .any_dtype = "weight y",
               .any_strides = "weight", .adds_to = "y")
SEQFUSE_EXPORT(seqfuse::EmbeddingRenorm, EmbeddingRenormKernel, .any_dtype = "weight",
               .any_strides = "weight")
SEQFUSE_EXPORT(seqfuse::EmbeddingBackward, EmbeddingBackwardKernel,
               .any_dtype = "grad.y grad.weight", .adds_to = "grad.weight")
SEQFUSE_EXPORT(seqfuse::SparseEmbeddingBackward, SparseEmbeddingBackwardKernel,
               .any_dtype = "grad_y values")
#endif
