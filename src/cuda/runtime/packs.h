// The shapes of kernel that walk a matrix a pack at a time.
#pragma once

#include "base/dropout.h"
#include "cuda/runtime/view.h"

namespace seqfuse::cuda {

// Four neighbouring threads cover one group of a dropout mask. They stay together to the end of the
// group, even past the end of the row.
inline constexpr int kQuad = 4;
constexpr int64_t WholeGroups(int64_t width) { return RoundUp(width, Dropout::kGroupColumns); }

SEQFUSE_COLD uint32_t KeptBitsAlone(Dropout dropout, MaskRow at, int64_t column) {
  uint32_t bits = 0;
  SEQFUSE_ROLLED
  for (int i = 0; i < Pack::kSize; ++i) bits |= uint32_t{dropout.Factor(at, column + i) != 0} << i;
  return bits;
}

// A bit for each element of a pack that dropout keeps. Each thread of the quad makes one Philox
// call for all four.
SEQFUSE_DEVICE uint32_t KeptInPack(const Dropout& dropout, MaskRow at, int64_t column) {
  if (dropout.threshold == 0) return 0xFF;
  if (dropout.first_column % Dropout::kGroupColumns != 0)
    return KeptBitsAlone(dropout.Keyed(), at, column);
  const int place = Lane() % kQuad;
  const uint32_t quad = 0xFU << (Lane() - place);
  uint32_t bits = dropout.Keyed().KeptBits(at, (dropout.first_column + column) >> 3) << (2 * place);
  bits |= FromPartner(bits, 1, quad);
  bits |= FromPartner(bits, 2, quad);
  return bits >> (Pack::kSize * place) & 0xFF;
}

// What dropout multiplies a pack by.
SEQFUSE_DEVICE Pack DropoutFactors(const Dropout& dropout, uint32_t kept_bits) {
  const auto kept = static_cast<float>(dropout.kept);
  return PackOf([&](int i) { return (kept_bits >> i & 1) != 0 ? kept : 0.0f; });
}
SEQFUSE_DEVICE Pack DropoutFactors(const Dropout& dropout, MaskRow at, int64_t column) {
  if (dropout.threshold == 0) return Splat(static_cast<float>(dropout.kept));
  return DropoutFactors(dropout, KeptInPack(dropout, at, column));
}

// How blocks tile a matrix: each is 2^shift packs wide, and as tall as its threads then allow.
struct PackGrid {
  PackGrid(int64_t rows, int64_t width, int most_lanes = kBlock)
      : rows(rows), columns(WholeGroups(width)) {
    const int64_t packs = columns / Pack::kSize;
    const auto widens = [&] {
      return (lanes() < kWarp && packs % (2 * lanes()) == 0) ||
             (rows < height() && lanes() < packs);
    };
    while (lanes() < most_lanes && widens()) ++shift;
    across = DivideUp(packs, lanes());
  }

  constexpr int lanes() const { return 1 << shift; }
  constexpr int height() const { return kBlock >> shift; }
  SEQFUSE_DEVICE int64_t Row(int64_t band) const { return band * height() + (Thread() >> shift); }
  SEQFUSE_DEVICE int64_t Column(int64_t tile) const {
    return ((tile << shift) + (Thread() & (lanes() - 1))) * Pack::kSize;
  }

  int64_t rows, columns;
  int64_t across = 0;
  int shift = 2;
};

template <class Body>
struct PackKernel {
  PackGrid grid;
  Body body;

  SEQFUSE_DEVICE void operator()(int64_t block) const {
    const int64_t band = block / grid.across;
    const int64_t row = grid.Row(band), column = grid.Column(block - band * grid.across);
    if (row < grid.rows && column < grid.columns) body(row, column);
  }
};

// Runs body(row, column) for each pack, in whole quads.
template <class Body>
void ForEachPack(Queue queue, int64_t rows, int64_t width, const Body& body) {
  const PackGrid grid(rows, width);
  Launch<kBlock, 4>(queue, grid.across * DivideUp(rows, grid.height()),
                    PackKernel<Body>{grid, body});
}

template <class Body>
struct ColumnSumKernel {
  PackGrid grid;
  int64_t bands;
  View sums;  // [bands, width]
  Body body;

  SEQFUSE_DEVICE void operator()(int64_t block) const {
    const int64_t band = block / grid.across, column = grid.Column(block - band * grid.across);
    Pack sum = {};
    SEQFUSE_ROLLED
    for (int64_t row = grid.Row(band); row < grid.rows; row += bands * grid.height()) {
      if (column < grid.columns) sum = sum + body(row, column);
    }
    if (!sums) return;
    Pack* of_thread = reinterpret_cast<Pack*>(SharedMemory()) + Thread();
    for (int half = kBlock / 2; half >= grid.lanes(); half /= 2) {
      if (half <= Thread() && Thread() < 2 * half) *of_thread = sum;
      SyncBlock();
      if (Thread() < half) sum = sum + of_thread[half];
    }
    if (Thread() < grid.lanes()) sums.Store(sum, band, column);
  }
};

// total = the sum of a few rows. Either may be left out.
void SumPartials(Queue queue, const Tensor& partials, const Tensor& total);

// Like ForEachPack(), but the packs that `body` returns are summed over the rows, into `total` if
// it is given. The order of the sum depends only on the shape and the GPU.
template <class Body>
void SumEachPack(Context& context, int64_t rows, int64_t width, const Tensor& total,
                 const Body& body) {
  const PackGrid grid(rows, width);
  const int64_t filling = DivideUp(6 * Multiprocessors(), Max(grid.across, 1));
  const int64_t bands = Max(Min(DivideUp(rows, 2 * grid.height()), filling), 1);
  const bool direct = bands == 1 || !total;
  const Tensor sums = direct ? total : PaddedScratch(context, DType::kFloat32, {bands, width});
  Launch<kBlock, 3>(context, grid.across * bands, ColumnSumKernel<Body>{grid, bands, sums, body},
                    kBlock * sizeof(Pack));
  if (!direct) SumPartials(context, sums, total);
}

// total = the sum of the rows, unless it is left out.
void SumRows(Context& context, const Tensor& matrix, const Tensor& total);

// CopyView() on a GPU. Between different dtypes, both must be floats.
void Copy(Queue queue, const Tensor& from, const Tensor& to);
// Sets every element of a tensor of floats, or adds to it.
void Fill(Queue queue, const Tensor& to, float value);

}  // namespace seqfuse::cuda
