// Values that no healthy model has, put into one tensor of a problem.
#pragma once

#include <iosfwd>
#include <string>

#include "support/random_tensors.h"

namespace seqfuse::test {

struct ErasedProblem;

struct Hostility {
  enum Kind : uint8_t {
    kNone,
    kHuge,      // Every element is multiplied by `value`.
    kTiny,      // Likewise, into the subnormals or near them.
    kConstant,  // Every element becomes `value`.
    kInfinite,  // One or two elements do.
    kNan,       // Likewise.
  };

  // Picks a kind and a victim. If that is an input, spoils it.
  static Hostility Inflict(const ErasedProblem& problem, Random& random, bool huge = true);
  void Spoil(const Tensor& tensor, Random& random) const;

  Kind kind = kNone;
  std::string victim;  // An input, or grad.y.
  double value = 0;
};

std::ostream& operator<<(std::ostream& out, const Hostility& hostility);

}  // namespace seqfuse::test
