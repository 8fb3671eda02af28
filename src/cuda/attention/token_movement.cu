#include "cuda/kernels.h"
#include "cuda/runtime/faults.h"
#include "cuda/runtime/rank_sum.h"

namespace seqfuse::cuda {
namespace {

// A row of a [batch, heads, tokens, width] tensor.
struct Token {
  SEQFUSE_DEVICE Token(int64_t row, int64_t heads, int64_t tokens)
      : batch(row / tokens / heads), head(row / tokens % heads), position(row % tokens) {}
  int64_t batch, head, position;
};

// Where each sample's new tokens lie in its cache. If those of any do not fit, none has a place.
struct Appendix {
  SEQFUSE_DEVICE Range Places(int64_t sample) const {
    if (!*fits) return {};
    const int64_t added = segments[sample].positions.size();
    return Range{0, added} + (lengths.Integer(sample) - (after ? added : 0));
  }

  // The token's place in the cache. Its position is negative if it has none.
  SEQFUSE_DEVICE Token InCache(Token token) const {
    token.batch = segments.SampleAt(token.batch, token.position);
    const Range places = Places(token.batch);
    token.position += places.begin - segments[token.batch].positions.begin;
    if (!places.contains(token.position)) token.position = -1;
    return token;
  }

  Segments segments;
  View lengths;
  int64_t capacity;
  bool after;  // The lengths count the new tokens.
  bool* fits;
};

Appendix CheckedAppendix(Context& context, const AppendToCacheTensors& t, const Tensor& tokens,
                         const Tensor& cache, const Tensor& lengths, bool after) {
  const Appendix appendix = {
      {context, {tokens.shape[0], tokens.shape[2], t.lengths, t.offsets}, "key_"},
      lengths,
      cache.shape[2],
      after,
      context.Shared<bool>(1)};
  const Guard guard(after ? "next_cache_lengths" : "cache_lengths");
  Launch(context, 1, [=] __device__(int64_t) {
    bool bad = appendix.segments.Poison() != 0;
    for (int64_t sample = Thread(); sample < appendix.segments.count; sample += kBlock) {
      const int64_t added = appendix.segments[sample].positions.size();
      const Range allowed = Range{0, appendix.capacity - added + 1} + (appendix.after ? added : 0);
      bad |= !guard.Allows(appendix.lengths.Integer(sample), allowed, sample);
    }
    bad = AnyInBlock(bad);
    if (Thread() == 0) *appendix.fits = !bad;
  });
  return appendix;
}

int64_t RowsOf(const Tensor& tensor) {
  return tensor ? tensor.shape[0] * tensor.shape[1] * tensor.shape[2] : 0;
}

}  // namespace

// The lengths are only compared with. The attention that has the same ones checks them.
template <>
void Run(Context& context, const ClearRowsTensors& t, const NoOptions&) {
  const int64_t tokens = t.x.shape[1], rows = t.x.shape[0] * tokens;
  const View x = t.x, lengths = t.lengths, gradient = t.gradient, y = t.y;
  auto* has_gradient = context.Shared<bool>(gradient ? rows : 0);
  ForEachIndex(context, gradient ? rows * kWarp : 0, [=] __device__(int64_t thread) {
    const int64_t row = thread / kWarp;
    bool any = false;
    for (int64_t column = Lane(); !any && column < gradient.width; column += kWarp)
      any = gradient.Get(row / tokens, row % tokens, column) != 0;
    any = AnyInWarp(any);
    if (Lane() == 0) has_gradient[row] = any;
  });
  ForEachPack(context, rows, x.width, [=] __device__(int64_t row, int64_t column) {
    const int64_t sample = row / tokens, token = row % tokens;
    const int64_t length = lengths ? lengths.Integer(sample) : tokens;
    const bool kept = (token < length || length < 0) && (!gradient || has_gradient[row]);
    const Pack pack = kept ? x.From(sample, 0, 0).Load(token, column) : Pack{};
    y.From(sample, 0, 0).Store(pack, token, column);
  });
}

template <>
void Run(Context& context, const AllReduceTensors& t, const Sharding&) {
  const RankSum sum(context, t.y);
  Copy(context, t.x, sum.part());
  sum.Deliver();
}

template <>
void Run(Context& context, const AppendToCacheTensors& t, const NoOptions&) {
  const Appendix appendix = CheckedAppendix(context, t, t.tokens, t.cache, t.cache_lengths, false);
  if (appendix.segments.count == 0) return;
  if (t.next_cache.data != t.cache.data) Copy(context, t.cache, t.next_cache);
  const View tokens = t.tokens, cache = t.next_cache, next_lengths = t.next_lengths;
  const int64_t heads = t.tokens.shape[1], positions = t.tokens.shape[2];
  ForEachPack(context, RowsOf(t.tokens), tokens.width, [=] __device__(int64_t row, int64_t column) {
    const Token from(row, heads, positions), to = appendix.InCache(from);
    if (to.position < 0) return;
    cache.From(to.batch, to.head, 0, 0)
        .Put(tokens.From(from.batch, from.head, 0, 0).Fetch(from.position, column), to.position,
             column);
  });
  // After a fault the cache is as it was. Lengths that are not its own then make attention give
  // NaN.
  const bool in_place = t.next_lengths.data == t.cache_lengths.data;
  ForEachIndex(context, next_lengths.width, [=] __device__(int64_t sample) {
    if (*appendix.fits || !in_place)
      *next_lengths.At<int64_t>(sample) = *appendix.fits ? appendix.Places(sample).end : -1;
  });
}

// The new tokens replaced part of the cache, so that part's gradient is theirs.
template <>
void Run(Context& context, const Backward<AppendToCacheTensors>& t, const NoOptions&) {
  const AppendToCacheTensors& grad = t.grad;
  const Appendix appendix = CheckedAppendix(context, t.forward, grad.tokens, grad.next_cache,
                                            t.forward.next_lengths, true);
  if (appendix.segments.count == 0) return;
  const View tokens = grad.tokens, cache = grad.cache, next = grad.next_cache;
  const int64_t heads = grad.tokens.shape[1], positions = grad.tokens.shape[2];
  ForEachPack(
      context, RowsOf(grad.tokens), next.width, [=] __device__(int64_t row, int64_t column) {
        const Token to(row, heads, positions), from = appendix.InCache(to);
        const Pack pack = from.position < 0
                              ? Pack{}
                              : next.From(from.batch, from.head, 0, 0).Load(from.position, column);
        tokens.From(to.batch, to.head, 0, 0).Store(pack, to.position, column);
      });
  ForEachPack(context, RowsOf(grad.cache), next.width, [=] __device__(int64_t row, int64_t column) {
    const Token at(row, heads, appendix.capacity);
    const Pack pack = appendix.Places(at.batch).contains(at.position)
                          ? Pack{}
                          : next.From(at.batch, at.head, 0, 0).Load(at.position, column);
    cache.From(at.batch, at.head, 0, 0).Store(pack, at.position, column);
  });
}

}  // namespace seqfuse::cuda
