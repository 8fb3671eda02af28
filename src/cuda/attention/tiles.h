// What the three attention kernels share. In each, a block of four warps owns a tile of queries or
// of keys, and tiles of the other side stream past it through two stages of shared memory. Scores
// have a row for each owned position and a column for each streamed one.
#pragma once

#include "cuda/attention/problem.h"
#include "cuda/runtime/tiles.h"

namespace seqfuse::cuda {

inline constexpr int kAttentionWarps = 4;
inline constexpr int kAttentionThreads = kAttentionWarps * kWarp;

enum class Side : uint8_t { kQueries, kKeys };

// A general tiling also takes heads of any size, a slice of kDepth at a time, and reads and writes
// whole matrices of scores. The others are spared the registers for that.
template <class Element, int kHeadDepth, int kRowsOfWarp, int kStreamedRows,
          bool kIsGeneral = false>
struct Tiling {
  using T = Element;
  static constexpr int kDepth = kHeadDepth, kWarpRows = kRowsOfWarp, kStreamed = kStreamedRows;
  static constexpr int kOwned = kAttentionWarps * kWarpRows;
  static constexpr bool kGeneral = kIsGeneral;

  using OwnedTile = Tile<T, kOwned, kDepth>;
  using StreamedTile = Tile<T, kStreamed, kDepth>;
  using Scores = Fragment<kWarpRows, kStreamed>;
  using Sums = Fragment<kWarpRows, kDepth>;
};

template <class T>
using GeneralTiling = Tiling<T, 64, 16, 32, true>;

// How the blocks divide a problem. Slices and tiles of one head are neighbours, and share the
// cache.
struct BlockGrid {
  BlockGrid(const AttentionProblem& problem, Side owned, int rows, int64_t slices)
      : heads(owned == Side::kQueries ? problem.heads : problem.heads / Max(problem.group, 1)),
        slices(Max(slices, 1)) {
    const Segments& side = owned == Side::kQueries ? problem.queries : problem.keys;
    // Packed sample s has the tiles from offset / rows + s on, which needs no running sum to find.
    tiles = side.packed ? side.positions / rows + side.count : DivideUp(side.positions, rows);
    blocks = side.count == 0 ? 0 : (side.packed ? 1 : side.count) * heads * tiles * this->slices;
  }

  int64_t heads, slices, tiles = 0, blocks = 0;
};

// One block's part of the problem. Positions count from their sample's start.
template <class Tiles, Side kOwnedSide>
class BlockWork {
 public:
  static constexpr bool kOwnsQueries = kOwnedSide == Side::kQueries;
  static constexpr int kQueries = kOwnsQueries ? Tiles::kOwned : Tiles::kStreamed;
  static constexpr int kKeys = kOwnsQueries ? Tiles::kStreamed : Tiles::kOwned;
  using Scores = typename Tiles::Scores;

  // Shared memory that only some problems need. It comes last, and is left off for the others.
  union alignas(16) Extras {
    float pairs[kQueries][kKeys + (kOwnsQueries ? 8 : 4)];  // Padded for the way it is read.
    struct {
      Tile<typename Tiles::T, Tiles::kGeneral ? Tiles::kOwned : 1, Tiles::kDepth> owned;
      Tile<typename Tiles::T, Tiles::kGeneral ? Tiles::kStreamed : 1, Tiles::kDepth> streamed;
    } slice;
  };
  static int64_t ExtraBytes(const AttentionProblem& problem) {
    return Tiles::kGeneral || problem.has_pairs() ? sizeof(Extras) : 0;
  }

