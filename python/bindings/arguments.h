// The arrays of one call from Python, as an operator's Tensors struct.
#pragma once

#include <span>
#include <vector>

#include "arrays.h"
#include "plan/loose_tensors.h"
#include "plan/signature.h"

namespace seqfuse::python {

// How an array library makes outputs.
struct Allocator {
  // like(array) has that array's shape, dtype and order of axes.
  nb::object like;
  // make(shape, the dtype's number, an array to take after or None, the first array)
  nb::object make;
  nb::object gpu_resources;  // See RunOnGpu(). None for a library with no GPU.
};

struct Given {
  detail::Place place;
  nb::handle array;
  Tensor view;
};

bool SameButForAddress(const Tensor& a, const Tensor& b);

// It holds no array, so it serves every call whose arrays are laid out alike.
class Arguments {
 public:
  // The outputs are the wanted ones in order, and then the saved state if `save` is true. A
  // negative extent -n stands for symbols[n - 1].
  Arguments(const detail::Description& description, std::span<const Given> given,
            std::span<const detail::Place> wanted, const void* options, bool save,
            nb::handle symbols = {});

  const void* tensors() const { return tensors_.get(); }

  // Takes these arrays' addresses, if they are in the places and layouts of the first ones.
  bool Rebind(std::span<const Given> given);
  nb::list AllocateOutputs(std::span<const Given> given, const Allocator& allocator) const;
  // Returns whether they are laid out as the last ones were.
  bool BindOutputs(const nb::list& outputs, std::vector<nb::object>& keep_alive);
  // Makes a plan's checks of the signature, as if the outputs had been allocated.
  void Check(const void* options);

 private:
  struct Output {
    detail::Place place;
    int model = -1;    // The given array that it takes after, if any.
    nb::object shape;  // Null if it is simply like its model.
    DType dtype = DType::kNone;
  };

  detail::Place PlaceOf(const detail::Allocation& output) const;
  Output Describe(const detail::Allocation& allocation, nb::handle symbols) const;

  detail::LooseTensors tensors_;
  const detail::Description& description_;
  std::vector<detail::Place> given_;
  std::vector<Output> outputs_;
};

}  // namespace seqfuse::python
