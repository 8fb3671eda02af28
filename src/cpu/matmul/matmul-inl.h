// The matrix product that every CPU operator is built on.
//
// Each element is summed in order of depth, in runs of its format's length that are then
// added in order. So at one precision its bits depend on nothing else: not on its neighbours, the
// tiling, the packing or the threads.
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

// So many rows are whole tiles of any microkernel. Blocks whose size is fixed are multiples of it.
inline constexpr int64_t kWholeTiles = 96;
// A strip of the left operand, one tile's rows by kDepthBlock (6 KB), stays in the first-level
// cache while a block of the right one, kDepthBlock deep, fills half of the second and streams from
// there.
inline constexpr int64_t kDepthBlock = TraitsOf(Layout::kPanels).run;
inline constexpr int64_t kMostColumns = 512;  // Of that block, and so of what an epilogue is given.
// Up to this many rows, the right operand is read where it lies, in whatever order and dtype.
inline constexpr int64_t kFewRows = 4;
// Up to this many, so is a packed one of any dtype. On x86 they are eight strips.
inline constexpr int64_t kShortRows = 6 * kLanes;
// Against a weight that is packed in words, this many are narrowed at once, for all the columns.
// Each byte of the weight that is fetched then serves 192 multiply-adds.
inline constexpr int64_t kNarrowedRows = 2 * kWholeTiles;

// For a row that is about to be written, and that another core may have read: asks for its cache
// lines now, so that the stores do not each wait for that core in turn.
HWY_INLINE void ClaimRow(const float* row, int64_t size) {
  for (int64_t i = 0; i < size; i += 16) {
#if HWY_ARCH_X86  // Without a flag, the builtin would only ask to read.
    asm volatile("prefetchw (%0)" : : "r"(row + i));
#else
    __builtin_prefetch(row + i, 1);
#endif
  }
}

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
// Copies a right operand, but for an int8 one, into float32 panels.
void Pack(const Matrix& source, const Matrix& panels);
// Zeroes one step of depth in panels of floats or of pairs.
void ZeroStep(const Matrix& panels, int64_t row);

inline bool IsInFloat32Panels(const Matrix& right) {
  return right.packed() && right.dtype == DType::kFloat32;
}

// The most words that a narrowed row of this depth takes, at any precision.
constexpr int64_t NarrowWidth(int64_t depth) {
  int64_t words = 0;
  for (const FormatTraits& traits : kFormatTraits) {
    if (traits.activations == Layout::kStrided) continue;
    words = std::max(
        words, PanelLines(traits.activations, depth) + (traits.balanced ? kMostExactInputs : 0));
  }
  return words;
}

// sums = the sum of the matrix's rows, or sums += that. Does nothing if `sums` is null.
void SumRows(const Team& team, const Matrix& matrix, float* sums, bool add = false);

struct Microkernel;
extern const Microkernel kFloat32Fma;

// The driver. It chooses each product's microkernel, and holds the scratch in which that packs its
// operands. A weight that is packed in int8 or int4 is multiplied in int8. Any other product is in
// bfloat16 if the multiplier rounds and the CPU gains by that, and in float32 otherwise. A weight
// that is too narrow to round is not rounded for the sake of the call's other weights.
class Multiplier {
 public:
  explicit Multiplier(Context& context) : Multiplier(context, context.allows_bfloat16()) {}
  Multiplier(Context& context, bool may_round);

  bool rounds() const { return kernel_ != &kFloat32Fma; }
  // Of the tallest tile that it may use. An epilogue gets about so many rows at a time.
  int64_t tile_rows() const { return tile_rows_; }

  // Whether a left operand of this dtype, stored by rows, may meet `right`.
  bool Reads(DType dtype, const Matrix& right) const;

  // Whether each member should keep to its own rows however few they are. Reading all of a cached
  // weight then costs less than handing the results to another core.
  bool KeepsRows(const Team& team, int64_t rows) const {
    return weights_cached_ && rows >= tile_rows_ * team.size();
  }

  // Whether a team cuts two products of one shape alike, if both left operands are narrowed or
  // neither is.
  static bool CutsAlike(const Matrix& one, const Matrix& other) {
    return one.format == other.format;
  }

  // On one thread.
  void operator()(int thread, const Product& product, Epilogue epilogue = {}) const;
  // Each member takes a block of `out`. There is no barrier.
  // This one also takes a weight from SliceOutputs().
  void operator()(const Team& team, const Product& product, Epilogue epilogue = {}) const;

  // For a caller that narrows rows of a left operand as it produces them, while they are in cache.
  // NarrowedIn() shapes the result in `room`, which is NarrowWidth() wide. It gives `left` itself
  // if the product with `right` takes floats, and then Narrow() does nothing.
  Matrix NarrowedIn(const Matrix& room, const Matrix& left, const Matrix& right) const;
  void Narrow(const Matrix& left, const Matrix& right, const Matrix& narrowed) const;
  // Whether what was narrowed for one right operand serves the other.
  bool NarrowsAlike(const Matrix& one, const Matrix& other) const;

  // For a caller that packs a right operand once for many products, of at most `rows` rows each.
  // PackedIn() shapes the result in PanelFloats() of scratch, and Pack() fills some columns of it.
  bool GainsFromPacking(const Matrix& right, int64_t rows) const;
  Matrix PackedIn(float* scratch, const Matrix& right) const;
  void Pack(const Matrix& right, const Matrix& packed) const;

  // For a caller that cuts its own blocks, as attention does. The right operand is in panels of
  // floats or pairs, which decide the precision, and `out` is not transposed.
  void InCache(int thread, const Product& product) const;
  // Whether that multiplies by this right operand as operator() would, and in one float32 run.
  bool IsOneFloat32Run(const Matrix& right) const;

 private:
  const Microkernel& KernelFor(const Matrix& right) const;
  void Rounded(int thread, const Microkernel& kernel, const Product& product,
               Epilogue epilogue) const;
  void InBlocks(int thread, const Microkernel& kernel, const Product& product,
                Epilogue epilogue) const;
  void NarrowingFirst(int thread, const Microkernel& kernel, const Product& product,
                      Epilogue epilogue) const;

  const Microkernel *kernel_, *narrow_kernel_;
  std::array<const Microkernel*, kFormatTraits.size()> kernels_;  // For a right operand's layout.
  int64_t tile_rows_ = 0;
  bool weights_cached_;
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
