// The properties that every operator has, checked on random problems through its description.
#pragma once

#include <functional>
#include <memory>

#include "core/description.h"
#include "random_tensors.h"

namespace seqfuse::test {

template <class Op>
struct Problem {
  typename Op::Tensors tensors;  // The inputs, and kAllocate for the optional outputs.
  typename Op::Options options;
  int64_t longest_sum = 1;  // The most terms in any sum, forward or backward.
  int stages = 1;           // How many times an error is rounded or passed on, one after another.
};

struct ErasedProblem {
  const detail::Description* forward;
  const detail::Description* backward;
  std::shared_ptr<void> tensors;
  std::shared_ptr<void> options;
  int64_t longest_sum;
  int stages;
};
using Generator = std::function<ErasedProblem(Random&)>;

template <class Op>
Generator Erase(Problem<Op> (*draw)(Random&)) {
  return [draw](Random& random) {
    const Problem<Op> problem = draw(random);
    const detail::Description& forward = Op::description();
    return ErasedProblem{&forward,
                         &detail::Describe<Backward<typename Op::Tensors>>(),
                         forward.new_tensors(&problem.tensors),
                         forward.new_options(&problem.options),
                         problem.longest_sum,
                         problem.stages};
  };
}

// Forward and backward, on every implementation that this machine has and in every dtype:
// - outputs and gradients match the float64 reference, whether written, added to or left out;
// - their bits do not depend on the thread count, on saving for backward, or on packing;
// - nothing is written outside the outputs and the workspace.
// SEQFUSE_TEST_ROUNDS multiplies the number of problems.
void ExpectMatchesReference(const Generator& generator, int problems);

// The reference's gradient of each input matches a central difference in a random direction.
void ExpectMatchesFiniteDifferences(const Generator& generator, int problems);

}  // namespace seqfuse::test
