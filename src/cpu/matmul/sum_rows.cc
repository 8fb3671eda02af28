// A bias's gradient: the product with a row of ones, summed in a tree.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/sum_rows.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kSummedColumns = 512;

// Adds up eight rows at a time, then eight such sums, and so on. One running sum over hundreds of
// rows would have more than twice the error.
void AddRowsInTree(const Matrix matrix, float* total) {
  constexpr int64_t kBranches = 8;
  if (matrix.rows <= kBranches) {
    ForEachVector(matrix.columns, [=, top = matrix.At(0)](auto at) {
      Vec sum = Zero();
      for (int64_t row = 0; row < matrix.rows; ++row) sum += at.Load(top + row * matrix.row_stride);
      at.Store(total, at.Load(total) + sum);
    });
    return;
  }
  int64_t branch = kBranches;
  while (branch * kBranches < matrix.rows) branch *= kBranches;
  float sum[kSummedColumns];
  FillRow(sum, matrix.columns);
  for (int64_t first = 0; first < matrix.rows; first += branch) {
    AddRowsInTree(matrix.Rows(Range{0, matrix.rows}.From(first, branch)), sum);
  }
  AddRow(sum, total, matrix.columns);
}

}  // namespace

void SumRows(const Team& team, const Matrix& matrix, float* sums, bool add) {
  if (sums == nullptr) return;
  const Range mine = team.Share(matrix.columns, kPanelWidth);
  for (int64_t first = mine.begin; first < mine.end; first += kSummedColumns) {
    const Range columns = mine.From(first, kSummedColumns);
    if (!add) FillRow(sums + first, columns.size());
    AddRowsInTree(matrix.Columns(columns), sums + first);
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
