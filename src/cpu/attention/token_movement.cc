#include "cpu/kernels.h"
#include "ops/attention/geometry.h"
#include "plan/sharding.h"
#include "platform/team.h"

namespace seqfuse::cpu {
namespace {

Tensor Rows(const Tensor& tensor, int axis, Range rows) {
  return tensor.Slice(axis, rows.begin, rows.size());
}

// Writing zeros to an output that is added to changes nothing.
void WriteZeros(const Tensor& output) {
  if (!output.accumulate) ZeroView(output);
}

bool IsZero(const Tensor& tensor, int64_t sample, int64_t row) {
  bool zero = true;
  WithElementType(tensor.dtype, [&]<class T>(T) {
    for (int64_t i = 0; zero && i < tensor.shape[2]; ++i) {
      zero = Convert<double>(tensor.at<T>(sample, row, i)) == 0;
    }
  });
  return zero;
}

void ForEachSample(const Context& context, int64_t samples, int64_t elements,
                   FunctionRef<void(int64_t)> body) {
  Parallel(ThreadsFor(context.threads(), 0.5 * double(elements)), [&](const Team& team) {
    const Range mine = team.Share(samples);
    for (int64_t sample = mine.begin; sample < mine.end; ++sample) body(sample);
  });
}

// A sample's new tokens, or their gradients, as [heads, tokens, width].
Tensor NewTokens(const Tensor& tokens, const AppendToCacheTensors& t, int64_t sample) {
  const Segment segment = Sequences{tokens.shape[0], tokens.shape[2], t.lengths, t.offsets}[sample];
  return Rows(tokens.Select(0, segment.batch), 1, segment.positions);
}

}  // namespace

void MoveTokens(Context& context, const ClearRowsTensors& t, const NoOptions&) {
  if (context.planning()) return;
  ForEachSample(context, t.x.shape[0], t.x.size(), [&](int64_t sample) {
    const Tensor x = t.x.Select(0, sample), y = t.y.Select(0, sample);
    const int64_t rows = x.shape[0];
    const int64_t length = t.lengths ? IndexAt(t.lengths, sample) : rows;
    const auto kept = [&](int64_t row) {
      return row < length && !(t.gradient && IsZero(t.gradient, sample, row));
    };
    for (Range run; run.end < rows;) {
      run = {run.end, run.end + 1};
      const bool keeps = kept(run.begin);
      while (run.end < rows && kept(run.end) == keeps) ++run.end;
      keeps ? CopyView(Rows(x, 0, run), Rows(y, 0, run)) : WriteZeros(Rows(y, 0, run));
    }
  });
}

void MoveTokens(Context& context, const RepackTensors& t, const RepackOptions& options) {
  if (context.planning()) return;
  const Tensor &packed = options.packs ? t.y : t.x, &padded = options.packs ? t.x : t.y;
  ForEachSample(context, padded.shape[0], packed.size(), [&](int64_t sample) {
    const Range tokens = {IndexAt(t.offsets, sample), IndexAt(t.offsets, sample + 1)};
    const Tensor among_all = Rows(packed.Select(0, 0), 1, tokens);
    const Tensor apart = Rows(padded.Select(0, sample), 1, {0, tokens.size()});
    options.packs ? CopyView(apart, among_all) : CopyView(among_all, apart);
    if (t.lengths) t.lengths.at<int64_t>(sample) = tokens.size();
  });
}

void MoveTokens(Context& context, const AllReduceTensors& t, const Sharding&) {
  const SumOverRanks sum(context, t.y);
  if (context.planning()) return;
  if (sum.part().data != t.x.data) CopyView(t.x, sum.part(), context.threads());
  sum.Reduce();
  sum.Deliver();
}

void MoveTokens(Context& context, const AppendToCacheTensors& t, const NoOptions&) {
  if (context.planning()) return;
  if (t.next_cache.data != t.cache.data) CopyView(t.cache, t.next_cache, context.threads());
  // Every instruction set converts alike, so the widest may serve any.
  const StripCopier copy = std::ranges::find(Backends(), "", &Backend::unavailable)->copy;
  const Tensor &from = t.tokens, &to = t.next_cache;
  const Sequences tokens = {from.shape[0], from.shape[2], t.lengths, t.offsets};
  const int64_t heads = from.shape[1];
  Parallel(ThreadsFor(context.threads(), 0.5 * double(from.size())), [&](const Team& team) {
    const Range mine = team.Share(tokens.count() * heads);
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      const int64_t sample = i / heads, head = i % heads, cached = IndexAt(t.cache_lengths, sample);
      const auto [batch, run] = tokens[sample];
      for (int64_t token = 0; token < run.size(); ++token) {
        copy({from.pointer(batch, head, run.begin + token), from.dtype, from.strides[3]},
             {to.pointer(sample, head, cached + token), to.dtype, to.strides[3]}, from.shape[3],
             false);
      }
    }
  });
  for (int64_t sample = 0; t.next_lengths && sample < tokens.count(); ++sample) {
    t.next_lengths.at<int64_t>(sample) =
        IndexAt(t.cache_lengths, sample) + tokens[sample].positions.size();
  }
}

// The new tokens replaced part of the cache, so that part's gradient is theirs.
void MoveTokens(Context& context, const Backward<AppendToCacheTensors>& t, const NoOptions&) {
  if (context.planning()) return;
  const AppendToCacheTensors& grad = t.grad;
  WriteZeros(grad.tokens);
  ForEachSample(context, grad.next_cache.shape[0], grad.next_cache.size(), [&](int64_t sample) {
    const Tensor tokens = NewTokens(grad.tokens, t.forward, sample);
    const Tensor next = grad.next_cache.Select(0, sample), cache = grad.cache.Select(0, sample);
    const int64_t end = IndexAt(t.forward.next_lengths, sample);
    const Range replaced = {end - tokens.shape[1], end};
    CopyView(Rows(next, 1, replaced), tokens);
    WriteZeros(Rows(cache, 1, replaced));
    for (const Range others : {Range{0, replaced.begin}, Range{end, next.shape[1]}}) {
      CopyView(Rows(next, 1, others), Rows(cache, 1, others));
    }
  });
}

}  // namespace seqfuse::cpu
