// The terms that relative tables add to attention's scores, and their gradients.
//
// Both have one form: a row of *content*, which is a query or a key, meets the table's row for its
// distance to each position on the other side. So the table is laid out by distance and multiplied
// as a whole. In that *band*, each row's terms start one column before those of the row above.
#if defined(SEQFUSE_CPU_ATTENTION_RELATIVE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_ATTENTION_RELATIVE_INL_H_
#undef SEQFUSE_CPU_ATTENTION_RELATIVE_INL_H_
#else
#define SEQFUSE_CPU_ATTENTION_RELATIVE_INL_H_
#endif

#include "cpu/attention/masks-inl.h"
#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Neither class takes scratch unless the problem has such tables.
class RelativeScores {
 public:
  // Some of a head's queries, against at most a block of keys that starts at a panel's edge.
  struct Patch {
    int64_t head = -1;
    Range rows, columns;
  };

  RelativeScores(Context& context, const AttentionTensors& t, const Multiplier& multiply,
                 float scale);

  // Unless `ready` has the terms of `rows` already, computes those of the first rows of `wanted`.
  void Prepare(int thread, const Head& head, Range rows, Patch wanted, Patch& ready) const;
  // Adds a part of them to `scores`, to the end of its last panel.
  void Add(int thread, const Patch& ready, Range rows, Range columns, const Matrix& scores) const;

 private:
  Matrix TableInPanels(int thread, const Matrix& table) const;
  void MultiplyStrip(int thread, const Matrix& content, int64_t first, const Matrix& table,
                     const Matrix& band) const;

  const AttentionTensors& t_;
  const Multiplier& multiply_;
  float scale_;
  PrivateMatrix table_, content_, query_bands_, key_band_;
  PerThread<float> table_panels_;
  PerThread<float> key_terms_;  // [rows, columns], in panels
};

class RelativeGradients {
 public:
  // Sample i adds to the tables' gradients in lane i % lanes. One thread has a lane's head.
  RelativeGradients(Context& context, const Backward<AttentionTensors>& t,
                    const Multiplier& multiply, float scale, int64_t lanes, int64_t most_rows);

  void Start(int threads) const;
  // Takes a tile's gradient to the queries, the tables, and `grad_keys`, which has its columns'.
  void Add(int thread, const Masks& masks, const Head& head, Range rows, Range columns,
           const Matrix& grad_scores, const Matrix& grad_keys) const;
  void Finish(const Team& team) const;

 private:
  const AttentionTensors& t_;
  const AttentionTensors& grad_;
  const Multiplier& multiply_;
  float scale_;
  PrivateMatrix table_, content_, band_;
  Tensor sums_;  // [2, lanes, heads, buckets, head_dim]: of relative_keys, then relative_queries
};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
