// The whole public API.
#pragma once

#include "seqfuse/attention.h"
#include "seqfuse/checkpoint.h"
#include "seqfuse/communicator.h"
#include "seqfuse/dropout.h"
#include "seqfuse/embedding.h"
#include "seqfuse/encoder.h"
#include "seqfuse/feed_forward.h"
#include "seqfuse/gru.h"
#include "seqfuse/layer_norm.h"
#include "seqfuse/linear.h"
#include "seqfuse/lstm.h"
#include "seqfuse/models.h"
#include "seqfuse/multi_head_attention.h"
#include "seqfuse/packed_weight.h"
#include "seqfuse/rnn.h"
#include "seqfuse/stack.h"
