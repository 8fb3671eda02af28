// The reference: plain loops in double precision that read like the formulas. It runs on one
// thread and allocates as it likes. Everything else is tested against it.
#pragma once

#include "plan/implementation.h"
#include "seqfuse/attention.h"
#include "seqfuse/embedding.h"
#include "seqfuse/feed_forward.h"
#include "seqfuse/layer_norm.h"
#include "seqfuse/linear.h"
#include "seqfuse/lstm.h"

namespace seqfuse::reference {

inline constexpr Backend kBackend = {
    .name = "reference",
    .staging = Staging::kFloat64,
    .refusal = [](DType data, bool forced) -> std::string_view {
      return forced || data == DType::kFloat64 ? "" : "it takes only float64 unless it is forced";
    }};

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

}  // namespace seqfuse::reference
