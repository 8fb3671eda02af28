#include "cuda/recurrent/lstm_persistent.h"

#include "cuda/runtime/packs.h"
#include "cuda/runtime/tiles.h"

namespace seqfuse::cuda {
namespace {

constexpr int kSamples = Persistence::kSamples, kDepthStep = Persistence::kDepthStep;
constexpr int kWarps = kBlock / kWarp;
constexpr int kCells = kSamples * Persistence::kMaxUnits / kBlock;  // Of one thread.
constexpr int kPadding = 8;                                         // Of a row of partial sums.

// Persistence, for a kernel.
struct Division {
  int units, columns, depth_steps, group_size;
  int64_t first_group;
  View weights;  // [directions, the product's columns in all blocks, depth]
  View operands, counters;
};

// One block's share of each step: operand [16, depth] · weights' [depth, kMaxColumns or fewer].
//
// The warps split the depth, and read the operand from the L2 cache straight into registers. A sum
// may go in any order, so a thread takes 8 neighbouring depths at once, of operand and weights
// alike.
template <class T, int kMaxColumns>
class Member {
 public:
  SEQFUSE_DEVICE Member(const LstmLayer& layer, const Division& division, int64_t block)
      : layer_(layer),
        division_(division),
        group_(division.first_group + block / division.group_size),
        direction_(group_ % layer.directions),
        first_sample_(group_ / layer.directions * kSamples),
        first_unit_(block % division.group_size * division.units),
        tiles_(division.columns / 8) {
    const View weights = division.weights.From(direction_, 0, 0);
    for (int i = Thread(); i < division.depth_steps * tiles_ * kWarp; i += kBlock) {
      const int column = i / kWarp % tiles_ * 8 + Lane() / 4;
      const int64_t unit = first_unit_ + column % division.units;
      const int64_t row = column / division.units * layer.hidden + unit;
      const int depth = i / kWarp / tiles_ * kDepthStep + Lane() % 4 * Pack::kSize;
      fragments()[i] = unit < layer.hidden ? weights.Fetch(row, depth).low : Words{};
    }
    SyncBlock();
  }

  // One of the thread's cells: a unit of a sample.
  struct Cell {
    bool exists;
    int first_sum;  // Its place in a warp's partial sums.
    StateElement at;
  };
  SEQFUSE_DEVICE Cell CellAt(int number) const {
    const int index = number * kBlock + Thread();
    const int row = index / division_.units, unit = index % division_.units;
    const int64_t sample = first_sample_ + row, column = first_unit_ + unit;
    const bool exists = row < kSamples && sample < layer_.batch && column < layer_.hidden;
    const int64_t element = (direction_ * layer_.batch + sample) * layer_.hidden + column;
    return {exists, row * pitch() + unit, {layer_, layer_.hidden, exists ? element : 0}};
  }

  // Waits until the group has published `round` times, and multiplies what it published last.
  SEQFUSE_DEVICE void Multiply(int64_t round) const {
    constexpr int kAtOnce = 4;  // Steps of depth whose loads are under way together.
    if (Thread() == 0) AwaitCount(counter(), static_cast<uint32_t>(round * division_.group_size));
    SyncBlock();
    const int64_t sample = first_sample_ + Lane() / 4;
    const Words* near = division_.operands.At<Words>(round % 2, direction_, sample, 0) + Lane() % 4;
    const Words* far =
        division_.operands.At<Words>(round % 2, direction_, sample + 8, 0) + Lane() % 4;
    using Sums = Fragment<kSamples, kMaxColumns>;
    Sums sums;
    SEQFUSE_ROLLED
    for (int first = Warp(); first < division_.depth_steps; first += kAtOnce * kWarps) {
      Words rows[kAtOnce][2] = {};
      SEQFUSE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int step = first + i * kWarps;
        if (step < division_.depth_steps && sample < layer_.batch)
          rows[i][0] = LoadPublished(near + 4 * step);
        if (step < division_.depth_steps && sample + 8 < layer_.batch)
          rows[i][1] = LoadPublished(far + 4 * step);
      }
      SEQFUSE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int step = first + i * kWarps;
        const uint32_t (&a)[4] = rows[i][0].word, (&b)[4] = rows[i][1].word;
        SEQFUSE_UNROLL
        for (int tile = 0; tile < Sums::kWide; ++tile) {
          if (step >= division_.depth_steps || tile >= tiles_) break;
          const Words right = fragments()[(step * tiles_ + tile) * kWarp + Lane()];
          Mma(T{}, sums.sum[0][tile], {{a[0], b[0], a[1], b[1]}}, right.word[0], right.word[1]);
          Mma(T{}, sums.sum[0][tile], {{a[2], b[2], a[3], b[3]}}, right.word[2], right.word[3]);
        }
      }
    }
    Sums::ForEach([&](int row, int column) {
      if (column < 2 * tiles_)
        partials(Warp())[Sums::Row(row) * pitch() + Sums::Column(column)] = sums(row, column);
    });
    SyncBlock();
  }

