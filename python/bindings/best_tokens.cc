#include "best_tokens.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/fail.h"
#include "cpu/dense/logits.h"
#include "platform/team.h"

namespace seqfuse::python {
namespace {

using namespace nb::literals;
using cpu::kLogitRun;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// One thread's.
class Finder {
 public:
  Finder(int64_t vocabulary, std::span<const int64_t> sorted_forbidden)
      : forbidden_(sorted_forbidden),
        maxima_(DivideUp(vocabulary, kLogitRun)),
        spare_(maxima_.size()) {}

  bool Find(std::span<const float> logits, std::span<float> scores, std::span<int64_t> tokens) {
    if (!kernels_.find_maxima(logits, maxima_.data())) return false;
    const float top = std::ranges::max(maxima_);
    kernels_.sum_weights(logits, maxima_.data(), {top, 1, -kInfinity}, spare_.data());
    const auto log_sum = float(std::log(std::accumulate(spare_.begin(), spare_.end(), 0.0)));

    const float bound = Bound(std::ssize(tokens));
    candidates_.clear();
    for (int64_t run = 0; run < std::ssize(maxima_); ++run) {
      if (maxima_[run] < bound) continue;
      const Range own = Range{0, std::ssize(logits)}.From(run * kLogitRun, kLogitRun);
      for (int64_t token = own.begin; token < own.end; ++token) {
        if (logits[token] >= bound && !std::ranges::binary_search(forbidden_, token))
          candidates_.push_back(token);
      }
    }
    if (candidates_.size() < tokens.size()) return false;
    const auto logit_of = [&](int64_t token) { return logits[token]; };
    std::ranges::partial_sort_copy(candidates_, tokens, std::greater(), logit_of, logit_of);
    std::ranges::transform(tokens, scores.begin(),
                           [&](int64_t token) { return logits[token] - top - log_sum; });
    return true;
  }

 private:
  // At least k allowed logits reach it: the maxima of k runs with no forbidden token.
  float Bound(int64_t k) {
    if (k > std::ssize(maxima_)) return -kInfinity;
    spare_ = maxima_;
    for (const int64_t token : forbidden_) spare_[token / kLogitRun] = -kInfinity;
    std::ranges::nth_element(spare_, spare_.begin() + k - 1, std::greater());
    return spare_[k - 1];
  }

  const cpu::LogitKernels& kernels_ = cpu::TunedLogitKernels();
  std::span<const int64_t> forbidden_;
  std::vector<float> maxima_, spare_;
  std::vector<int64_t> candidates_;
};

bool BestTokens(nb::handle logits_array, std::vector<int64_t> forbidden, nb::handle scores_array,
                nb::handle tokens_array, int threads) {
  std::vector<nb::object> keep_alive;
  const auto rows_of = [&](nb::handle array, DType dtype) {
    Tensor view = ViewOf(array, keep_alive);
    Require(view.device == Device{} && view.dtype == dtype && view.ndim() == 2 &&
                view.shape[1] > 0 && (view.shape[1] == 1 || view.strides[1] == 1),
            "best_tokens: expected contiguous rows of ", dtype, " on the cpu, got ", view);
    return view;
  };
  const Tensor logits = rows_of(logits_array, DType::kFloat32),
               scores = rows_of(scores_array, DType::kFloat32),
               tokens = rows_of(tokens_array, DType::kInt64);
  Require(scores.shape == tokens.shape && scores.shape[0] == logits.shape[0],
          "best_tokens: scores and tokens must be alike, with a row for each of the logits'");
  const size_t vocabulary = logits.shape[1], k = tokens.shape[1];
  std::erase_if(forbidden,
                [&](int64_t token) { return !Range{0, logits.shape[1]}.contains(token); });
  std::ranges::sort(forbidden);

  std::atomic<bool> found_all = true;
  const nb::gil_scoped_release unlocked;
  Parallel(ThreadsFor(threads, double(logits.size())), [&](const Team& team) {
    Finder finder(logits.shape[1], forbidden);
    const Range mine = team.Share(logits.shape[0]);
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      if (!finder.Find({logits.pointer<float>(row), vocabulary}, {scores.pointer<float>(row), k},
                       {tokens.pointer<int64_t>(row), k}))
        found_all = false;
    }
  });
  return found_all;
}

}  // namespace

void BindBestTokens(nb::module_& module) {
  module.def("best_tokens", BestTokens, "logits"_a, "forbidden"_a, "scores"_a, "tokens"_a,
             "threads"_a,
             "Writes each row's likeliest allowed tokens, and their log-probabilities among all. "
             "False if a logit is not finite, or too few tokens are allowed.");
}

}  // namespace seqfuse::python
