#include <bit>

#include "cuda/kernels.h"
#include "cuda/runtime/faults.h"
#include "cuda/runtime/rank_sum.h"
#include "cuda/runtime/sort.h"
#include "plan/sharding.h"

namespace seqfuse::cuda {
namespace {

// The indices, as rows of this rank's table.
struct Lookup {
  static constexpr int64_t kBad = -2;  // -1 is a row that another rank has.

  Lookup(const Context& context, const Tensor& indices, int64_t rows,
         const EmbeddingOptions& options)
      : indices(indices), shard(context, rows, options), vocabulary(rows * options.nranks) {}

  SEQFUSE_DEVICE int64_t Row(int64_t position) const {
    const int64_t index = indices.Integer(position);
    return guard.Allows(index, {0, vocabulary}, position) ? shard.RowOf(index) : kBad;
  }
  SEQFUSE_DEVICE bool GetsGradient(int64_t row) const { return row >= 0 && row != shard.padding; }
  constexpr int64_t count() const { return indices.width; }

  View indices;
  TableShard shard;
  int64_t vocabulary;
  Guard guard{"indices"};
};

SEQFUSE_DEVICE Pack LoadRow(const View& table, int64_t row, int64_t column) {
  return row >= 0 ? table.Load(row, column) : Splat(row == Lookup::kBad ? kNan : 0);
}

SEQFUSE_COLD double Power(double base, double exponent) { return pow(base, exponent); }

// A p-norm in double precision, which also takes the rows whose squares float32 cannot hold.
struct VectorNorm {
  double p;

  SEQFUSE_DEVICE bool is_extreme() const { return p == kInfinity || p == -kInfinity; }
  SEQFUSE_DEVICE double Empty() const { return p == -kInfinity ? kInfinity : 0; }
  SEQFUSE_DEVICE double Term(double value) const {
    if (p == 2) return value * value;
    if (p == 0) return value != 0 ? 1 : 0;
    return p == 1 || is_extreme() ? fabs(value) : Power(fabs(value), p);
  }
  SEQFUSE_DEVICE double Join(double a, double b) const {
    if (!is_extreme() || a != a || b != b) return a + b;
    return p > 0 ? Max(a, b) : Min(a, b);
  }
  SEQFUSE_DEVICE double Finish(double total) const {
    return p == 2 ? sqrt(total) : p == 0 || is_extreme() ? total : Power(total, 1 / p);
  }
};

// Eight threads limit the norm of each position's row: into y, or else in the table itself.
struct LimitKernel {
  static constexpr int kLanes = 8;

  Lookup lookup;
  View table, y;
  const int64_t* owners;  // Without y: the one position that sees to each row.
  const float* spared;    // Likewise: not zero after a bad index, which leaves the table as it is.
  VectorNorm norm;
  double limit;

  SEQFUSE_DEVICE void operator()(int64_t thread) const {
    const int64_t position = thread / kLanes, row = lookup.Row(position);
    if (!y && (row < 0 || *spared != 0 || owners[row] != position)) return;
    const int lane = Lane() % kLanes;
    double total = norm.Empty();
    for (int64_t column = lane * Pack::kSize; column < table.width;
         column += kLanes * Pack::kSize) {
      const Pack pack = LoadRow(table, row, column);
      SEQFUSE_UNROLL
      for (int i = 0; i < Pack::kSize; ++i) {
        if (column + i < table.width) total = norm.Join(total, norm.Term(pack[i]));
      }
    }
    for (int bit = 1; bit < kLanes; bit *= 2)
      total = norm.Join(total, FromPartner(total, bit, 0xFFU << (Lane() - lane)));
    const double length = norm.Finish(total);
    if (!y && !(length > limit)) return;
    const auto factor = static_cast<float>(length > limit ? limit / (length + 1e-7) : 1);
    for (int64_t column = lane * Pack::kSize; column < table.width; column += kLanes * Pack::kSize)
      (y ? y : table).Store(LoadRow(table, row, column) * factor, y ? position : row, column);
  }
};

void Limit(Context& context, const Lookup& lookup, const Tensor& table, const Tensor& y,
           const EmbeddingOptions& options) {
  // Only the entries in use are written, so the time does not grow with the vocabulary. Any of the
  // positions that race for an entry will do.
  auto* owners = context.Shared<int64_t>(y ? 0 : table.shape[0]);
  const Tensor flag = context.Scratch(DType::kFloat32, {y ? 0 : 1});
  float* spared = flag.pointer<float>();
  Fill(context, flag, 0);
  ForEachIndex(context, y ? 0 : lookup.count(), [=] __device__(int64_t position) {
    const int64_t row = lookup.Row(position);
    if (row >= 0) owners[row] = position;
    if (row == Lookup::kBad) *spared = 1;
  });
  ForEachIndex(context, lookup.count() * LimitKernel::kLanes,
               LimitKernel{lookup,
                           table,
                           y,
                           owners,
                           spared,
                           {options.norm_type},
                           options.max_norm.value_or(HUGE_VAL)});
}

// The positions, sorted by a group that each is given, and within it still in order.
struct Groups {
  const uint64_t* keys;
  int position_bits;
  int64_t count;

