// Tiles in shared memory, fragments in registers, and the tensor-core products between them.
#pragma once

#include "cuda/runtime/view.h"

namespace seqfuse::cuda {

// Rows in shared memory. Each is padded by 16 bytes, so eight of them fall in different banks.
template <class T, int kRows, int kColumns>
struct alignas(16) Tile {
  static constexpr int kChunk = sizeof(Words) / sizeof(T);  // Elements.
  T row[kRows][kColumns + kChunk];
};

// A warp's [kRows, kColumns] block of sums, in the layout of Mma().
template <int kRows, int kColumns>
struct Fragment {
  static constexpr int kTall = kRows / 16, kWide = kColumns / 8;
  static constexpr int kOwnRows = 2 * kTall;  // Of one thread, which shares them with its quad.
  float sum[kTall][kWide][4] = {};

  // The block's row and column that a thread's own ones are.
  static SEQFUSE_DEVICE int Row(int own) { return 8 * own + Lane() / 4; }
  static SEQFUSE_DEVICE int Column(int own) { return own / 2 * 8 + own % 2 + Lane() % 4 * 2; }

  SEQFUSE_DEVICE float& operator()(int row, int column) {
    return sum[row / 2][column / 2][row % 2 * 2 + column % 2];
  }

  // Calls visit(own row, own column) for each of the thread's elements. Both are constants once
  // this is unrolled, as they must be for the fragment to stay in registers.
  template <class Visit>
  static SEQFUSE_DEVICE void ForEach(const Visit& visit) {
    SEQFUSE_UNROLL
    for (int column = 0; column < 2 * kWide; ++column) {
      SEQFUSE_UNROLL
      for (int row = 0; row < kOwnRows; ++row) visit(row, column);
    }
  }
};

template <class T>
SEQFUSE_DEVICE void MultiplyAdd(float (&sum)[4], const Words& a, uint32_t b0, uint32_t b1) {
  Mma(T{}, sum, a, b0, b1);
}

// float32 as three TF32 products, of each operand's leading and remaining bits. Tensor cores round
// their sums towards zero, so the running sum is kept out of them.
template <>
SEQFUSE_DEVICE void MultiplyAdd<float>(float (&sum)[4], const Words& a, uint32_t b0, uint32_t b1) {
  const auto lead = [](uint32_t bits) { return RoundToTf32(AsFloat(bits)); };
  const auto rest = [&](uint32_t bits) { return RoundToTf32(AsFloat(bits) - AsFloat(lead(bits))); };
  const Words a_lead = {{lead(a.word[0]), lead(a.word[1]), lead(a.word[2]), lead(a.word[3])}};
  const Words a_rest = {{rest(a.word[0]), rest(a.word[1]), rest(a.word[2]), rest(a.word[3])}};
  float part[4] = {}, mirrored[4] = {};  // Apart, so that swapping a and b changes no bit.
  Mma(float{}, part, a_rest, lead(b0), lead(b1));
  Mma(float{}, mirrored, a_lead, rest(b0), rest(b1));
  SEQFUSE_UNROLL
  for (int i = 0; i < 4; ++i) part[i] += mirrored[i];
  Mma(float{}, part, a_lead, lead(b0), lead(b1));
  SEQFUSE_UNROLL
  for (int i = 0; i < 4; ++i) sum[i] += part[i];
}

// out += the warp's rows of a, times b transposed. The warps' rows follow each other.
template <class T, int kRows, int kColumns, int kAllRows, int kDepth>
SEQFUSE_DEVICE void AddProductTransposed(Fragment<kRows, kColumns>& out,
                                         const Tile<T, kAllRows, kDepth>& a,
                                         const Tile<T, kColumns, kDepth>& b) {
  constexpr int kChunk = Tile<T, kColumns, kDepth>::kChunk, kTall = kRows / 16;
  const int lane = Lane();
  SEQFUSE_UNROLL
  for (int depth = 0; depth < kDepth; depth += 2 * kChunk) {
    Words left[kTall];
    SEQFUSE_UNROLL
    for (int m = 0; m < kTall; ++m)
      left[m] =
          LoadMatrices(&a.row[Warp() * kRows + 16 * m + lane % 16][depth + lane / 16 * kChunk]);
    SEQFUSE_UNROLL
    for (int n = 0; n < kColumns / 8; n += 2) {
      const Words right =
          LoadMatrices(&b.row[8 * n + lane / 16 * 8 + lane % 8][depth + lane / 8 % 2 * kChunk]);
      SEQFUSE_UNROLL
      for (int m = 0; m < kTall; ++m) {
        MultiplyAdd<T>(out.sum[m][n], left[m], right.word[0], right.word[1]);
        MultiplyAdd<T>(out.sum[m][n + 1], left[m], right.word[2], right.word[3]);
      }
    }
  }
}

// out += a, rounded to T, times b. Two blocks of sums side by side are laid out like one operand,
// so `a` never leaves its registers.
template <class T, int kRows, int kColumns, int kDepth>
SEQFUSE_DEVICE void AddProduct(Fragment<kRows, kColumns>& out, const Fragment<kRows, kDepth>& a,
                               const Tile<T, kDepth, kColumns>& b) {
  constexpr int kTall = kRows / 16;
  const int lane = Lane();
  SEQFUSE_UNROLL
  for (int k = 0; k < kDepth / 8; k += 2) {
    Words left[kTall];
    SEQFUSE_UNROLL
    for (int m = 0; m < kTall; ++m) {
      const float (&near)[4] = a.sum[m][k], (&far)[4] = a.sum[m][k + 1];
      left[m] = {{NarrowPair(T{}, near[0], near[1]), NarrowPair(T{}, near[2], near[3]),
                  NarrowPair(T{}, far[0], far[1]), NarrowPair(T{}, far[2], far[3])}};
    }
    SEQFUSE_UNROLL
    for (int n = 0; n < kColumns / 8; n += 2) {
      const Words right = LoadMatricesTransposed(&b.row[8 * k + lane % 16][8 * n + lane / 16 * 8]);
      SEQFUSE_UNROLL
      for (int m = 0; m < kTall; ++m) {
        MultiplyAdd<T>(out.sum[m][n], left[m], right.word[0], right.word[1]);
        MultiplyAdd<T>(out.sum[m][n + 1], left[m], right.word[2], right.word[3]);
      }
    }
  }
}

// With float32, a thread has depths 2 c and 2 c + 1 where Mma() expects c and c + 4. The order of a
// sum is free, so b's rows are read in that order too.
template <int kRows, int kColumns, int kDepth>
SEQFUSE_DEVICE void AddProduct(Fragment<kRows, kColumns>& out, const Fragment<kRows, kDepth>& a,
                               const Tile<float, kDepth, kColumns>& b) {
  SEQFUSE_UNROLL
  for (int k = 0; k < kDepth / 8; ++k) {
    const int depth = 8 * k + Lane() % 4 * 2;
    SEQFUSE_UNROLL
    for (int m = 0; m < kRows / 16; ++m) {
      const float (&block)[4] = a.sum[m][k];
      const Words left = {{AsBits(block[0]), AsBits(block[2]), AsBits(block[1]), AsBits(block[3])}};
      SEQFUSE_UNROLL
      for (int n = 0; n < kColumns / 8; ++n) {
        const int column = 8 * n + Lane() / 4;
        MultiplyAdd<float>(out.sum[m][n], left, AsBits(b.row[depth][column]),
                           AsBits(b.row[depth + 1][column]));
      }
    }
  }
}

// The rows of a matrix that a tile is to hold. Whatever is not `wanted`, or is past the matrix's
// width, becomes zeros, so that a NaN there cannot enter a product.
struct TileSource {
  const char* first;  // Row 0, column 0 of the tile.
  int64_t stride;     // In bytes, like `width`, which counts from `first`.
  int64_t width;
  Range wanted;
  const float* vetoes = nullptr;  // If given, -inf for each row that is not wanted after all.
};

// For rows that do not start at multiples of 16 bytes.
SEQFUSE_COLD void CopyUnaligned(void* shared, const char* global, int bytes) {
  *static_cast<Words*>(shared) = Gather(global, 2, bytes / 2, false).low;
}

// Starts to fill the tile. It is full after WaitForCopies() and SyncBlock().
template <int kThreads, class T, int kRows, int kColumns>
SEQFUSE_DEVICE void StartLoading(Tile<T, kRows, kColumns>& tile, const TileSource& source) {
  constexpr int kChunk = Tile<T, kRows, kColumns>::kChunk, kChunks = kColumns / kChunk;
  constexpr int kAtOnce = kThreads / kChunks, kBytes = sizeof(Words);
  static_assert(kThreads % kChunks == 0 && kRows % kAtOnce == 0);
  const int chunk = Thread() % kChunks, first_row = Thread() / kChunks;
  const int bytes = Clamp(source.width - chunk * kBytes, 0, kBytes);
  const char* from = source.first + first_row * source.stride + chunk * kBytes;
  const bool aligned = (reinterpret_cast<uintptr_t>(source.first) | source.stride) % kBytes == 0;
  if (aligned && source.vetoes == nullptr && source.wanted.begin <= 0 &&
      source.wanted.end >= kRows) {
    SEQFUSE_UNROLL
    for (int pass = 0; pass < kRows / kAtOnce; ++pass, from += kAtOnce * source.stride)
      CopyAsync(&tile.row[first_row + pass * kAtOnce][chunk * kChunk], from, bytes);
    return;
  }
  const int begin = Clamp(source.wanted.begin, 0, kRows), end = Clamp(source.wanted.end, 0, kRows);
  SEQFUSE_ROLLED
  for (int row = first_row; row < kRows; row += kAtOnce, from += kAtOnce * source.stride) {
    const bool wanted =
        begin <= row && row < end && (source.vetoes == nullptr || source.vetoes[row] != -kInfinity);
    if (aligned) {
      CopyAsync(&tile.row[row][chunk * kChunk], from, wanted ? bytes : 0);
    } else {
      CopyUnaligned(&tile.row[row][chunk * kChunk], from, wanted ? bytes : 0);
    }
  }
}

// Room for a warp to turn 16 rows of a fragment into packs.
template <int kColumns>
struct alignas(16) Turntable {
  float row[16][kColumns + 8];
};

// Calls store(pack, row, column) for each pack of the warp's fragment, in the order of memory.
template <int kRows, int kColumns, class Store>
SEQFUSE_DEVICE void ForEachPackOf(Fragment<kRows, kColumns>& fragment, Turntable<kColumns>& table,
                                  const Store& store) {
  using Block = Fragment<16, kColumns>;
  SEQFUSE_UNROLL
  for (int m = 0; m < kRows / 16; ++m) {
    Block::ForEach([&](int row, int column) {
      table.row[Block::Row(row)][Block::Column(column)] = fragment(2 * m + row, column);
    });
    SyncWarp();
    SEQFUSE_ROLLED
    for (int first = Lane() * Pack::kSize; first < 16 * kColumns; first += kWarp * Pack::kSize) {
      const int row = first / kColumns, column = first % kColumns;
      store(PackOf([&](int i) { return table.row[row][column + i]; }), 16 * m + row, column);
    }
    SyncWarp();
  }
}

}  // namespace seqfuse::cuda
