// The dropout sites of Linear and FeedForward, for every back end. Their masks' rows are {row}.
#pragma once

#include "base/dropout.h"
#include "seqfuse/feed_forward.h"
#include "seqfuse/linear.h"

namespace seqfuse {

inline Dropout OutputDropout(const LinearTensors& t, const LinearOptions& options) {
  return {t.seed, DropoutSite::kLinear, options.dropout_layer, options.dropout, options.training};
}

inline Dropout HiddenDropout(const FeedForwardTensors& t, const FeedForwardOptions& options,
                             int rank) {
  Dropout dropout(t.seed, DropoutSite::kHidden, options.dropout_layer,
                  options.act_dropout_rate.value_or(options.dropout_rate), options.training,
                  options.mode == DropoutMode::kDownscaleInInfer);
  dropout.first_column = rank * t.weight1.shape[0];
  return dropout;
}

inline Dropout OutputDropout(const FeedForwardTensors& t, const FeedForwardOptions& options) {
  return {t.seed,
          DropoutSite::kFeedForwardOutput,
          options.dropout_layer,
          options.dropout_rate,
          options.training,
          options.mode == DropoutMode::kDownscaleInInfer};
}

}  // namespace seqfuse