  // Of the last product. Going forward, a cell has one for each gate.
  SEQFUSE_DEVICE float Result(const Cell& cell, int gate = 0) const {
    float sum = 0;
    SEQFUSE_UNROLL
    for (int warp = 0; warp < kWarps; ++warp)
      sum += partials(warp)[cell.first_sum + gate * division_.units];
    return sum;
  }

  // Writes part of the operand that Multiply(round) is to take. Publish() must follow.
  SEQFUSE_DEVICE void Offer(int64_t round, const Cell& cell, int gate, float value) const {
    division_.operands.At<uint16_t>(round % 2, direction_, cell.at.sample,
                                    0)[gate * layer_.hidden + cell.at.column] =
        static_cast<uint16_t>(NarrowPair(T{}, value, 0));
  }
  SEQFUSE_DEVICE void Publish() const {
    SyncBlock();
    if (Thread() == 0) RaiseCount(counter());
  }

 private:
  SEQFUSE_DEVICE int pitch() const { return division_.columns + kPadding; }
  SEQFUSE_DEVICE uint32_t* counter() const { return division_.counters.At<uint32_t>(group_, 0); }
  // [warps, samples, pitch]
  SEQFUSE_DEVICE float* partials(int warp) const {
    return reinterpret_cast<float*>(SharedMemory()) + warp * kSamples * pitch();
  }
  // [depth_steps, tiles, lanes]
  SEQFUSE_DEVICE Words* fragments() const { return reinterpret_cast<Words*>(partials(kWarps)); }

  const LstmLayer& layer_;
  const Division& division_;
  int64_t group_, direction_, first_sample_, first_unit_;
  int tiles_;
};

template <class Visit>
SEQFUSE_DEVICE void ForEachCell(const Visit& visit) {
  SEQFUSE_UNROLL
  for (int number = 0; number < kCells; ++number) visit(number);
}

// Between the product and Publish() lies the path that every step waits for. So in both kernels,
// whatever does not need the product is read before it, and results are written after publishing.
template <class T>
struct ForwardKernel {
  LstmForward pass;
  Division division;

