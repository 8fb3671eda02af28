// Any operator, called from Python through its description.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "arrays.h"
#include "core/description.h"

namespace seqfuse::python {

// Marks an output to be added to.
struct AddedTo {
  nb::object array;
};

// How an array library makes outputs.
struct Allocator {
  nb::object like;  // like(array) has that array's shape, dtype and order of axes.
  nb::object
      make;  // make(shape, the dtype's number, an array to take after or None, the first array)
  nb::object gpu_resources;  // See RunOnGpu(). None for a library with no GPU.
};

// Tensors come in a dict, by the names of their entries: "x", "weight_ih[1]", "grad.x". A None
// among them or among the options is left out. `wanted` names the outputs to allocate. Both calls
// return those in order, and then the saved state if `save` is true.
class BoundOperator {
 public:
  explicit BoundOperator(const detail::Description& description);

  const detail::Description& description() const { return description_; }

  nb::list Call(const nb::dict& tensors, const nb::dict& options, const nb::tuple& wanted,
                bool save, const Allocator& allocator, int threads,
                std::optional<int> implementation);

  // Only allocates. The tensors may have symbolic shapes; dtype_of(tensor) gives a dtype's number.
  nb::list Allocate(const nb::dict& tensors, const nb::dict& options, const nb::tuple& wanted,
                    bool save, const Allocator& allocator, nb::handle dtype_of);

 private:
  class Arguments;

  detail::Place Locate(nb::handle name);
  std::shared_ptr<void> ParseOptions(const nb::dict& options) const;

  const detail::Description& description_;
  nb::dict places_;  // Names met so far, as entry * slots + slot.
  nb::dict option_indices_;
};

}  // namespace seqfuse::python
