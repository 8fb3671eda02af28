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

// The floats that a right operand takes in panels.
inline int64_t PanelFloats(int64_t rows, int64_t columns) {
  return rows * RoundUp(columns, kPanelWidth);
}
// Copies a right operand into float32 panels.
void Pack(const Matrix& source, const Matrix& panels);
// The same, with the panels shared out among a team.
void Pack(const Team& team, const Matrix& source, const Matrix& panels);

inline bool IsInFloat32Panels(const Matrix& right) {
  return right.packed() && right.dtype == DType::kFloat32;
}
// Whether many products, of at most `rows` rows each, gain from one Pack() of their right operand.
// A packed one does only if it is 16-bit and each of them would widen it again.
inline bool GainsFromPacking(const Matrix& right, int64_t rows) {
  return !right.packed() || (right.dtype != DType::kFloat32 && rows > kShortRows);
}

// sums = the sum of the matrix's rows, or sums += that. Does nothing if `sums` is null.
void SumRows(const Team& team, const Matrix& matrix, float* sums, bool add = false);

struct Microkernel;

// The driver. It chooses microkernels for the plan's precision, and holds the scratch in which they
// pack their operands.
class Multiplier {
 public:
  explicit Multiplier(Context& context);

  // On one thread.
  void operator()(int thread, const Product& product, Epilogue epilogue = {}) const;
  // Each member takes a block of `out`; products of one shape are cut alike. There is no barrier.
  // This one also takes a weight from SliceOutputs().
  void operator()(const Team& team, const Product& product, Epilogue epilogue = {}) const;

  // For a caller that cuts its own blocks and reuses their right operands, as attention does.
  // Packed() needs PanelFloats() of scratch. InCache() takes its result, or a part of that, and
  // an `out` that is not transposed.
  Matrix Packed(const Matrix& right, float* scratch) const;
  void InCache(const Product& product) const;

 private:
  const Microkernel* kernel_;
  const Microkernel* as_given_kernel_;  // For operands that hold only values of the caller's dtype.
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
