#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "seqfuse/error.h"
#include "seqfuse/tensor.h"

namespace seqfuse {

// The resources of one call. It owns none of them.
struct SEQFUSE_API Handle {
  void* stream = nullptr;  // A cudaStream_t of the tensors' device. Unused on the CPU.
  int threads = 0;         // The most to use. 0 takes OpenMP's current maximum.
  // Scratch on the tensors' device, aligned to kWorkspaceAlignment. If there is none, the library
  // provides it.
  void* workspace = nullptr;
  size_t workspace_size_in_bytes = 0;
  bool allow_tf32 = false;  // A GPU may round the operands of float32 products to 11 bits.
  // If set, the calling thread runs poll(poll_state) between the blocks of a whole model. It ends
  // the call by throwing, which leaves the outputs partly written. It may itself call the library.
  void (*poll)(void* state) = nullptr;
  void* poll_state = nullptr;

  void set_stream(void* value) { stream = value; }
  void set_workspace(void* value) { workspace = value; }
  void set_workspace_size_in_bytes(size_t value) { workspace_size_in_bytes = value; }

  // A GPU finds a bad index, length or offset only after the call has returned. It gives NaN rows
  // and keeps the first such fault. This waits for the stream, then throws that fault and clears
  // it.
  void check(int device = 0) const;
};
inline constexpr size_t kWorkspaceAlignment = 64;

struct Config {
  std::optional<int> implementation_index;  // Forces one of active_implementation_indices().
  bool save_for_backward = false;           // Makes Call() allocate the saved state too.

  void set_implementation_index(int value) { implementation_index = value; }
};

// The tensors of a backward operator: the forward call's, and a gradient under the name of each.
// Gradients of outputs are read. Those of inputs are written, added to (AddTo) or left out.
template <class Tensors>
struct SEQFUSE_API Backward {
  Tensors forward;
  Tensors grad;
};

// Empties the plan cache, and frees the process's idle scratch and the calling thread's own.
SEQFUSE_API void clear_cache();
SEQFUSE_API size_t cached_plan_count();

// The operators with their types erased. Operator<> below is the typed way in.
namespace detail {

struct Description;
class Plan;

// Defined beside each operator.
template <class Tensors>
SEQFUSE_API const Description& Describe();

SEQFUSE_API std::shared_ptr<const Plan> MakePlan(const Description& description,
                                                 const Config& config, const void* tensors,
                                                 const void* options);
SEQFUSE_API void RunPlan(const Plan& plan, const Handle& handle, const void* tensors);
SEQFUSE_API size_t WorkspaceSize(const Plan& plan, int threads);
SEQFUSE_API int ImplementationIndex(const Plan& plan);
SEQFUSE_API void ForgetPlans(const Description& description);
// These fill in the outputs that are left out: with layouts alone, with memory, or with results.
SEQFUSE_API void LayOutOutputs(const Description& description, void* tensors, const void* options);
SEQFUSE_API void AllocateOutputs(const Description& description, const Config& config,
                                 void* tensors, const void* options);
SEQFUSE_API void AllocateAndCall(const Description& description, const Handle& handle,
                                 const Config& config, void* tensors, const void* options);
SEQFUSE_API std::vector<int> ActiveImplementations(const Description& description,
                                                   DeviceType device);
SEQFUSE_API std::string_view ImplementationName(const Description& description, int index);

}  // namespace detail

// An immutable plan for one set of shapes, strides, dtypes and options. Any thread may run it.
template <class TensorsType, class OptionsType>
class Operator {
 public:
  using Tensors = TensorsType;
  using Options = OptionsType;

  // Checks the arguments and picks an implementation. Reads no data, so pointers may be null.
  static Operator Make(const Config& config, const Tensors& tensors, const Options& options = {}) {
    return Operator(detail::MakePlan(description(), config, &tensors, &options));
  }
  static Operator Make(const Tensors& tensors, const Options& options = {}) {
    return Make(Config{}, tensors, options);
  }

  // Runs on tensors laid out like those given to Make().
  void operator()(const Handle& handle, const Tensors& tensors) const {
    detail::RunPlan(*plan_, handle, &tensors);
  }
  void operator()(const Tensors& tensors) const { (*this)(Handle{}, tensors); }

  // Finds or makes a plan in the cache and runs it. Allocates the required outputs that are left
  // out, and the optional ones that are set to kAllocate. Each of those owns its memory.
  static Tensors Call(const Handle& handle, const Config& config, const Tensors& tensors,
                      const Options& options = {}) {
    Tensors result = tensors;
    detail::AllocateAndCall(description(), handle, config, &result, &options);
    return result;
  }
  static Tensors Call(const Tensors& tensors, const Options& options = {}) {
    return Call(Handle{}, Config{}, tensors, options);
  }

  // Checks the arguments and allocates what Call() would, uninitialised. Runs nothing.
  static Tensors MakeReturnValue(const Config& config, const Tensors& tensors,
                                 const Options& options = {}) {
    Tensors result = tensors;
    detail::AllocateOutputs(description(), config, &result, &options);
    return result;
  }
  static Tensors MakeReturnValue(const Tensors& tensors, const Options& options = {}) {
    return MakeReturnValue(Config{}, tensors, options);
  }
  // Likewise y alone, as an array of the caller's own type.
  template <class TensorLike>
    requires requires(Tensors call) { call.y; }
  static auto MakeReturnValue(const Tensors& tensors, const Options& options = {}) {
    Tensors layouts = tensors;
    detail::LayOutOutputs(description(), &layouts, &options);
    return TensorLike::Empty(layouts.y.shape, layouts.y.dtype, layouts.y.device);
  }

  // Drops this operator's plans from the cache. Those from Make() were never in it.
  static void clear_cache() { detail::ForgetPlans(description()); }

  // The scratch of one call whose Handle has this thread count.
  size_t workspace_size_in_bytes(int threads = 0) const {
    return detail::WorkspaceSize(*plan_, threads);
  }
  int implementation_index() const { return detail::ImplementationIndex(*plan_); }

  // The implementations that this machine can run, in order of preference.
  static std::vector<int> active_implementation_indices(DeviceType device = DeviceType::kCpu) {
    return detail::ActiveImplementations(description(), device);
  }
  static std::string_view implementation_name(int index) {
    return detail::ImplementationName(description(), index);
  }

  static const detail::Description& description() { return detail::Describe<Tensors>(); }

 private:
  explicit Operator(std::shared_ptr<const detail::Plan> plan) : plan_(std::move(plan)) {}

  std::shared_ptr<const detail::Plan> plan_;
};

}  // namespace seqfuse
