// The loops around every microkernel: its choice, blocking, the split between threads and the
// epilogue.
#include <optional>

#include "cpu/targets.h"
#include "platform/caches.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/driver.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/exact_inputs-inl.h"
#include "cpu/matmul/microkernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// The rows that share one packing of the right operand. Their sums are revisited for each block of
// depth, so they should stay in the last-level cache.
constexpr int64_t kBlockRows = 16 * kWholeTiles;
// The most rows of a left operand that are packed together: 6 cache lines at each depth, if it is
// transposed.
constexpr int64_t kGroupRows = kWholeTiles;
// With kNarrowedRows, it takes 200 KB in int8.
constexpr int64_t kNarrowedDepth = 1024;

HWY_INLINE const Microkernel* Preferred(Layout layout) {
  for (const Microkernel* kernel : kMicrokernels) {
    if (kernel->layout == layout && Has(kernel->needs)) return kernel;
  }
  return &kFloat32Fma;
}

// The format of its left operand.
HWY_INLINE Layout Activations(const Microkernel& kernel) {
  return TraitsOf(kernel.layout).activations;
}

HWY_INLINE void SetUp(const Microkernel& kernel) {
  if (kernel.set_up != nullptr) kernel.set_up();
}

void ZeroUnlessAdding(const Product& product) {
  for (int64_t row = 0; !product.add && row < product.out.rows; ++row) {
    FillRow(product.out.At(row), product.out.columns);
  }
}

HWY_INLINE Matrix RightIn(float* scratch, const Microkernel& kernel, const Matrix& right) {
  Matrix panels = Matrix::Panels(scratch, right.rows, right.columns,
                                 HoldsWords(kernel.layout) ? DType::kInt32 : DType::kFloat32,
                                 {.layout = kernel.layout});
  panels.too_narrow = right.too_narrow;
  return panels;
}

// It keeps the operand's order.
HWY_INLINE Matrix PackedLeft(const Microkernel& kernel, const Product& product, float* scratch) {
  const Matrix& left = product.left;
  const int64_t depth = PanelLines(Activations(kernel), left.columns);
  Matrix packed = left.column_stride == 1 ? ScratchMatrix(scratch, left.rows, depth)
                                          : ScratchMatrix(scratch, depth, left.rows).Transposed();
  packed.narrowed_to = Activations(kernel);
  kernel.pack_left(left, product.right, packed);
  return packed;
}

HWY_INLINE bool IsReadyFor(const Microkernel& kernel, const Matrix& right) {
  return HoldsWords(kernel.layout) ? right.format.layout == kernel.layout
                                   : IsInFloat32Panels(right);
}

// One run of depth, with a right operand that is ready. If the left one is to be packed, `meets` is
// the right one as it was given.
HWY_INLINE void MultiplyRun(const Microkernel& kernel, const Product& run, const Matrix* meets,
                            float* scratch, RowsFinished finished) {
  if (meets == nullptr) return kernel.multiply(run, finished);
  const Range all = {0, run.out.rows};
  for (int64_t first = 0; first < all.end; first += kGroupRows) {
    Product group = Block(run, all.From(first, kGroupRows), {0, run.out.columns});
    group.left = PackedLeft(kernel, {group.left, *meets}, scratch);
    const auto shifted = [&](Range rows) { finished(rows + first); };
    kernel.multiply(group, finished ? RowsFinished(shifted) : RowsFinished());
  }
}

void MultiplyTall(const Microkernel& kernel, const Product& product, float* left_scratch,
                  float* right_scratch, RowsFinished finished) {
  // A strip of a transposed left operand takes a cache line from each of kDepthBlock rows. Unless
  // they are an odd number of lines apart they share a few sets of the cache, so we bring them
  // close.
  const int64_t step = product.left.column_stride;
  const bool packs_left =
      HoldsWords(kernel.layout) ? !product.left.narrowed() : step > 1 && step % 32 != 16;
  const auto length = int64_t(TraitsOf(kernel.layout).run);
  for (int64_t depth = 0; depth < product.right.rows; depth += length) {
    Product run = DepthBlock(product, depth, length);
    const Matrix given = run.right;
    if (!IsReadyFor(kernel, given)) {
      run.right = RightIn(right_scratch, kernel, given);
      kernel.pack_right(given, run.right);
    }
    const bool last = depth + length >= product.right.rows;
    MultiplyRun(kernel, run, packs_left ? &given : nullptr, left_scratch,
                last ? finished : RowsFinished());
  }
}

