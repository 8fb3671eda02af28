#include "base/overlap.h"

#include <numeric>

#include "base/arithmetic.h"
#include "base/weight_format.h"

namespace seqfuse::detail {
namespace {

// The sums of `step` x (a count from 0 to `most`), over some terms.
class Sums {
 public:
  void Add(int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    int place = 0;
    while (place < count_ && terms_[place].step > step) ++place;
    if (place == count_ || terms_[place].step != step) {
      for (int i = count_++; i > place; --i) terms_[i] = terms_[i - 1];
      terms_[place] = {step, 0};
    }
    terms_[place].most += most;
    reach_ += step * most;
  }

  bool AnyWithin(Range target) { return Search(0, reach_, target); }

 private:
  struct Term {
    int64_t step, most;
  };

  // Tries each count of term `first` that leaves the later terms a chance. `reach` is the largest
  // sum of the terms from `first` on.
  bool Search(int first, int64_t reach, Range target) {
    target = Intersect(target, {0, reach + 1});
    if (target.empty()) return false;
    if (first == count_ || --tries_left_ < 0) return true;
    // The larger terms add up to a multiple of their divisor, and the others must bridge the rest.
    int64_t divisor = 0;
    for (int64_t i = first, bridge = reach; i < count_; ++i) {
      divisor = std::gcd(divisor, terms_[i].step);
      bridge -= terms_[i].step * terms_[i].most;
      if (RoundDown(target.end - 1, divisor) + bridge < target.begin) return false;
    }
    const auto [step, most] = terms_[first];
    const int64_t rest = reach - step * most;
    for (int64_t taken = std::min(most, (target.end - 1) / step);
         taken >= 0 && taken * step + rest >= target.begin; --taken) {
      if (Search(first + 1, rest, target - taken * step) || --tries_left_ < 0) return true;
    }
    return false;
  }

  std::array<Term, size_t{2} * Shape::kMaxDims> terms_;  // The largest step first.
  int count_ = 0;
  int64_t reach_ = 0;
  int tries_left_ = 1 << 15;
};

// Adds a term for each axis. Returns the addresses from the view's lowest element to its highest.
Range AddAxes(const Tensor& view, Sums& sums) {
  const int64_t element = SizeOf(view.dtype);
  Range span = Range() + reinterpret_cast<intptr_t>(view.data);
  const auto add = [&](int64_t extent, int64_t stride) {
    if (extent == 1) return;
    sums.Add(std::abs(stride) * element, extent - 1);
    (stride < 0 ? span.begin : span.end) += (extent - 1) * stride * element;
  };
  if (view.format.packed()) {
    add(DivideUp(PackedBytes(view), element), 1);
  } else {
    for (int axis = 0; axis < view.ndim(); ++axis) add(view.shape[axis], view.strides[axis]);
  }
  return span;
}

}  // namespace

bool StridesOverflow(const Tensor& view) {
  for (int axis = 0; axis < view.ndim(); ++axis) {
    if (view.shape[axis] <= 1) continue;
    const int64_t limit = kMaxElements / view.shape[axis];
    if (view.strides[axis] < -limit || view.strides[axis] > limit) return true;
  }
  return false;
}

// Count a's elements up from its lowest and b's down from its highest. Two of them meet if the two
// offsets add up to the distance between those ends, give or take the elements' sizes.
bool SharesMemory(const Tensor& a, const Tensor& b) {
  if (a.size() == 0 || b.size() == 0) return false;
  Sums offsets;
  const int64_t lowest = AddAxes(a, offsets).begin;
  const int64_t highest = AddAxes(b, offsets).end;
  return offsets.AnyWithin(Range{1 - SizeOf(a.dtype), SizeOf(b.dtype)} + (highest - lowest));
}

}  // namespace seqfuse::detail
