// One step of one sample, between the matrix products. All that differs from one kind of LSTM to
// another is here; the time loops know only the width of a row of products.
#if defined(SEQFUSE_CPU_LSTM_CELL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_LSTM_CELL_INL_H_
#undef SEQFUSE_CPU_LSTM_CELL_INL_H_
#else
#define SEQFUSE_CPU_LSTM_CELL_INL_H_
#endif

#include "cpu/simd/norm-inl.h"
#include "ops/lstm/geometry.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// Each thread has its own, since it keeps the step's intermediate values.
class LstmCell {
 public:
  static int64_t ScratchSize(const LstmOptions& options) { return 16 * Pitch(options.state_size); }

  // Backward adds the gradients of a sample's small parameters to a row of sums, in this order.
  enum Sum : uint8_t {
    kBias = 0,
    kGateScale = 4,
    kRecurrentScale = 8,
    kCellScale = 12,
    kCellShift = 13
  };
  static int64_t SumOffset(const LstmOptions& options, Sum sum) { return sum * options.state_size; }
  static int64_t SumsSize(const LstmOptions& options) {
    return (options.norm == LstmNorm::kNone ? 4 : 14) * options.state_size;
  }

  LstmCell(const LstmTensors& t, const LstmOptions& options, int64_t unit, float* scratch);

  // From the products and the cell state, the new one in its place and o * tanh(c).
  void Forward(const float* products, float* c, float* output);
  // What backward needs of that step: the gates themselves, unless a norm needs the products.
  const float* ToSave(const float* products) const { return normed() ? products : gates_; }

  // Takes the step again from what was saved, or in low-memory mode from the products, giving
  // `output`. grad_c goes in as that of the new state and comes out as that of c_in. grad_products
  // may be `saved`.
  void Backward(const float* saved, const float* c_in, float* output, const float* grad_output,
                float* grad_c, float* grad_products, float* sums);

 private:
  bool normed() const { return options_.norm != LstmNorm::kNone; }
  void ActivateGates(const float* products);
  void Advance(const float* gates, const float* c_in, float* c_out, float* output);

  const LstmOptions& options_;
  int64_t hidden_;
  RowNorm gate_norm_, recurrent_norm_, cell_norm_;
  Moments gate_moments_{}, recurrent_moments_{}, cell_moments_{};
  float* bias_;      // [4 hidden]: both biases and the gate norms' shifts, summed.
  float* gates_;     // [4 hidden]: i, f, g and o; in backward, then their gradients.
  float* spare_;     // [4 hidden]
  float* cell_;      // f * c_in + i * g, clipped.
  float* clipped_;   // Non-zero where clipping changed it.
  float* squashed_;  // The tanh in the output.
};

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