  SEQFUSE_DEVICE int64_t Group(int64_t place) const { return keys[place] >> position_bits; }
  SEQFUSE_DEVICE int64_t Position(int64_t place) const {
    return keys[place] & ((uint64_t{1} << position_bits) - 1);
  }
  SEQFUSE_DEVICE int64_t Start(int64_t group) const {
    return FirstThat({0, count}, [&](int64_t place) { return Group(place) >= group; });
  }
};

// Groups the positions by row, or all in one. Those with no gradient come last, in group `groups`.
Groups SortPositions(Context& context, const Lookup& lookup, int64_t groups, bool by_row) {
  const auto bits_of = [](int64_t most) { return int(std::bit_width(uint64_t(Max(most, 1)))); };
  const int position_bits = bits_of(lookup.count());
  const Range group_bits = Range{0, bits_of(groups)} + position_bits;
  Require(group_bits.end < 64, "the product of the sizes overflows");
  auto* keys = context.Shared<uint64_t>(lookup.count());
  ForEachIndex(context, lookup.count(), [=] __device__(int64_t position) {
    const int64_t row = lookup.Row(position);
    keys[position] = (!lookup.GetsGradient(row) ? groups
                      : by_row                  ? row
                                                : 0)
                         << position_bits |
                     position;
  });
  return {SortByBits(context, keys, lookup.count(), group_bits), position_bits, lookup.count()};
}

// Adds matrix[row_at(i)] over a range, with a few loads under way.
template <class RowAt>
SEQFUSE_DEVICE Pack AddRows(Pack sum, const View& matrix, Range range, int64_t column,
                            const RowAt& row_at) {
  constexpr int kAtOnce = 3;
  SEQFUSE_ROLLED
  for (int64_t first = range.begin; first < range.end; first += kAtOnce) {
    RawPack raw[kAtOnce] = {};
    SEQFUSE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < range.end) raw[i] = matrix.Fetch(row_at(first + i), column);
    }
    SEQFUSE_UNROLL
    for (const RawPack& term : raw) sum = sum + matrix.Widen(term);
  }
  return sum;
}

}  // namespace

template <>
void Run(Context& context, const EmbeddingRenormTensors& t, const EmbeddingOptions& options) {
  Limit(context, {context, t.indices, t.weight.shape[0], options}, t.weight, {}, options);
}

template <>
void Run(Context& context, const EmbeddingTensors& t, const EmbeddingOptions& options) {
  const Lookup lookup(context, t.indices, t.weight.shape[0], options);
  const RankSum sum(context, t.y);
  if (options.max_norm)
    Limit(context, lookup, t.weight, options.keep_table ? sum.part() : Tensor(), options);
  if (!options.max_norm || !options.keep_table) {
    const View table = t.weight, y = sum.part();
    // Even rows of no width have their indices checked.
    ForEachPack(context, lookup.count(), Max(y.width, 1),
                [=] __device__(int64_t position, int64_t column) {
                  y.Store(LoadRow(table, lookup.Row(position), column), position, column);
                });
  }
  sum.Deliver();
}

// Each row of the gradient is summed in the order of its positions and written once: no atomics,
// and always the same bits. A frequent token would keep one thread busy for long, so runs of sorted
// positions that lie within one row are summed first.
template <>
void Run(Context& context, const Backward<EmbeddingTensors>& t, const EmbeddingOptions& options) {
  if (!t.grad.weight) return;
  constexpr int64_t kRun = 64;
  const int64_t rows = t.grad.weight.shape[0], width = t.grad.weight.shape[1];
  const Groups sorted =
      SortPositions(context, {context, t.forward.indices, rows, options}, rows, true);
  auto* starts = context.Shared<int64_t>(rows + 1);
  ForEachIndex(context, rows + 1, [=] __device__(int64_t row) { starts[row] = sorted.Start(row); });

  const View grad_y = t.grad.y, grad_table = t.grad.weight;
  const View runs = PaddedScratch(context, DType::kFloat32, {sorted.count / kRun, width});
  ForEachPack(context, sorted.count / kRun, width, [=] __device__(int64_t run, int64_t column) {
    const Range places = Range{0, kRun} + run * kRun;
    const int64_t row = sorted.Group(places.begin);
    if (row == rows || row != sorted.Group(places.end - 1)) return;
    runs.Store(AddRows({}, grad_y, places, column, [&](int64_t i) { return sorted.Position(i); }),
               run, column);
  });

  const bool averages = options.scale_grad_by_freq;
  ForEachPack(context, rows, width, [=] __device__(int64_t row, int64_t column) {
    const Range places = {starts[row], starts[row + 1]};
    if (places.empty() && grad_table.adds) return;
    const Range whole = {DivideUp(places.begin, kRun), places.end / kRun};
    const int64_t skipped = Max(whole.size(), 0) * kRun;
    const Pack of_runs = AddRows({}, runs, whole, column, [](int64_t run) { return run; });
    const Pack sum = AddRows(
        of_runs, grad_y, {places.begin, places.end - skipped}, column,
        [&](int64_t i) { return sorted.Position(i < whole.begin * kRun ? i : i + skipped); });
    const float factor = averages && !places.empty() ? 1 / static_cast<float>(places.size()) : 1;
    grad_table.Store(sum * factor, row, column);
  });
}

template <>
void Run(Context& context, const SparseEmbeddingGradient& t, const EmbeddingOptions& options) {
  const Lookup lookup(context, t.indices, options.num_embeddings.value_or(0), options);
  const Groups sorted = SortPositions(context, lookup, 1, false);
  const View grad_y = t.grad_y, rows = t.rows, values = t.values, count = t.count;
  ForEachIndex(context, 1, [=] __device__(int64_t) { *count.At<int64_t>() = sorted.Start(1); });
  ForEachPack(context, sorted.count, Max(values.width, 1),
              [=] __device__(int64_t place, int64_t column) {
                const bool kept = sorted.Group(place) == 0;
                const int64_t position = sorted.Position(place);
                if (column == 0) *rows.At<int64_t>(place) = kept ? lookup.Row(position) : 0;
                values.Put(kept ? grad_y.Fetch(position, column) : RawPack{}, place, column);
              });
}

}  // namespace seqfuse::cuda