  SEQFUSE_DEVICE BlockWork(const AttentionProblem& problem, const BlockGrid& grid, int64_t block)
      : problem_(problem) {
    if constexpr (Tiles::kGeneral) {
      first_column = block % grid.slices * Tiles::kDepth;
      block /= grid.slices;
    }
    int64_t tile = block % grid.tiles;
    if (kOwnsQueries) tile = grid.tiles - 1 - tile;  // Under a causal mask, the longest go first.
    head = block / grid.tiles % grid.heads;
    sample = block / grid.tiles / grid.heads;
    const Segments& side = kOwnsQueries ? problem.queries : problem.keys;
    if (side.packed) {
      const auto first_tile = [&](int64_t i) {
        return side[i].positions.begin / Tiles::kOwned + i;
      };
      sample = FirstThat({1, side.count}, [&](int64_t i) { return first_tile(i) > tile; }) - 1;
      tile -= first_tile(sample);
    }
    queries = problem.queries[sample], keys = problem.keys[sample];
    first = tile * Tiles::kOwned;
    written =
        Clamp((side.packed ? owner().positions.size() : side.positions) - first, 0, Tiles::kOwned);
    key_head = kOwnsQueries ? head / problem.group : head;
    band_ = WindowBand(problem.options, queries.positions.size(), keys.positions.size());

    live_keys = Intersect({0, keys.positions.size()},
                          {band_.begin, queries.positions.size() - 1 + band_.end});
    if (problem.visible != nullptr) {
      const int64_t surveyed = problem.surveyed_heads > 1 ? key_head : 0;
      const VisibleKeys visible = problem.visible[sample * problem.surveyed_heads + surveyed];
      live_keys = Intersect(live_keys, visible.range);
      if (!visible.plain) {
        key_terms_ = problem.key_terms + keys.positions.begin +
                     (keys.batch * problem.surveyed_heads + surveyed) * problem.keys.positions;
      }
    }
    const Range live_queries = {0, queries.positions.size()};
    const Range owned =
        Intersect(kOwnsQueries ? live_queries : live_keys, {first, first + Tiles::kOwned});
    live_rows = Clamp(owned.end - first, 0, Tiles::kOwned);
    const Range reach = kOwnsQueries ? band_ : Range{1 - band_.end, 1 - band_.begin};
    streamed = Intersect(kOwnsQueries ? live_keys : live_queries,
                         {owned.begin + reach.begin, owned.end - 1 + reach.end});
    // Tiles start at whole groups of the dropout mask.
    streamed = owned.empty() || streamed.empty()
                   ? Range()
                   : Range{RoundDown(streamed.begin, Dropout::kGroupColumns), streamed.end};
  }

  SEQFUSE_DEVICE const Segment& owner() const { return kOwnsQueries ? queries : keys; }
  SEQFUSE_DEVICE bool warp_is_idle() const { return Warp() * Tiles::kWarpRows >= live_rows; }
  // Within the block's tile.
  static SEQFUSE_DEVICE int Row(int own) { return Warp() * Tiles::kWarpRows + Scores::Row(own); }

  // Rows from `start` on of a tensor of queries or of keys.
  SEQFUSE_DEVICE TileSource QueryRows(const View& tensor, int64_t of_head, int64_t start) const {
    return Source(tensor, queries, of_head, start, {0, queries.positions.size()});
  }
  SEQFUSE_DEVICE TileSource KeyRows(const View& tensor, int64_t start) const {
    TileSource source = Source(tensor, keys, key_head, start, live_keys);
    if (key_terms_ != nullptr) source.vetoes = key_terms_ + start;
    return source;
  }

  // What passes a block that owns queries.
  struct KeyStage {
    typename Tiles::StreamedTile keys, values;
  };
  SEQFUSE_DEVICE void StartStage(KeyStage& stage, int64_t start) const {
    if (start >= streamed.end) return;
    StartLoading<kAttentionThreads>(stage.keys, KeyRows(problem_.key, start));
    StartLoading<kAttentionThreads>(stage.values, KeyRows(problem_.value, start));
  }

