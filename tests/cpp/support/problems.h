// Random problems for each operator, which cross all of its options.
#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <string>

#include "plan/description.h"
#include "support/hostile_values.h"
#include "support/random_tensors.h"

namespace seqfuse::test {

// How rounding errors travel through a problem. The tolerances are derived from it.
struct Conditioning {
  int64_t longest_sum = 1;  // The most terms in any sum, forward or backward.
  int stages = 1;           // How many times an error is rounded or passed on, one after another.
  // The errors pass through a softmax or a gate. The terms that cancel in a gradient then grow with
  // this power of the data's size.
  int degree = 0;
  bool multiplies_data = false;  // By other data, so that the square of a huge value must fit.
  // The kernels multiply by an exact zero where the reference skips a term, as for a hidden pair,
  // so a NaN or an infinity may reach more results than it does there.
  bool spreads_nan = false;
  std::optional<DType> rounded_to;  // If the stages round to less than the data's dtype.
};

struct ErasedProblem {
  const detail::Description* forward;
  const detail::Description* backward;
  std::shared_ptr<void> tensors;  // The inputs, and kAllocate for the optional outputs.
  std::shared_ptr<void> options;
  Conditioning conditioning;
  Hostility hostility = {};
};

struct Subject {
  const char* name;
  std::function<ErasedProblem(Random&)> draw;
  int problems;  // In one round.
};
inline void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

std::vector<Subject> Subjects();

// Half of the seeds are for float32, and a quarter for each 16-bit dtype.
DType DTypeFor(int seed);

std::string Summary(const ErasedProblem& problem, uint64_t seed);

// An entry of a slot that is not left out.
struct Argument {
  const detail::Slot* slot;
  size_t entry;
  Tensor tensor;
  std::string name;
};
std::vector<Argument> Arguments(const detail::Description& description, const void* tensors);

}  // namespace seqfuse::test
