// In a library of its own, seqfuse::mpi.
#pragma once

#include <mpi.h>

#include "seqfuse/communicator.h"

namespace seqfuse {

// For tensors on the CPU. Collective, since it duplicates `ranks`.
SEQFUSE_API std::shared_ptr<Communicator> MakeMpiCommunicator(MPI_Comm ranks);

}  // namespace seqfuse
