#include "seqfuse/mpi.h"

#include <array>
#include <limits>

#include "base/fail.h"

namespace seqfuse {
namespace {

void Check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  Fail<ErrorCode::kCommunication>(call, " failed: ", text.data());
}

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(MPI_Comm ranks) {
    Check(MPI_Comm_dup(ranks, &ranks_), "MPI_Comm_dup");
    // By default, MPI aborts the job.
    Check(MPI_Comm_set_errhandler(ranks_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    Check(MPI_Comm_rank(ranks_, &rank_), "MPI_Comm_rank");
    Check(MPI_Comm_size(ranks_, &size_), "MPI_Comm_size");
    Check(MPI_Comm_rank(MPI_COMM_WORLD, &first_global_rank_), "MPI_Comm_rank");
    Check(MPI_Bcast(&first_global_rank_, 1, MPI_INT, 0, ranks_), "MPI_Bcast");
  }
  MpiCommunicator(const MpiCommunicator&) = delete;
  ~MpiCommunicator() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0) MPI_Comm_free(&ranks_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int first_global_rank() const override { return first_global_rank_; }

  void AllReduce(const Tensor& summed, void*) override {
    MPI_Datatype type = summed.dtype == DType::kFloat64 ? MPI_DOUBLE : MPI_FLOAT;
    InPieces(summed, [&](void* data, int count) {
      Check(MPI_Allreduce(MPI_IN_PLACE, data, count, type, MPI_SUM, ranks_), "MPI_Allreduce");
    });
  }
  void Broadcast(const Tensor& from_rank_zero, void*) override {
    InPieces(from_rank_zero, [&](void* data, int count) {
      Check(MPI_Bcast(data, count, MPI_INT64_T, 0, ranks_), "MPI_Bcast");
    });
  }

 private:
  // MPI counts in int.
  static void InPieces(const Tensor& tensor, const auto& send) {
    constexpr int64_t kPiece = std::numeric_limits<int>::max();
    Require(tensor.device.type == DeviceType::kCpu, "an MPI ring takes tensors on the cpu, got ",
            tensor.device);
    for (int64_t first = 0; first < tensor.size(); first += kPiece) {
      send(tensor.pointer<std::byte>() + first * SizeOf(tensor.dtype),
           static_cast<int>(std::min(kPiece, tensor.size() - first)));
    }
  }

  MPI_Comm ranks_ = MPI_COMM_NULL;
  int rank_ = 0, size_ = 1, first_global_rank_ = 0;
};

}  // namespace

std::shared_ptr<Communicator> MakeMpiCommunicator(MPI_Comm ranks) {
  return std::make_shared<MpiCommunicator>(ranks);
}

}  // namespace seqfuse
