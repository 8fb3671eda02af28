#include "rings.h"

#include <nanobind/ndarray.h>

#include "seqfuse/communicator.h"

namespace seqfuse::python {
namespace {

namespace nb = nanobind;

// `group` has rank, size and first_global_rank, and all_reduce and broadcast of a PyTorch vector.
// On a GPU, the call's stream is PyTorch's current one, which its collectives wait for.
class PythonCommunicator final : public Communicator {
 public:
  explicit PythonCommunicator(nb::handle group)
      : group_(group),
        rank_(nb::cast<int>(group.attr("rank"))),
        size_(nb::cast<int>(group.attr("size"))),
        first_global_rank_(nb::cast<int>(group.attr("first_global_rank"))) {
    group_.inc_ref();
  }
  PythonCommunicator(const PythonCommunicator&) = delete;
  ~PythonCommunicator() override {
    const nb::gil_scoped_acquire locked;
    group_.dec_ref();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int first_global_rank() const override { return first_global_rank_; }

  void AllReduce(const Tensor& summed, void*) override {
    summed.dtype == DType::kFloat64 ? Call<double>("all_reduce", summed)
                                    : Call<float>("all_reduce", summed);
  }
  void Broadcast(const Tensor& from_rank_zero, void*) override {
    Call<int64_t>("broadcast", from_rank_zero);
  }

 private:
  template <class T>
  void Call(const char* collective, const Tensor& dense) const {
    const nb::gil_scoped_acquire locked;
    const nb::ndarray<nb::pytorch, T> view(
        dense.data, {static_cast<size_t>(dense.size())}, {}, {}, nb::dtype<T>(),
        dense.device.type == DeviceType::kCpu ? nb::device::cpu::value : nb::device::cuda::value,
        dense.device.index);
    group_.attr(collective)(nb::cast(view, nb::rv_policy::reference));
  }

  nb::handle group_;
  int rank_, size_, first_global_rank_;
};

}  // namespace

void BindRings(nb::module_& module) {
  module.def(
      "register_ring",
      [](int64_t ring_id, nb::handle group) {
        register_ring(ring_id,
                      group.is_none() ? nullptr : std::make_shared<PythonCommunicator>(group));
      },
      nb::arg("ring_id"), nb::arg("group").none());
}

}  // namespace seqfuse::python