// For a slice of a packed weight that starts within a panel. That panel is multiplied whole, into a
// buffer, and the slice's part is kept.
HWY_NOINLINE void SplitAtPanelEdge(const Multiplier& multiply, const Team& team,
                                   const Product& product, Epilogue epilogue) {
  Matrix panels = product.right;
  const int64_t lane = std::exchange(panels.format.first_lane, 0);
  const int64_t edge = std::min(kPanelWidth - lane, panels.columns);
  const Range mine = team.Share(product.out.rows);
  for (int64_t first = mine.begin; first < mine.end; first += kGroupRows) {
    const Range rows = mine.From(first, kGroupRows);
    float sums[kGroupRows][kPanelWidth] = {};
    for (int64_t row = 0; product.add && row < rows.size(); ++row)
      CopyRow(product.out.At(first + row), sums[row] + lane, edge);
    multiply(team.thread(), {product.left.Rows(rows), panels.Columns({0, kPanelWidth}),
                             Matrix{sums, rows.size(), kPanelWidth, kPanelWidth}, product.add});
    for (int64_t row = 0; row < rows.size(); ++row)
      CopyRow(sums[row] + lane, product.out.At(first + row), edge);
    if (epilogue) epilogue(rows, {0, edge});
  }
  const Range after = {edge, panels.columns};
  if (after.empty()) return;
  multiply(team,
           {product.left, panels.Columns(after + lane), product.out.Columns(after), product.add},
           [&](Range rows, Range columns) {
             if (epilogue) epilogue(rows, columns + edge);
           });
}

Product Upright(const Product& product) {
  if (product.out.column_stride == 1) return product;
  return {product.right.Transposed(), product.left.Transposed(), product.out.Transposed(),
          product.add, product.exact};
}

// Into how many bands of rows a team cuts a product; each band is then cut into columns.
int ChooseRowBands(int members, int64_t rows, int64_t columns, int64_t left_cost) {
  // Reading a column of the right operand costs as much as this many rows of arithmetic.
  const int64_t right_cost = 12;
  int best = 1;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int bands = 1; bands <= members; ++bands) {
    if (members % bands != 0) continue;
    const int64_t width = RoundUp(DivideUp(columns, members / bands), kPanelWidth);
    const int64_t cost = (DivideUp(rows, bands) + right_cost) * (width + left_cost);
    if (cost < least) least = cost, best = bands;
  }
  return best;
}

}  // namespace

Multiplier::Multiplier(Context& context, bool may_round)
    : kernel_(may_round ? Preferred(Layout::kPairs) : &kFloat32Fma),
      narrow_kernel_(context.precision() == Precision::kExact ? kernel_ : &kFloat32Fma),
      weights_cached_(context.weights_cached),
      column_block_(RoundDown(
          std::clamp<int64_t>(Caches().second_level / 2 / (4 * kDepthBlock), 128, kMostColumns),
          4 * kPanelWidth)),
      right_(context.Private<float>(kDepthBlock, column_block_)),
      left_(rounds() || context.precision() > Precision::kBFloat16
                ? context.Private<float>(kNarrowedRows, Pitch(NarrowWidth(kNarrowedDepth)))
                : context.Private<float>(kDepthBlock, Pitch(kGroupRows))) {
  for (const FormatTraits& traits : kFormatTraits) {
    const bool has_own = !traits.widens && context.precision() >= traits.precision;
    const Microkernel* kernel = has_own ? Preferred(traits.activations) : kernel_;
    kernels_[static_cast<size_t>(traits.layout)] = kernel;
    tile_rows_ = std::max(tile_rows_, kernel->tile.rows);
  }
}

HWY_INLINE const Microkernel& Multiplier::KernelFor(const Matrix& right) const {
  return right.too_narrow ? *narrow_kernel_ : *kernels_[static_cast<size_t>(right.format.layout)];
}

