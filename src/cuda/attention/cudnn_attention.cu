// Attention by cuDNN, for the plain and causal cases in 16 bits. Our own kernels take the rest. The
// saved state has their form, so either may run the backward pass of the other.
#include "cuda/attention/cudnn_graphs.h"
#include "cuda/kernels.h"
#include "cuda/runtime/functions.h"
#include "ops/attention/geometry.h"

namespace seqfuse::cuda {
namespace {

bool IsPlain(const AttentionTensors& t, const AttentionOptions& options) {
  for (const Tensor* extra : {&t.hide_keys, &t.key_bias, &t.hide_pairs, &t.keep_pairs, &t.bias,
                              &t.query_lengths, &t.key_lengths, &t.query_offsets, &t.key_offsets}) {
    if (*extra) return false;
  }
  const bool from_start =
      options.alignment == Alignment::kStart || t.query.shape[2] == t.key.shape[2];
  const double scale = ScoreScale(t, options);
  return SizeOf(t.query.dtype) == 2 && (!options.causal || from_start) && !options.window_left &&
         !options.window_right && !options.quiet_softmax &&
         !(options.training && options.dropout > 0) && scale > 1e-10 && scale < 1e10;
}

class CudnnCall {
 public:
  // `grad` is null going forward.
  CudnnCall(Context& context, const AttentionTensors& t, const AttentionTensors* grad,
            const AttentionOptions& options)
      : scale(static_cast<float>(ScoreScale(t, options))),
        tensors{t.query, t.key, t.value, t.y},
        context_(context) {
    operands_ = {t.query, t.key, t.value, t.y};
    if (grad != nullptr) {
      tensors.grad_y = grad->y, tensors.grad_query = grad->query;
      tensors.grad_key = grad->key, tensors.grad_value = grad->value;
      operands_.insert(operands_.end(), {grad->y, grad->query, grad->key, grad->value});
    }
    const AttentionTensors& pairs = grad != nullptr ? *grad : t;
    if (!IsPlain(t, options) || pairs.weights || pairs.mean_weights ||
        !std::ranges::all_of(operands_, Suits))
      return;
    if (t.saved_softmax)
      tensors.log_sum = context.Scratch(DType::kFloat32,
                                        {t.query.shape[0], t.query.shape[1], t.query.shape[2], 1});
    plan_ = PlanWithCudnn(tensors, scale, options.causal);
    workspace_ = LibraryWorkspace(context, plan_.workspace_bytes);
  }

  // False while planning, so that the scratch is also enough for our kernels: only a call has
  // addresses.
  bool runs() const {
    const auto aligned = [](const Tensor& tensor) {
      return View(tensor).HasWholePacks(tensor.dtype);
    };
    return plan_.run && !context_.planning() && std::ranges::all_of(operands_, aligned);
  }
  void Run() const { plan_.run(tensors, workspace_, context_.stream()); }

  float scale;
  CudnnTensors tensors;

 private:
  static bool Suits(Tensor tensor) {
    tensor.data = nullptr;
    for (int axis = 0; axis < tensor.ndim(); ++axis) {
      if (tensor.shape[axis] > 1 && tensor.strides[axis] <= 0) return false;
    }
    return tensor && tensor.size() > 0 && !tensor.accumulate &&
           View(tensor).HasWholePacks(tensor.dtype);
  }

  const Context& context_;
  std::vector<Tensor> operands_;
  CudnnPlan plan_;
  void* workspace_ = nullptr;
};

// Between cuDNN's logarithm of each softmax's denominator and our two numbers.
void ConvertSoftmax(Queue queue, const Tensor& log_sum, const View& softmax, float scale,
                    bool to_ours) {
  if (!log_sum) return;
  const int64_t heads = log_sum.shape[1], queries = log_sum.shape[2];
  float* theirs = log_sum.pointer<float>();
  ForEachIndex(queue, log_sum.size(), [=] __device__(int64_t row) {
    float* ours = softmax.At<float>(row / queries / heads, row / queries % heads, row % queries, 0);
    if (to_ours) {
      ours[0] = theirs[row] / scale, ours[1] = 0;
    } else {
      theirs[row] = ours[0] * scale - ours[1] / kLog2E;
    }
  });
}

}  // namespace

template <>
void RunCudnn(Context& context, const AttentionTensors& t, const AttentionOptions& options) {
  const CudnnCall call(context, t, nullptr, options);
  if (!call.runs()) return Run(context, t, options);
  call.Run();
  ConvertSoftmax(context, call.tensors.log_sum, t.saved_softmax, call.scale, true);
}

template <>
void RunCudnn(Context& context, const Backward<AttentionTensors>& t,
              const AttentionOptions& options) {
  const CudnnCall call(context, t.forward, &t.grad, options);
  if (!call.runs()) return Run(context, t, options);
  ConvertSoftmax(context, call.tensors.log_sum, t.forward.saved_softmax, call.scale, false);
  call.Run();
}

}  // namespace seqfuse::cuda