  SEQFUSE_DEVICE void operator()(int64_t block) const {
    const LstmLayer& layer = pass.layer;
    const Member<T, 4 * Persistence::kMaxUnits> member(layer, division, block);
    static_assert(kCells == 2);
    const typename decltype(member)::Cell cells[kCells] = {member.CellAt(0), member.CellAt(1)};
    float c[kCells], factor[kCells], offset[kCells][4];
    ForEachCell([&](int i) {
      const StateElement& at = cells[i].at;
      c[i] = pass.c.Get(at.direction, at.sample, at.column);
      factor[i] = layer.RecurrentFactor(at.direction, at.sample, at.column);
      SEQFUSE_UNROLL
      for (int gate = 0; gate < 4; ++gate)
        offset[i][gate] = layer.Vector(at.direction, kOffset)[gate * layer.hidden + at.column];
    });

    SEQFUSE_ROLLED
    for (int64_t taken = 0; taken < layer.steps; ++taken) {
      const auto is_live = [&](int i) {
        return cells[i].exists && taken < cells[i].at.walk.length;
      };
      float products[kCells][4], h[kCells];
      bool carries[kCells];
      ForEachCell([&](int i) {
        const StateElement& at = cells[i].at;
        if (!is_live(i)) return;
        const float* from_x =
            pass.from_x.At<float>(at.direction, at.walk.Step(taken), at.sample, at.column);
        SEQFUSE_UNROLL
        for (int gate = 0; gate < 4; ++gate) products[i][gate] = from_x[gate * layer.hidden];
        carries[i] = layer.Carries(at.walk, taken, at.sample);
      });
      member.Multiply(taken);
      ForEachCell([&](int i) {
        if (!is_live(i)) return;
        float pre_activation[4];
        SEQFUSE_UNROLL
        for (int gate = 0; gate < 4; ++gate) {
          products[i][gate] += member.Result(cells[i], gate);
          pre_activation[gate] = products[i][gate] + offset[i][gate];
        }
        const Gates gates = layer.Cell(pre_activation, c[i]);
        c[i] = gates.cell, h[i] = gates.o * tanhf(gates.cell);
        member.Offer(taken + 1, cells[i], 0, carries[i] ? h[i] * factor[i] : 0);
      });
      member.Publish();
      ForEachCell([&](int i) {
        const StateElement& at = cells[i].at;
        if (!is_live(i)) return cells[i].exists ? pass.EmitPadding(at, taken) : void();
        float* saved =
            pass.saved_products.At<float>(at.unit, at.walk.Step(taken), at.sample, at.column);
        SEQFUSE_UNROLL
        for (int gate = 0; gate < 4; ++gate) {
          if (pass.saved_products) saved[gate * layer.hidden] = products[i][gate];
        }
        pass.EmitH(at, taken, h[i]);
        pass.EmitC(at, taken, c[i]);
        if (!carries[i]) c[i] = 0;
      });
    }
  }
};

template <class T>
struct BackwardKernel {
  LstmBackwardPass pass;
  Division division;

  SEQFUSE_DEVICE void operator()(int64_t block) const {
    const LstmLayer& layer = pass.layer;
    const Member<T, Persistence::kMaxUnits> member(layer, division, block);
    const typename decltype(member)::Cell cells[kCells] = {member.CellAt(0), member.CellAt(1)};
    float factor[kCells], grad_c[kCells] = {}, grad_offset[kCells][4] = {};
    ForEachCell([&](int i) {
      factor[i] =
          layer.RecurrentFactor(cells[i].at.direction, cells[i].at.sample, cells[i].at.column);
    });

    SEQFUSE_ROLLED
    for (int64_t round = 0; round < layer.steps; ++round) {
      const int64_t taken = layer.steps - 1 - round;
      const auto is_live = [&](int i) {
        return cells[i].exists && taken < cells[i].at.walk.length;
      };
      Gates gates[kCells];
      float squashed[kCells], of_h[kCells], of_c[kCells];
      bool carries[kCells];
      ForEachCell([&](int i) {
        const StateElement& at = cells[i].at;
        if (!is_live(i)) return;
        const int64_t step = at.walk.Step(taken);
        float pre_activation[4];
        SEQFUSE_UNROLL
        for (int gate = 0; gate < 4; ++gate) {
          const int64_t column = gate * layer.hidden + at.column;
          float sum = *pass.products[0].At<float>(at.direction, step, at.sample, column);
          if (pass.products[1])
            sum += *pass.products[1].At<float>(at.direction, step, at.sample, column);
          pre_activation[gate] = sum + layer.Vector(at.direction, kOffset)[column];
        }
        of_h[i] = pass.OfH(at, taken, 0), of_c[i] = pass.OfC(at, taken, grad_c[i]);
        carries[i] = layer.Carries(at.walk, taken, at.sample);
        gates[i] = layer.Cell(pre_activation,
                              pass.CellBefore(at.unit, at.sample, at.walk, taken).Get(at.column));
        squashed[i] = tanhf(gates[i].cell);
      });
      member.Multiply(round);
      Gates::Gradients gradients[kCells] = {};
      ForEachCell([&](int i) {
        if (!is_live(i)) return;
        if (carries[i]) of_h[i] += member.Result(cells[i]) * factor[i];
        gradients[i] =
            gates[i].Backward(of_c[i] + of_h[i] * gates[i].o * (1 - squashed[i] * squashed[i]),
                              of_h[i] * squashed[i]);
        grad_c[i] = gradients[i].c_in;
        SEQFUSE_UNROLL
        for (int gate = 0; gate < 4; ++gate)
          member.Offer(round + 1, cells[i], gate, gradients[i].gate[gate]);
      });
      member.Publish();
      ForEachCell([&](int i) {
        const StateElement& at = cells[i].at;
        if (!cells[i].exists) return;
        uint16_t* result = pass.grad_products[0].At<uint16_t>(
            at.direction, is_live(i) ? at.walk.Step(taken) : taken, at.sample, at.column);
        SEQFUSE_UNROLL
        for (int gate = 0; gate < 4; ++gate) {
          grad_offset[i][gate] += gradients[i].gate[gate];
          result[gate * layer.hidden] =
              static_cast<uint16_t>(NarrowPair(T{}, gradients[i].gate[gate], 0));
        }
      });
    }

    member.Multiply(layer.steps);
    ForEachCell([&](int i) {
      const StateElement& at = cells[i].at;
      if (!cells[i].exists) return;
      pass.grad_h.Set(member.Result(cells[i]), at.direction, at.sample, at.column);
      pass.grad_c.Set(grad_c[i], at.direction, at.sample, at.column);
      SEQFUSE_UNROLL
      for (int gate = 0; gate < 4; ++gate)
        pass.grad_vectors.Set(grad_offset[i][gate], at.direction, at.sample,
                              gate * layer.hidden + at.column);
    });
  }
};

