// One forward and backward pass of a random problem, through its operator's description.
#pragma once

#include <map>

#include "support/problems.h"

namespace seqfuse::test {

using Results = std::map<std::string, std::vector<double>>;

// Whether they are equal, with NaN equal to NaN.
bool Same(const std::vector<double>& a, const std::vector<double>& b);

// Replaces an entry of a slot. A changed list is a new one, which `owner` keeps.
void Replace(Random& owner, const detail::Slot& slot, size_t entry, void* tensors,
             const Tensor& replacement);

inline constexpr double kFloat32Rounding = 0x1p-24;

// Puts each number off by one rounding, up or down. That of saved state, of gates and of a norm's
// statistics is float32's.
struct Nudge {
  explicit operator bool() const { return of_inputs > 0; }

  double of_inputs = 0;  // As a share: of what has a gradient or is one, and of a norm's results.
  int draw = 0;
};

struct Setup {
  int implementation;
  std::optional<int> backward_implementation;  // If it is another.
  std::optional<size_t> gpu;  // Runs on this one of the GPU's implementations instead.
  int threads = 1;
  bool in_float64 = false;
  Nudge nudge;                              // Only in float64.
  bool inference = false;                   // Forward only, with packed weights and nothing saved.
  Precision precision = Precision::kExact;  // Of those weights.
  bool every_gradient = false;
  bool vast = false;  // Each tensor has a stride that takes it past 2^32 elements.
  std::function<void(const detail::Description&, const void* tensors)> before_each_run;
};

// Outputs start as NaN. It fails the test if an input, or a byte outside the outputs and the
// workspace, changes. Its own random choices (incoming gradients, what is added to or left out)
// depend on the seed alone, so that passes with other setups can be compared with it.
class Pass {
 public:
  Pass(const ErasedProblem& problem, DType data, uint64_t seed, Setup setup);

  Results results;   // Outputs, gradients, and inputs that were updated.
  Results incoming;  // The gradients given to backward.

 private:
  Random About(const std::string& name) const;
  Tensor Blank(const Shape& shape, DType dtype, int64_t skew = 0);
  Tensor CopyOf(const Tensor& source, DType dtype, int64_t skew);
  double Nudged(double value, double share);
  Tensor Nudged(const Tensor& source, double share);
  void NudgeSavedState();
  Tensor Packed(const Tensor& weight);
  Tensor Input(const detail::Slot& slot, const Tensor& given);
  Tensor Gradient(const detail::Slot& slot, size_t entry, const Tensor& of);
  void Allocate(const detail::Description& description);
  void RunInGuardedWorkspace(const detail::Plan& plan);
  void Run(const detail::Description& description, int implementation);

  const ErasedProblem& problem_;
  Setup setup_;
  DType data_;
  uint64_t seed_;
  Random random_, nudges_;
  std::shared_ptr<void> tensors_;  // The backward struct, which starts with the forward one.
  std::list<Array> packed_;
  std::list<std::shared_ptr<void>> mappings_;
};

}  // namespace seqfuse::test