bool Multiplier::Reads(DType dtype, const Matrix& right) const {
  return dtype == DType::kFloat32 || (dtype == DType::kBFloat16 && KernelFor(right).packs_bfloat16);
}

void Multiplier::InBlocks(int thread, const Microkernel& kernel, const Product& product,
                          Epilogue epilogue) const {
  const Range all_rows = {0, product.out.rows};
  const Range all_columns = {0, product.out.columns};
  const int64_t depth = product.right.rows;
  const bool ready = product.right.holds_words() && product.left.narrowed();
  const bool may_be_short = HoldsWords(kernel.layout) ? ready : !product.right.holds_words();
  // A few rows pair a few columns at a time, to their full depth, so that those are read in long
  // runs and used from the first-level cache.
  const bool pairs_for_few = product.left.narrowed() && !ready && all_rows.end <= kShortRows &&
                             (product.right.packed() || product.right.column_stride != 1);
  const int64_t width = pairs_for_few ? kernel.tile.columns : column_block_;
  // A decoding step has a hundred such products, and copying the operands would stall each one.
  if (may_be_short && depth > 0 && Range{1, kShortRows + 1}.contains(all_rows.end) &&
      Range{1, width + 1}.contains(all_columns.end)) {
    ready ? kernel.multiply_short(InWords(product), right_[thread])
          : kernel.multiply_short(product, right_[thread]);
    if (epilogue) epilogue(all_rows, all_columns);
    return;
  }
  for (int64_t row = 0; row < all_rows.end; row += kBlockRows) {
    const Range rows = all_rows.From(row, kBlockRows);
    for (int64_t column = 0; column < all_columns.end; column += width) {
      const Range columns = all_columns.From(column, width);
      const Product block = Block(product, rows, columns);
      const auto finished = [&](Range strip) {
        if (epilogue) epilogue(strip + row, columns);
      };
      if (depth > 0 && (rows.size() > kShortRows || !may_be_short)) {
        MultiplyTall(kernel, block, left_[thread], right_[thread], finished);
      } else {
        depth > 0 ? kernel.multiply_short(InWords(block), right_[thread]) : ZeroUnlessAdding(block);
        finished({0, rows.size()});
      }
    }
  }
}

void Multiplier::NarrowingFirst(int thread, const Microkernel& kernel, const Product& product,
                                Epilogue epilogue) const {
  const Range all = {0, product.out.rows};
  for (int64_t i = 0, blocks = DivideUp(all.end, kNarrowedRows); i < blocks; ++i) {
    const Range rows = blocks == 1 ? all : all.Part(i, blocks, kernel.tile.rows);
    const Product block = Block(product, rows, {0, product.out.columns});
    const auto shifted = [&](Range some, Range columns) { epilogue(some + rows.begin, columns); };
    for (int64_t depth = 0; depth < product.right.rows; depth += kNarrowedDepth) {
      Product part = DepthBlock(block, depth, kNarrowedDepth);
      part.left = PackedLeft(kernel, part, left_[thread]);
      const bool last = depth + kNarrowedDepth >= product.right.rows;
      InBlocks(thread, kernel, part, last && epilogue ? Epilogue(shifted) : Epilogue());
    }
  }
}

// All but the terms of exact inputs.
HWY_INLINE void Multiplier::Rounded(int thread, const Microkernel& kernel, const Product& product,
                                    Epilogue epilogue) const {
  const bool is_short = product.out.rows <= kShortRows;
  if (HoldsWords(kernel.layout) && (product.right.holds_words() || is_short) &&
      !product.left.narrowed() && product.left.column_stride == 1 && product.right.rows > 0) {
    NarrowingFirst(thread, kernel, product, epilogue);
  } else {
    InBlocks(thread, kernel, product, epilogue);
  }
}