  // If the head has more slices than this block streams, multiplies them all and returns true.
  // Every block of every kernel takes them in the same order: backward must get forward's very
  // scores.
  SEQFUSE_DEVICE bool MultiplySlices(Scores& scores, TileSource owned, TileSource passing,
                                     Extras& extras) const {
    constexpr int64_t kSliceBytes = Tiles::kDepth * sizeof(typename Tiles::T);
    const int64_t mine = first_column * sizeof(typename Tiles::T);
    if (!Tiles::kGeneral || (mine == 0 && owned.width <= kSliceBytes)) return false;
    if constexpr (Tiles::kGeneral) {
      const auto moved = [](TileSource source, int64_t bytes) {
        source.first += bytes, source.width -= bytes;
        return source;
      };
      SEQFUSE_ROLLED
      for (int64_t shift = -mine; shift < owned.width; shift += kSliceBytes) {
        StartLoading<kAttentionThreads>(extras.slice.owned, moved(owned, shift));
        StartLoading<kAttentionThreads>(extras.slice.streamed, moved(passing, shift));
        WaitForCopies();
        SyncBlock();
        if (!warp_is_idle())
          AddProductTransposed(scores, extras.slice.owned, extras.slice.streamed);
        SyncBlock();
      }
    }
    return true;
  }

  // Gathers what the masks of pairs add to the tile at `start`, reading them along their rows.
  // Returns false if they hide all of it.
  SEQFUSE_DEVICE bool StagePairs(int64_t of_head, int64_t start, Extras& extras) const {
    if (!problem_.has_pairs()) return true;
    const Corner corner = CornerAt(start);
    const int64_t query = queries.positions.begin + corner.query,
                  key = keys.positions.begin + corner.key;
    bool any = false;
    SEQFUSE_ROLLED
    for (int i = Thread() * Pack::kSize; i < kQueries * kKeys;
         i += kAttentionThreads * Pack::kSize) {
      const int row = i / kKeys, column = i % kKeys;
      const Pack terms = row < corner.queries && column < corner.keys_end
                             ? PairTerms(of_head, query + row, key + column)
                             : Splat(-kInfinity);
      SEQFUSE_UNROLL
      for (int j = 0; j < Pack::kSize; ++j) {
        extras.pairs[row][column + j] = terms[j];
        any |= terms[j] != -kInfinity;
      }
    }
    return AnyInBlock(any);
  }

  // Turns products into scores. A hidden one becomes -inf whatever it was.
  SEQFUSE_DEVICE void Mask(Scores& scores, int64_t start, const Extras& extras) const {
    const Corner corner = CornerAt(start);
    const auto add = [](float& score, float term) {
      score = term == -kInfinity || score == -kInfinity ? -kInfinity : score + term;
    };
    if (problem_.scales_early)
      Scores::ForEach([&](int row, int column) {
        scores(row, column) = RoundedProduct(scores(row, column), problem_.scale);
      });
    if (problem_.has_pairs())
      ForEachPair(scores,
                  [&](float& score, int query, int key) { add(score, extras.pairs[query][key]); });
    if (key_terms_ != nullptr) {
      const float* terms = key_terms_ + corner.key;
      ForEachPair(scores, [&](float& score, int, int key) {
        add(score, key < corner.keys_end ? terms[key] : 0);
      });
    }
    // Scores of queries past the end matter only where they are summed into a key's gradient.
    const Range band = band_ - (corner.key - corner.query);
    const int low = Clamp(band.begin, -kQueries, kKeys), high = Clamp(band.end, -kQueries, kKeys);
    if (low <= 1 - corner.queries && high >= corner.keys_end && corner.keys_begin == 0 &&
        corner.keys_end == kKeys && (kOwnsQueries || corner.queries == kQueries))
      return;
    ForEachPair(scores, [&](float& score, int query, int key) {
      const int begin = Max(corner.keys_begin, query + low);
      const int end = query < corner.queries ? Min(corner.keys_end, query + high) : 0;
      if (key < begin || key >= end) score = -kInfinity;
    });
  }

