// The operators of the CUDA back end. gpu.cu lists them by name.
#pragma once

#include "ops/token_movement/operators.h"
#include "plan/implementation.h"
#include "seqfuse/attention.h"
#include "seqfuse/embedding.h"
#include "seqfuse/feed_forward.h"
#include "seqfuse/layer_norm.h"
#include "seqfuse/linear.h"
#include "seqfuse/lstm.h"

namespace seqfuse::cuda {

void Run(Context& context, const EmbeddingTensors& t, const EmbeddingOptions& options);
void Run(Context& context, const Backward<EmbeddingTensors>& t, const EmbeddingOptions& options);
void Run(Context& context, const SparseEmbeddingGradient& t, const EmbeddingOptions& options);
void Run(Context& context, const EmbeddingRenormTensors& t, const EmbeddingOptions& options);
void Run(Context& context, const LayerNormTensors& t, const LayerNormOptions& options);
void Run(Context& context, const Backward<LayerNormTensors>& t, const LayerNormOptions& options);
void Run(Context& context, const LinearTensors& t, const LinearOptions& options);
void Run(Context& context, const Backward<LinearTensors>& t, const LinearOptions& options);
void Run(Context& context, const FeedForwardTensors& t, const FeedForwardOptions& options);
void Run(Context& context, const Backward<FeedForwardTensors>& t,
         const FeedForwardOptions& options);
void Run(Context& context, const AttentionTensors& t, const AttentionOptions& options);
void Run(Context& context, const Backward<AttentionTensors>& t, const AttentionOptions& options);
void Run(Context& context, const LstmTensors& t, const LstmOptions& options);
void Run(Context& context, const Backward<LstmTensors>& t, const LstmOptions& options);
void RunCudnn(Context& context, const AttentionTensors& t, const AttentionOptions& options);
void RunCudnn(Context& context, const Backward<AttentionTensors>& t,
              const AttentionOptions& options);
void RunPersistent(Context& context, const LstmTensors& t, const LstmOptions& options);
void RunPersistent(Context& context, const Backward<LstmTensors>& t, const LstmOptions& options);
void Run(Context& context, const ClearRowsTensors& t, const NoOptions&);
void Run(Context& context, const AllReduceTensors& t, const Sharding&);
void Run(Context& context, const AppendToCacheTensors& t, const NoOptions&);
void Run(Context& context, const Backward<AppendToCacheTensors>& t, const NoOptions&);

}  // namespace seqfuse::cuda
