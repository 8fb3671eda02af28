// The matrix product that every CPU operator is built on.
//
// Each element is summed in order of depth, in runs of kDepthBlock that are then added in order.
// So its bits depend on nothing else: not on its neighbours, the tiling, the packing or the
// threads.
#if defined(SEQFUSE_CPU_MATMUL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SEQFUSE_CPU_MATMUL_INL_H_
#undef SEQFUSE_CPU_MATMUL_INL_H_
#else
#define SEQFUSE_CPU_MATMUL_INL_H_
#endif

#include "cpu/matmul/matrix.h"
#include "cpu/simd/simd-inl.h"
#include "plan/implementation.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {

// A strip of the left operand, kTileRows x kDepthBlock (6 KB), stays in the first-level cache while
// a block of the right one, kDepthBlock deep, fills half of the second and streams from there.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kDepthBlock = 256;
inline constexpr int64_t kMostColumns = 512;  // Of that block, and so of what an epilogue is given.
// Up to this many rows, the right operand is read where it lies, in whatever order and dtype.
inline constexpr int64_t kFewRows = 4;
// Up to this many, so is a packed one of any dtype. On x86 they are eight strips.
inline constexpr int64_t kShortRows = 6 * kLanes;

// Scratch for a matrix with a comfortable pitch.
inline Matrix ScratchMatrix(float* data, int64_t rows, int64_t columns) {
  return {data, rows, columns, Pitch(columns)};
}
inline Matrix SharedMatrix(Context& context, int64_t rows, int64_t columns) {
  return ScratchMatrix(context.Shared<float>(rows, Pitch(columns)), rows, columns);
}

// A scratch matrix for each thread.
class PrivateMatrix {
 public:
  PrivateMatrix(Context& context, int64_t rows, int64_t columns)
      : data_(context.Private<float>(rows, Pitch(columns))), rows_(rows), columns_(columns) {}
  Matrix operator[](int thread) const { return ScratchMatrix(data_[thread], rows_, columns_); }

 private:
  PerThread<float> data_;
  int64_t rows_, columns_;
};

// Copies a right operand into float32 panels, which take RoundUp(columns, kPanelWidth) x rows.
void Pack(const Matrix& source, const Matrix& panels);
// The same, with the panels shared out among a team.
void Pack(const Team& team, const Matrix& source, const Matrix& panels);

// A product whose right operand is in float32 panels, and whose `out` is not transposed.
void MultiplyPanels(const Product& product);

// sums = the sum of the matrix's rows, or sums += that. Does nothing if `sums` is null.
void SumRows(const Team& team, const Matrix& matrix, float* sums, bool add = false);

// Holds the scratch in which products pack their operands.
class Multiplier {
 public:
  explicit Multiplier(Context& context);

  // On one thread.
  void operator()(int thread, const Product& product, Epilogue epilogue = {}) const;
  // Each member takes a block of `out`; products of one shape are cut alike. There is no barrier.
  void operator()(const Team& team, const Product& product, Epilogue epilogue = {}) const;

 private:
  bool may_pair_;
  int64_t column_block_;
  PerThread<float> right_;
  PerThread<float> left_;
};

// About how long a product takes on one thread.
constexpr double ProductCycles(int64_t rows, int64_t depth, int64_t columns) {
  // Two multiply-adds a cycle, but reading the right operand takes as long as four rows do.
  return double(rows + 4) * double(depth) * double(columns) / (2 * kLanes);
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
