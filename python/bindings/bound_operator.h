// Any operator, called from Python through its description.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "arguments.h"
#include "base/function_ref.h"
#include "plan/plan.h"

namespace seqfuse::python {

// Marks an output to be added to.
struct AddedTo {
  nb::object array;
};

// Tensors come in a dict, by the names of their entries: "x", "weight_ih[1]", "grad.x". A None
// among them or among the options is left out. `wanted` names the outputs to allocate. Both calls
// return those in order, and then the saved state if `save` is true.
class BoundOperator {
 public:
  explicit BoundOperator(const detail::Description& description);
  BoundOperator(BoundOperator&&) = default;

  const detail::Description& description() const { return description_; }

  nb::list Call(const nb::dict& tensors, const nb::dict& options, const nb::tuple& wanted,
                bool save, const Allocator& allocator, int threads,
                std::optional<int> implementation);

  std::shared_ptr<void> ParseOptions(const nb::dict& options) const;

  void ForgetCalls() { recent_.clear(); }

  // Only allocates. The tensors may have symbolic shapes; dtype_of(tensor) gives a dtype's number.
  nb::list Allocate(const nb::dict& tensors, const nb::dict& options, const nb::tuple& wanted,
                    bool save, const Allocator& allocator, nb::handle dtype_of);

  // Only checks the options, shapes and dtypes, for a call that something else will compute.
  void Check(const nb::dict& tensors, const nb::dict& options, const nb::tuple& wanted,
             nb::handle dtype_of);

 private:
  // All that a call has worked out from its names, options and layouts. Small calls come in loops,
  // and working it out again would take a fifth of their time.
  struct Form {
    bool Fits(const nb::dict& other_options, const nb::tuple& other_wanted) const;

    Arguments arguments;
    nb::dict options;
    nb::tuple wanted;
    bool save;
    std::optional<int> implementation;
    std::shared_ptr<void> parsed;
    std::shared_ptr<const detail::Plan> plan;
  };
  using Viewer = FunctionRef<Tensor(const detail::Slot&, nb::handle array)>;

  detail::Place Locate(nb::handle name);
  std::vector<detail::Place> LocateAll(const nb::tuple& names);
  std::vector<Given> ViewAll(const nb::dict& tensors, Viewer view);

  const detail::Description& description_;
  nb::dict places_;  // Names met so far, as entry * slots + slot.
  nb::dict option_indices_;
  std::list<Form> recent_;  // The latest first. A call takes its own out while it runs.
};

}  // namespace seqfuse::python