template <template <class> class Kernel, class Pass>
void LaunchGroups(Queue queue, const Persistence& plan, const Pass& pass, const Tensor& weights) {
  queue.together = true;
  for (int64_t first = 0; first < plan.groups; first += plan.groups_at_once) {
    const Division division = {plan.units,
                               plan.columns,
                               static_cast<int>(DivideUp(plan.depth, kDepthStep)),
                               static_cast<int>(plan.group_size),
                               first,
                               weights,
                               plan.operands,
                               plan.counters};
    const int64_t blocks = Min(plan.groups - first, plan.groups_at_once) * plan.group_size;
    if (weights.dtype == DType::kFloat16) {
      Launch(queue, blocks, Kernel<Float16>{pass, division}, plan.shared_bytes);
    } else {
      Launch(queue, blocks, Kernel<BFloat16>{pass, division}, plan.shared_bytes);
    }
  }
}

}  // namespace

// The fewest launches win, and then the fewest units to a block, which is the shortest step.
std::optional<Persistence> Persistence::For(Context& context, const LstmLayer& layer,
                                            bool backward) {
  constexpr int64_t kMaxLaunches = 4;  // A batch that needs more keeps cuBLAS busy enough.
  if (layer.normed() || layer.projects || SizeOf(context.data()) != 2) return std::nullopt;
  std::optional<Persistence> best;
  int64_t fewest = kMaxLaunches + 1;
  for (int units = 8; units <= kMaxUnits; units += 8) {
    Persistence plan = {.units = units,
                        .columns = backward ? units : 4 * units,
                        .depth = backward ? 4 * layer.hidden : layer.hidden,
                        .group_size = DivideUp(layer.hidden, units),
                        .groups = layer.directions * DivideUp(layer.batch, kSamples)};
    plan.groups_at_once = Multiprocessors() / plan.group_size;
    plan.shared_bytes = kWarps * kSamples * (plan.columns + kPadding) * int64_t{sizeof(float)} +
                        RoundUp(plan.depth, kDepthStep) * plan.columns * 2;
    if (plan.groups_at_once == 0 || plan.shared_bytes > MaxSharedBytes()) continue;
    const int64_t launches = DivideUp(plan.groups, plan.groups_at_once);
    if (launches < fewest) best = plan, fewest = launches;
  }
  if (!best) return best;
  best->operands = context.Scratch(
      context.data(), {2, layer.directions, layer.batch, RoundUp(best->depth, kDepthStep)});
  best->counters = context.Scratch(DType::kFloat32, {best->groups, 32});
  return best;
}

void Persistence::Reset(Queue queue) const {
  Fill(queue, operands, 0);
  Fill(queue, counters, 0);
}

void Persistence::Forward(Queue queue, const LstmForward& pass, const Tensor& weights) const {
  LaunchGroups<ForwardKernel>(queue, *this, pass, weights);
}

void Persistence::Backward(Queue queue, const LstmBackwardPass& pass, const Tensor& weights) const {
  LaunchGroups<BackwardKernel>(queue, *this, pass, weights.Transposed());
}

}  // namespace seqfuse::cuda
