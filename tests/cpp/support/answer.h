// The reference's answer to a random problem, and how near to it a kernel must come.
#pragma once

#include "support/pass.h"

namespace seqfuse::test {

// Each result has a fixed tolerance. Where a kernel misses that, the problem may be to blame, so
// its sensitivity is measured and allowed for. A run of the tests fails if more than 1 of its
// problems in 1,000 needs that; docs/guarantees.md has the rule.
class Answer {
 public:
  Answer(const ErasedProblem& problem, DType data, int seed, bool every_gradient = false);
  // For inference. The reference takes the weights as they are rounded to that precision.
  Answer(const ErasedProblem& problem, DType data, int seed, Precision precision);

  // Every result must be there.
  void Expect(const Results& actual);
  // For the results of inference, which has no gradients.
  void ExpectPart(const Results& actual);

 private:
  Results RunReference(Nudge nudge = {}) const;
  double Tolerance(const std::string& result) const;
  // The first element that is further off than `tolerance`, if there is one.
  std::optional<size_t> FirstMiss(const std::string& result, const std::vector<double>& actual,
                                  double tolerance) const;
  // Makes some more runs in which the inputs and the intermediates are off by one rounding.
  void MeasureSensitivities();

  const ErasedProblem& problem_;
  DType data_;
  int seed_;
  bool every_gradient_;
  Precision precision_ = Precision::kExact;
  Results results_;
  // The farthest that each result has moved in those runs; infinite if an element's finiteness has.
  std::map<std::string, double> sensitivities_;
  int nudges_ = 0;
  int64_t number_;  // Among the run's problems.
};

}  // namespace seqfuse::test
