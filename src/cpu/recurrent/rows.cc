#include "cpu/recurrent/rows.h"

namespace seqfuse::cpu {

SavedState::SavedState(Context& context, const Tensor& given) : given_(given) {
  if (!given) return;
  rows_.first = given.pointer<float>();
  int64_t inside = 1;  // The rows that the axes after this one span.
  for (int axis = 2; axis >= 0; inside *= given.shape[axis--]) {
    if (given.shape[axis] == 1) continue;
    if (inside == 1) rows_.stride = given.strides[axis];
    copied_ |= given.strides[axis] != inside * rows_.stride;
  }
  if (copied_) rows_ = {context.Shared<float>(given.size()), given.shape[3]};
}

void SavedState::CopyIn(int threads) const {
  if (copied_) CopyView(given_, Copy(), threads);
}

void SavedState::CopyOut(int threads) const {
  if (copied_) CopyView(Copy(), given_, threads);
}

}  // namespace seqfuse::cpu
