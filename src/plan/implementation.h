// What a back end provides, and what it is handed when it runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "base/copy.h"
#include "plan/ring.h"
#include "seqfuse/operator.h"

namespace seqfuse {

// Scratch of the same size for each thread.
template <class T>
struct PerThread {
  std::byte* first = nullptr;
  int64_t stride = 0;
  T* operator[](int thread) const { return reinterpret_cast<T*>(first + thread * stride); }
};

// Bytes of scratch. A call needs shared + threads * per_thread of them.
struct ScratchSize {
  int64_t shared = 0;
  int64_t per_thread = 0;
};

// How far a plan's products may round. Its parts may round at least as far.
struct Rounding {
  Precision precision = Precision::kExact;  // The lowest of its weights'.
  bool allows_bfloat16 = false;             // By that, by its tensors' dtype, or by an option.
  bool allows_rounded_scores = false;       // See Context::AllowRoundedScores().
};

// An implementation is one function, and it runs twice. While a plan is being made, it takes its
// scratch and names the operators it is made of, and the context only counts; it returns before
// it touches data. So the workspace's size cannot drift from its use.
class Context {
 public:
  bool planning() const { return planned_parts_ != nullptr; }
  int threads() const { return threads_; }  // Scratch sizes must not depend on it.
  DType data() const { return data_; }  // The caller's dtype, whatever the tensors are staged in.
  Precision precision() const { return rounding_.precision; }
  bool allows_bfloat16() const { return rounding_.allows_bfloat16; }
  bool allows_rounded_scores() const { return rounding_.allows_rounded_scores; }
  // Tells the parts that attention's queries and keys are no more accurate than int8 makes them.
  void AllowRoundedScores() { rounding_.allows_rounded_scores = true; }
  Device device() const { return device_; }
  void* stream() const { return stream_; }
  bool allow_tf32() const { return allow_tf32_; }

  // Whether all of a model's weights stay in the last-level cache from call to call. Only an
  // operator that is a whole model can tell, and it tells its parts. No result depends on it.
  bool weights_cached = false;

  // Whether the operator's options name a ring. While planning, the ring itself is a lone rank.
  bool sharded() const { return sharded_; }
  const Ring& ring() const {
    static const Ring kAlone;
    return sharded_ && ring_ != nullptr ? *ring_ : kAlone;
  }

  template <class T, class... Extent>
  T* Shared(Extent... extents) {
    return reinterpret_cast<T*>(shared_ + Take<T>(used_.shared, extents...));
  }
  template <class T, class... Extent>
  PerThread<T> Private(Extent... extents) {
    return {reinterpret_cast<std::byte*>(per_thread_ + Take<T>(used_.per_thread, extents...)),
            thread_stride_};
  }
  Tensor Scratch(DType dtype, const Shape& shape) {
    return {Shared<std::byte>(SizeOf(dtype), CheckedProduct(shape)), dtype, shape, {}, device_};
  }
  // `given`, or scratch in its place if it is left out.
  Tensor OrScratch(const Tensor& given, DType dtype, const Shape& shape) {
    return given ? given : Scratch(dtype, shape);
  }

  // Runs another operator, with the same kind of implementation, in the scratch not yet taken.
  template <class Op>
  void Run(const typename Op::Tensors& tensors, const typename Op::Options& options = {}) {
    Run(Op::description(), &tensors, &options);
  }
  void Run(const detail::Description& description, const void* tensors, const void* options);

  // Lets the caller end the call, by an exception. Not within Parallel(). See Handle::poll.
  void Poll() const {
    if (poll_ != nullptr) poll_(poll_state_);
  }

 private:
  friend class detail::Plan;
  using Parts = std::vector<std::shared_ptr<const detail::Plan>>;

  template <class T, class... Extent>
  static int64_t Take(int64_t& used, Extent... extents) {
    const int64_t offset = used;
    const int64_t bytes = CheckedProduct({int64_t{sizeof(T)}, static_cast<int64_t>(extents)...});
    used = CheckedProduct({used + RoundUp(bytes, kWorkspaceAlignment)});
    return offset;
  }

  int threads_ = 1;
  DType data_ = DType::kNone;
  Rounding rounding_;
  Device device_;
  bool sharded_ = false;
  intptr_t shared_ = 0;
  intptr_t per_thread_ = 0;
  int64_t thread_stride_ = 0;
  ScratchSize used_;

  // While planning.
  Parts* planned_parts_ = nullptr;
  int implementation_index_ = 0;
  ScratchSize peak_;
  // While running.
  void* stream_ = nullptr;
  bool allow_tf32_ = false;
  void (*poll_)(void* state) = nullptr;
  void* poll_state_ = nullptr;
  const Ring* ring_ = nullptr;
  int64_t* agreed_seed_ = nullptr;  // Takes the place of the caller's.
  const std::shared_ptr<const detail::Plan>* next_part_ = nullptr;
};

// The form in which an implementation wants its tensors. The framework copies any other through
// scratch. In every staged form "..." is one axis and broadcast axes have stride 0. In the CPU's
// forms, integers are dense int64 and outputs are overwritten.
enum class Staging : uint8_t {
  kNone,     // As they come.
  kFloat32,  // float32 with a unit last stride. Weights keep their dtype, order and packing.
  kFloat64,  // float64 with any strides.
  // Every tensor keeps its dtype and its accumulate flag. Integers, masks and vectors keep their
  // strides. The others get a unit last stride, and a matrix gets rising rows that do not overlap.
  // Weights may have either order.
  kGpu,
};

// Slots that a kFloat32 implementation takes in more forms, as lists of names. A description
// refuses a name that it does not have.
struct Abilities {
  std::string_view any_dtype;
  std::string_view any_strides;
  std::string_view adds_to;  // It honours their accumulate flag.
};

// A family of implementations: the reference, or the tuned kernels of one instruction set.
struct Backend {
  std::string_view name;
  DeviceType device = DeviceType::kCpu;
  std::string_view unavailable;  // Why this machine cannot run it.
  Staging staging = Staging::kNone;
  StripCopier copy = CopyStrip;
  // Why it does not take data of this dtype, or nothing if it does.
  std::string_view (*refusal)(DType data, bool forced) = nullptr;
};

struct Implementation {
  Backend backend;
  Abilities abilities;
  std::function<void(Context&, const void* tensors, const void* options)> run;
  // Like Backend::unavailable, for code in a library that has to be loaded before it can be asked.
  std::function<std::string_view()> unavailable = nullptr;

  // Why this machine cannot run it, or nothing if it can.
  std::string_view WhyUnavailable() const {
    return unavailable ? unavailable() : backend.unavailable;
  }
};

template <class Op>
using Kernel = void (*)(Context&, const typename Op::Tensors&, const typename Op::Options&);

template <class Op>
Implementation Implement(const Backend& backend, Kernel<Op> kernel, const Abilities& can = {}) {
  return {backend, can, [kernel](Context& context, const void* tensors, const void* options) {
            kernel(context, *static_cast<const typename Op::Tensors*>(tensors),
                   *static_cast<const typename Op::Options*>(options));
          }};
}

// An entry of a list that may be empty.
inline const Tensor& Entry(TensorList list, int64_t index) {  // NOLINT(*-value-param)
  static constexpr Tensor kLeftOut;
  return list.empty() ? kLeftOut : list[index];
}

}  // namespace seqfuse
