// This file has been compiled, but never run on a GPU.
#include "seqfuse/nccl.h"

#include "base/fail.h"

namespace seqfuse {
namespace {

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(ncclComm_t ranks, int first_global_rank)
      : ranks_(ranks), first_global_rank_(first_global_rank) {
    Check(ncclCommUserRank(ranks, &rank_), "ncclCommUserRank");
    Check(ncclCommCount(ranks, &size_), "ncclCommCount");
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int first_global_rank() const override { return first_global_rank_; }

  void AllReduce(const Tensor& summed, void* stream) override {
    CheckReady(summed);
    const ncclDataType_t type = summed.dtype == DType::kFloat64 ? ncclFloat64 : ncclFloat32;
    Check(ncclAllReduce(summed.data, summed.data, summed.size(), type, ncclSum, ranks_,
                        static_cast<cudaStream_t>(stream)),
          "ncclAllReduce");
  }
  void Broadcast(const Tensor& from_rank_zero, void* stream) override {
    CheckReady(from_rank_zero);
    Check(ncclBroadcast(from_rank_zero.data, from_rank_zero.data, from_rank_zero.size(), ncclInt64,
                        0, ranks_, static_cast<cudaStream_t>(stream)),
          "ncclBroadcast");
  }

 private:
  static void Check(ncclResult_t status, const char* call) {
    if (status != ncclSuccess)
      Fail<ErrorCode::kCommunication>(call, " failed: ", ncclGetErrorString(status));
  }
  // Collectives only enqueue, so the failure of one shows when the next is asked for.
  void CheckReady(const Tensor& tensor) const {
    Require(tensor.device.type == DeviceType::kCuda, "an NCCL ring takes CUDA tensors, got ",
            tensor.device);
    ncclResult_t earlier = ncclSuccess;
    Check(ncclCommGetAsyncError(ranks_, &earlier), "ncclCommGetAsyncError");
    Check(earlier, "an earlier collective");
  }

  ncclComm_t ranks_;
  int rank_ = 0, size_ = 1, first_global_rank_;
};

}  // namespace

std::shared_ptr<Communicator> MakeNcclCommunicator(ncclComm_t ranks, int first_global_rank) {
  return std::make_shared<NcclCommunicator>(ranks, first_global_rank);
}

}  // namespace seqfuse
