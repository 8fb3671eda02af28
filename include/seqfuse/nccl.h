// In a library of its own, seqfuse::nccl. It has been compiled, but never run on a GPU.
#pragma once

#include <nccl.h>

#include "seqfuse/communicator.h"

namespace seqfuse {

// For CUDA tensors; its collectives go on the call's stream. The caller keeps `ranks` alive.
SEQFUSE_API std::shared_ptr<Communicator> MakeNcclCommunicator(ncclComm_t ranks,
                                                               int first_global_rank);

}  // namespace seqfuse