  // Calls visit(own row, own column, whether dropout keeps that weight).
  template <class Visit>
  SEQFUSE_DEVICE void ForEachDraw(int64_t of_head, int64_t start, const Visit& visit) const {
    constexpr int kGroups = Tiles::kStreamed / 32, kPerGroup = 8;  // Of a thread's own columns.
    const Dropout dropout = problem_.dropout.Keyed();
    SEQFUSE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (kOwnsQueries) {
        // One call gives just the columns that this thread has.
        SEQFUSE_UNROLL
        for (int row = 0; row < Scores::kOwnRows; ++row) {
          const uint32_t bits = dropout.KeptBits({first + Row(row), sample, of_head},
                                                 (start >> 3) + 4 * group + Lane() % 4);
          SEQFUSE_UNROLL
          for (int i = 0; i < kPerGroup; ++i)
            visit(row, kPerGroup * group + i, (bits >> (i / 2 * 8 + i % 2) & 1) != 0);
        }
      } else {
        // The warp's keys lie in one group. Each lane draws that for one query, and hands it round.
        const int first_key = Warp() * Tiles::kWarpRows;
        uint32_t drawn = 0;
        SEQFUSE_ROLLED
        for (int call = 0; call < 4; ++call) {
          drawn |= dropout.KeptBits({start + 32 * group + Lane(), sample, of_head},
                                    ((first + first_key) >> 5) * 4 + call)
                   << (2 * call);
        }
        SEQFUSE_UNROLL
        for (int i = 0; i < kPerGroup; ++i) {
          const uint32_t bits = FromLane(drawn, Scores::Column(i)) >> (first_key % 32 + Lane() / 4);
          SEQFUSE_UNROLL
          for (int row = 0; row < Scores::kOwnRows; ++row)
            visit(row, kPerGroup * group + i, (bits >> (8 * row) & 1) != 0);
        }
      }
    }
  }

  // Calls visit(score, its place in a float32 matrix of all pairs), for those that exist.
  template <class Visit>
  SEQFUSE_DEVICE void WithMatrix(Scores& scores, const View& matrix, int64_t of_head, int64_t start,
                                 const Visit& visit) const {
    if (!Tiles::kGeneral || !matrix) return;
    const Corner corner = CornerAt(start);
    const View tile = matrix.From(queries.batch, of_head, queries.positions.begin + corner.query,
                                  keys.positions.begin + corner.key);
    ForEachPair(scores, [&](float& score, int query, int key) {
      if (query < corner.queries && key < corner.keys_end)
        visit(score, tile.At<float>(query, 0)[key]);
    });
  }

  // Writes the owned rows of a result, with zeros for padding. The whole block calls it, and `room`
  // is shared memory that nothing else needs by now.
  template <class Room>
  SEQFUSE_DEVICE void Store(typename Tiles::Sums& sums, float factor, const View& result,
                            Room& room) const {
    using Table = Turntable<Tiles::kDepth>;
    static_assert(sizeof(Room) >= kAttentionWarps * sizeof(Table));
    WaitForCopies();
    SyncBlock();
    const int first_row = Warp() * Tiles::kWarpRows;
    if (!result || first_row >= written) return;
    const View rows = result.From(owner().batch, head, owner().positions.begin + first, 0);
    const Pack poison = Splat(problem_.queries.Poison() + problem_.keys.Poison());
    ForEachPackOf(
        sums, reinterpret_cast<Table*>(&room)[Warp()], [&](const Pack& pack, int row, int column) {
          row += first_row;
          if (row >= written) return;
          rows.Store(row < live_rows ? pack * factor + poison : poison, row, first_column + column);
        });
  }

  int64_t sample, head, key_head;  // `head` is of the owned side.
  int64_t first;                   // The first owned position.
  int64_t first_column = 0;        // Of this block's slice of the head.
  int written, live_rows;          // Owned rows that exist, and that come before any padding.
  Segment queries, keys;
  Range live_keys;
  Range streamed;

 private:
  // A tile of scores: where it starts, and how much of it exists.
  struct Corner {
    int64_t query, key;
    int queries, keys_begin, keys_end;
  };
  SEQFUSE_DEVICE Corner CornerAt(int64_t start) const {
    const int64_t query = kOwnsQueries ? first : start, key = kOwnsQueries ? start : first;
    return {query, key, Clamp(queries.positions.size() - query, 0, kQueries),
            Clamp(live_keys.begin - key, 0, kKeys), Clamp(live_keys.end - key, 0, kKeys)};
  }

  // Calls visit(score, query, key), which count from the tile's corner.
  template <class Visit>
  static SEQFUSE_DEVICE void ForEachPair(Scores& scores, const Visit& visit) {
    Scores::ForEach([&](int row, int column) {
      const int owned = Row(row), passing = Scores::Column(column);
      visit(scores(row, column), kOwnsQueries ? owned : passing, kOwnsQueries ? passing : owned);
    });
  }