void Multiplier::operator()(int thread, const Product& given, Epilogue epilogue) const {
  std::optional<Product> turned;
  const Product& product = given.out.column_stride == 1 ? given : turned.emplace(Upright(given));
  const Microkernel& kernel = given.exact ? kFloat32Fma : KernelFor(product.right);
  SetUp(kernel);
  const int64_t depth = product.right.rows;
  int64_t exact = NextRunWithExactInputs(product.right, 0);
  if (exact == depth) return Rounded(thread, kernel, product, epilogue);
  for (int64_t first = 0; first < depth; first = exact) {
    const bool has_exact = first == exact;
    if (has_exact) {
      AddExactInputs(product, first);
      exact = NextRunWithExactInputs(product.right, first + kInt8Run);
    }
    Product part = DepthBlock(product, first, exact - first);
    part.add |= has_exact;
    Rounded(thread, kernel, part, exact == depth ? epilogue : Epilogue());
  }
}

void Multiplier::operator()(const Team& team, const Product& given, Epilogue epilogue) const {
  if (given.right.format.first_lane > 0) return SplitAtPanelEdge(*this, team, given, epilogue);
  if (team.size() == 1) return (*this)(team.thread(), given, epilogue);
  const Product product = Upright(given);
  const int64_t left_cost =
      (product.left.narrowed() ? kFloat32Fma : KernelFor(product.right)).left_cost;
  const int bands =
      KeepsRows(team, product.out.rows)
          ? team.size()
          : ChooseRowBands(team.size(), product.out.rows, product.out.columns, left_cost);
  const int across = team.size() / bands;
  const Range rows = Range{0, product.out.rows}.Part(team.index() / across, bands);
  const Range columns =
      Range{0, product.out.columns}.Part(team.index() % across, across, kPanelWidth);
  (*this)(team.thread(), Block(product, rows, columns), [&](Range in_rows, Range in_columns) {
    if (epilogue) epilogue(in_rows + rows.begin, in_columns + columns.begin);
  });
}

Matrix Multiplier::NarrowedIn(const Matrix& room, const Matrix& left, const Matrix& right) const {
  const Microkernel& kernel = KernelFor(right);
  if (!HoldsWords(kernel.layout)) return left;
  Matrix narrowed = room.Block({0, left.rows}, {0, PanelLines(Activations(kernel), left.columns)});
  narrowed.narrowed_to = Activations(kernel);
  return narrowed;
}

void Multiplier::Narrow(const Matrix& left, const Matrix& right, const Matrix& narrowed) const {
  if (!narrowed.narrowed()) return;
  KernelFor(right).pack_left(left, right, narrowed);
  KeepExactInputs(left, right, narrowed);
}

bool Multiplier::NarrowsAlike(const Matrix& one, const Matrix& other) const {
  return &KernelFor(one) == &KernelFor(other) && (!one.balanced() || QuantizesAlike(one, other));
}

bool Multiplier::GainsFromPacking(const Matrix& right, int64_t rows) const {
  if (right.format.first_lane > 0 || right.balanced()) return false;
  if (right.holds_words()) return KernelFor(right).layout != right.format.layout;
  if (!right.packed() || &KernelFor(right) != &kFloat32Fma) return true;
  return right.dtype != DType::kFloat32 && rows > kShortRows;  // Each would widen it again.
}

Matrix Multiplier::PackedIn(float* scratch, const Matrix& right) const {
  return RightIn(scratch, KernelFor(right), right);
}

void Multiplier::Pack(const Matrix& right, const Matrix& packed) const {
  KernelFor(right).pack_right(right, packed);
}

bool Multiplier::IsOneFloat32Run(const Matrix& right) const {
  return &KernelFor(right) == &kFloat32Fma && IsInFloat32Panels(right) &&
         right.format.first_lane == 0 && right.rows <= kDepthBlock;
}

void Multiplier::InCache(int thread, const Product& product) const {
  const bool pairs = product.right.holds_words();
  const Microkernel& kernel = pairs ? *kernel_ : kFloat32Fma;
  SetUp(kernel);
  if (!pairs && product.right.rows <= kDepthBlock) return kernel.multiply(product, {});
  if (product.right.rows <= kDepthBlock && product.left.rows <= kGroupRows) {
    const Matrix left = PackedLeft(kernel, product, left_[thread]);
    return kernel.multiply({left, product.right, product.out, product.add}, {});
  }
  for (int64_t depth = 0; depth < product.right.rows; depth += kDepthBlock) {
    const Product run = DepthBlock(product, depth);
    MultiplyRun(kernel, run, pairs ? &run.right : nullptr, left_[thread], {});
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