  SEQFUSE_DEVICE TileSource Source(const View& tensor, const Segment& side, int64_t of_head,
                                   int64_t start, Range live) const {
    return {tensor.At(side.batch, of_head, side.positions.begin + start, first_column),
            tensor.strides[2], (tensor.width - first_column) * int64_t{sizeof(typename Tiles::T)},
            live - start};
  }

  // PairTerm() of eight keys.
  SEQFUSE_DEVICE Pack PairTerms(int64_t of_head, int64_t query, int64_t key) const {
    const auto flags = [&](const View& mask) {
      return FlagBits(mask.At(queries.batch, of_head, query, key), mask.strides[3],
                      Clamp(mask.width - key, 0, Pack::kSize));
    };
    const uint32_t hidden = (problem_.hide_pairs ? flags(problem_.hide_pairs) : 0) |
                            (problem_.keep_pairs ? ~flags(problem_.keep_pairs) : 0);
    const Pack terms = problem_.bias.From(queries.batch, of_head, 0, 0).Load(query, key);
    return PackOf([&](int i) { return (hidden >> i & 1) != 0 ? -kInfinity : terms[i]; });
  }

  // A bit for each of up to eight bools.
  static SEQFUSE_DEVICE uint32_t FlagBits(const char* flags, int64_t step, int count) {
    if (step == 1 && count == Pack::kSize && reinterpret_cast<uintptr_t>(flags) % 8 == 0) {
      constexpr uint64_t kLow = 0x7F7F7F7F7F7F7F7F;
      const uint64_t bytes = *reinterpret_cast<const uint64_t*>(flags);
      const uint64_t tops = (((bytes & kLow) + kLow) | bytes) & ~kLow;  // Of the bytes not zero.
      return static_cast<uint32_t>((tops >> 7) * 0x0102040810204080 >> 56);
    }
    uint32_t bits = 0;
    SEQFUSE_ROLLED
    for (int i = 0; i < count; ++i) bits |= uint32_t{flags[i * step] != 0} << i;
    return bits;
  }

  const AttentionProblem& problem_;
  Range band_;
  const float* key_terms_ = nullptr;  // Of this sample, unless they are all zero.
};

// Launches the Kernel of the smallest tiling that takes the problem and fits the GPU. Kernel<Tiles>
// is an aggregate of the problem, a BlockGrid and `arguments`; Tuned<T, depth> is a Tiling.
template <template <class> class Kernel, template <class, int> class Tuned, class Arguments>
void LaunchTiled(Queue queue, const AttentionProblem& problem, const Arguments& arguments,
                 int64_t result_width, bool needs_general) {
  const int64_t depth = Max(problem.query.width, problem.value.width);
  const auto launched = [&]<class Tiles>(Tiles) {
    using Chosen = Kernel<Tiles>;
    const int64_t bytes =
        offsetof(typename Chosen::Shared, extras) + Chosen::Work::ExtraBytes(problem);
    if (!Tiles::kGeneral && (needs_general || depth > Tiles::kDepth || bytes > MaxSharedBytes()))
      return false;
    const BlockGrid grid(problem, Chosen::Work::kOwnsQueries ? Side::kQueries : Side::kKeys,
                         Tiles::kOwned, DivideUp(result_width, Tiles::kDepth));
    Launch<kAttentionThreads, 2>(queue, grid.blocks, Chosen{problem, grid, arguments}, bytes);
    return true;
  };
  const auto launch_narrow = [&]<class T>(T) {
    return launched(Tuned<T, 32>()) || launched(Tuned<T, 64>()) || launched(Tuned<T, 128>()) ||
           launched(GeneralTiling<T>());
  };
  if (problem.query.dtype == DType::kBFloat16) launch_narrow(BFloat16());
  if (problem.query.dtype == DType::kFloat16) launch_narrow(Float16());
  if (problem.query.dtype == DType::kFloat32) launched(GeneralTiling<float>());
}

}  // namespace seqfuse::cuda
