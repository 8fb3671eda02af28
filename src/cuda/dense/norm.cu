// A team of threads takes a row. A row of whole packs that fits stays in the
// team's registers, and is read once. Any other is read again for each pass, from the caches.
#include "cuda/dense/norm.h"

#include "cuda/kernels.h"
#include "cuda/runtime/functions.h"
#include "cuda/runtime/packs.h"

namespace seqfuse::cuda {
namespace {

// The packs that a thread holds. Backward has two tensors' in flight, and 128 registers for them.
constexpr int HeldPacks(int64_t element_size, bool backward) {
  return backward && element_size == sizeof(float) ? 2 : 4;
}

struct Teams {
  Teams(const Tensor& x, const LayerNormOptions& options, int held, int least_lanes)
      : rows(x.shape[0]),
        width(x.shape[1]),
        inverse_width(1 / static_cast<float>(Max(width, 1))),
        epsilon(static_cast<float>(options.epsilon)),
        rms(options.rms),
        held(held) {
    while (lanes() < least_lanes || (lanes() < kBlock && !fit())) ++shift;
  }

  constexpr int lanes() const { return 1 << shift; }
  constexpr int per_block() const { return kBlock >> shift; }
  constexpr bool fit() const { return width <= lanes() * held * Pack::kSize; }
  constexpr int64_t tiles() const { return DivideUp(rows, per_block()); }

  int64_t rows, width;
  float inverse_width, epsilon;
  bool rms;
  int held;
  int shift = 0;
};

// Two lanes read whole sectors. Dropout takes a quad.
Teams ResidentTeams(const Tensor& x, const LayerNormOptions& options, const Dropout& dropout,
                    bool backward) {
  return {x, options, HeldPacks(SizeOf(x.dtype), backward), dropout.threshold > 0 ? kQuad : 2};
}

// Calls body(T{}) with the type of resident rows, or with AnyType if they cannot be.
template <class Body>
void WithRowType(const Teams& teams, std::initializer_list<View> rows, const View& scale,
                 const View& shift, const Body& body) {
  const auto suits = [&](const View& parameter) {
    return parameter.HasWholePacks(parameter.dtype);
  };
  teams.fit() && suits(scale) && suits(shift) ? WithPackType(rows, body) : body(AnyType{});
}

template <class T>
constexpr bool kIsResident = !std::is_same_v<T, AnyType>;

// It has the data's dtype or float32.
template <class T>
SEQFUSE_DEVICE Pack LoadParameter(const View& parameter, int64_t column) {
  if (kIsResident<T> && parameter.dtype == DType::kFloat32) return parameter.Load<float>(0, column);
  return parameter.Load<T>(0, column);
}

// One thread's share of a row. Past the last row it has none, but still joins in the sums.
template <bool kResident, int kHeld>
class RowShare {
 public:
  SEQFUSE_DEVICE RowShare(const Teams& teams, const Dropout& dropout, int64_t tile)
      : row(tile * teams.per_block() + (Thread() >> teams.shift)),
        teams_(teams),
        dropout_(dropout),
        first_((Thread() & (teams.lanes() - 1)) * Pack::kSize),
        end_(row < teams.rows ? WholeGroups(teams.width) : 0) {
    // The mask is drawn now, while the registers are free.
    const int drawn = kResident && dropout.active() ? static_cast<int>(end_) : 0;
    SEQFUSE_ROLLED
    for (int held = 0, column = first_; column < drawn;
         ++held, column += teams.lanes() * Pack::kSize)
      kept_ |= KeptInPack(dropout, {row}, column) << (Pack::kSize * held);
  }

  SEQFUSE_DEVICE bool exists() const { return row < teams_.rows; }
  SEQFUSE_DEVICE bool leads() const { return exists() && first_ == 0; }

  // Calls visit(the pack's place in registers, its column).
  template <class Visit>
  SEQFUSE_DEVICE void ForEach(const Visit& visit) const {
    const int step = teams_.lanes() * Pack::kSize;
    if constexpr (kResident) {
      SEQFUSE_UNROLL
      for (int held = 0; held < kHeld; ++held) {
        if (first_ + held * step < static_cast<int>(end_)) visit(held, first_ + held * step);
      }
    } else {
      for (int64_t column = first_; column < end_; column += step) visit(0, column);
    }
  }

  SEQFUSE_DEVICE Pack Dropped(const Pack& pack, int held, int64_t column) const {
    if (!dropout_.active()) return pack;
    return pack * DropoutFactors(dropout_, kResident ? kept_ >> (Pack::kSize * held)
                                                     : KeptInPack(dropout_, {row}, column));
  }

  SEQFUSE_DEVICE Pack WithinRow(const Pack& pack, int64_t column) const {
    if (kResident) return column < teams_.width ? pack : Pack{};
    const int count = Clamp(teams_.width - column, 0, Pack::kSize);
    return PackOf([&](int i) { return i < count ? pack[i] : 0; });
  }

  // Takes the moments from `mean` and `variance` if they hold them, and else measures them.
  template <class Read>
  SEQFUSE_DEVICE Moments FindMoments(const View& mean, const View& variance, bool constant,
                                     const Read& read) const {
    Moments moments;
    float unit = 1;
    if (variance && (mean || teams_.rms)) {
      if (exists())
        moments = Moments::Known(teams_.rms ? 0 : mean.Get(row), variance.Get(row), teams_.epsilon);
      if (constant || !AnyOverflows(moments)) return moments;
    }
    SEQFUSE_ROLLED
    for (int attempt = 0; attempt < 2; ++attempt) {
      moments = Measure(unit, read);
      if (attempt == 1 || !AnyOverflows(moments)) break;
      if (!(moments.variance < kInfinity)) unit = Moments::kSmallUnit;
    }
    return moments;
  }

  const int64_t row;

 private:
  // Among the teams that sum together.
  SEQFUSE_DEVICE bool AnyOverflows(const Moments& moments) const {
    const bool overflows = !(moments.variance < kInfinity);
    return teams_.lanes() <= kWarp ? AnyInWarp(overflows) : AnyInBlock(overflows);
  }

  template <class Read>
  SEQFUSE_DEVICE Moments Measure(float unit, const Read& read) const {
    float pivot = 0;
    if (!teams_.rms) {
      ForEach([&](int held, int64_t column) { pivot += Sum(read(held, column) * unit); });
      pivot = TeamSum({pivot}, teams_.lanes()).first * teams_.inverse_width;
    }
    TwoSums sums;
    ForEach([&](int held, int64_t column) {
      const Pack centred = WithinRow(read(held, column) * unit + Splat(-pivot), column);
      sums.first += Sum(centred), sums.second += Sum(centred * centred);
    });
    sums = TeamSum(sums, teams_.lanes());
    if (teams_.rms) sums.first = 0;
    return Moments::Of(pivot, sums, teams_.inverse_width, teams_.epsilon, unit);
  }

  const Teams& teams_;
  const Dropout& dropout_;
  uint32_t kept_ = 0;
  int first_;
  int64_t end_;
};

template <class T>
struct ForwardKernel {
  static constexpr int kHeld = HeldPacks(sizeof(T), false);
  static constexpr bool kResident = kIsResident<T>;

  Teams teams;
  Dropout dropout;
  View x, residual, scale, shift, given_mean, given_variance, y, sum, mean, variance;

  SEQFUSE_DEVICE void operator()(int64_t tile) const {
    const RowShare<kResident, kHeld> share(teams, dropout, tile);
    const int64_t row = share.row;
    const auto combine = [&](const RawPack& of_x, const RawPack& of_residual, int held,
                             int64_t column) {
      const Pack pack = share.Dropped(x.Widen<T>(of_x), held, column);
      return residual ? pack + residual.Widen<T>(of_residual) : pack;
    };
    Pack packs[kHeld] = {};
    if constexpr (kResident) {
      RawPack of_x[kHeld] = {}, of_residual[kHeld] = {};
      share.ForEach([&](int held, int64_t column) {
        of_x[held] = x.Fetch<T>(row, column);
        of_residual[held] = residual.Fetch<T>(row, column);
      });
      share.ForEach([&](int held, int64_t column) {
        packs[held] = combine(of_x[held], of_residual[held], held, column);
      });
    }
    const auto read = [&](int held, int64_t column) {
      return kResident
                 ? packs[held]
                 : combine(x.Fetch<T>(row, column), residual.Fetch<T>(row, column), held, column);
    };

    const Moments moments = share.FindMoments(given_mean, given_variance, true, read);
    share.ForEach([&](int held, int64_t column) {
      const Pack pack = read(held, column);
      Pack result = PackOf([&](int i) { return moments.Normalize(pack[i]); });
      if (scale) result = result * LoadParameter<T>(scale, column);
      if (shift) result = result + LoadParameter<T>(shift, column);
      sum.Store<T>(pack, row, column);
      y.Store<T>(result, row, column);
    });
    if (!share.leads()) return;
    mean.Set(moments.pivot + moments.offset, row);
    variance.Set(moments.variance, row);
  }
};

// Each block takes many rows, and sums the gradients of scale and shift over them. For resident
// rows those sums live in shared memory, since 64 more registers would halve the blocks that fit.
template <class T>
struct BackwardKernel {
  static constexpr int kHeld = HeldPacks(sizeof(T), true);
  static constexpr bool kResident = kIsResident<T>;
  struct alignas(16) HalfPack {
    float value[Pack::kSize / 2];
  };
  using Sums = HalfPack[2][kHeld][2][kBlock];  // The thread is last, to spread over the banks.

  Teams teams;
  Dropout dropout;
  int64_t blocks;
  bool constant_statistics;
  View x, residual, scale, mean, variance, grad_y, grad_sum, grad_x, grad_residual;
  View partials[2];  // Of scale and shift: a row for each block, or if not resident for each team.

  static SEQFUSE_DEVICE Sums& sums() {
    return *reinterpret_cast<Sums*>(SharedMemory() + kTeamSumBytes);
  }
  static SEQFUSE_DEVICE Pack ReadSum(int which, int held, int thread) {
    const HalfPack halves[2] = {sums()[which][held][0][thread], sums()[which][held][1][thread]};
    return PackOf([&](int i) { return halves[i / 4].value[i % 4]; });
  }
  static SEQFUSE_DEVICE void WriteSum(int which, int held, const Pack& sum) {
    sums()[which][held][0][Thread()] = {{sum[0], sum[1], sum[2], sum[3]}};
    sums()[which][held][1][Thread()] = {{sum[4], sum[5], sum[6], sum[7]}};
  }

  SEQFUSE_DEVICE void Accumulate(int which, int held, int64_t block, int64_t column,
                                 const Pack& term) const {
    if (!partials[which]) return;
    if constexpr (kResident) {
      WriteSum(which, held, ReadSum(which, held, Thread()) + term);
    } else {
      partials[which].Store(term, block * teams.per_block() + (Thread() >> teams.shift), column);
    }
  }

  SEQFUSE_DEVICE void TakeRows(int64_t block, int64_t tile) const {
    const RowShare<kResident, kHeld> share(teams, dropout, tile);
    const int64_t row = share.row;
    const auto plus_residual = [&](const Pack& pack, int64_t column) {
      return residual ? pack + residual.Load<T>(row, column) : pack;
    };
    Pack packs[kHeld] = {}, gradients[kHeld] = {};
    RawPack of_grad_y[kHeld] = {};
    if constexpr (kResident) {
      RawPack of_x[kHeld];
      share.ForEach([&](int held, int64_t column) {
        of_x[held] = x.Fetch<T>(row, column);
        of_grad_y[held] = grad_y.Fetch<T>(row, column);
      });
      share.ForEach([&](int held, int64_t column) {
        packs[held] = plus_residual(x.Widen<T>(of_x[held]), column);
      });
    }
    const auto read = [&](int held, int64_t column) {
      return kResident ? packs[held] : plus_residual(x.Load<T>(row, column), column);
    };
    const Moments moments = share.FindMoments(mean, variance, constant_statistics, read);

    // Leaves the normalised pack in `packs` and its gradient in `gradients`. Returns that of y.
    const auto prepare = [&](int held, int64_t column) {
      const Pack pack = read(held, column);
      const Pack incoming =
          grad_y.Widen<T>(kResident ? of_grad_y[held] : grad_y.Fetch<T>(row, column));
      packs[held] =
          share.WithinRow(PackOf([&](int i) { return moments.Normalize(pack[i]); }), column);
      gradients[held] = incoming;
      if (scale) {
        const Pack factors = LoadParameter<T>(scale, column);
        gradients[held] = PackOf([&](int i) { return RoundedProduct(incoming[i], factors[i]); });
      }
      return incoming;
    };
    TwoSums means;
    share.ForEach([&](int held, int64_t column) {
      const Pack incoming = prepare(held, column);
      Accumulate(0, held, block, column, incoming * packs[held]);
      Accumulate(1, held, block, column, incoming);
      means.first += Sum(gradients[held]), means.second += Sum(gradients[held] * packs[held]);
    });
    means = constant_statistics ? TwoSums() : TeamSum(means, teams.lanes());
    means = {teams.rms ? 0 : means.first * teams.inverse_width, means.second * teams.inverse_width};

    share.ForEach([&](int held, int64_t column) {
      if constexpr (!kResident) prepare(held, column);
      Pack result = PackOf([&](int i) {
        return moments.Backward(gradients[held][i], constant_statistics ? 0 : packs[held][i],
                                means);
      });
      if (grad_sum) result = result + grad_sum.Load<T>(row, column);
      grad_residual.Store<T>(result, row, column);
      grad_x.Store<T>(share.Dropped(result, held, column), row, column);
    });
  }

  SEQFUSE_DEVICE void operator()(int64_t block) const {
    const bool sums_in_shared = kResident && (partials[0] || partials[1]);
    for (int i = 0; sums_in_shared && i < 2 * kHeld; ++i) WriteSum(i / kHeld, i % kHeld, {});
    for (int64_t tile = block; tile < teams.tiles(); tile += blocks) TakeRows(block, tile);
    if (!sums_in_shared) return;
    SyncBlock();
    for (int task = Thread(); task < 2 * kHeld * teams.lanes(); task += kBlock) {
      const int lane = task & (teams.lanes() - 1), held = (task >> teams.shift) % kHeld;
      const int which = (task >> teams.shift) / kHeld;
      Pack total = {};
      for (int thread = lane; thread < kBlock; thread += teams.lanes())
        total = total + ReadSum(which, held, thread);
      partials[which].Store(total, block, (held * teams.lanes() + lane) * Pack::kSize);
    }
  }
};

int64_t BackwardBlocks(const Teams& teams) { return Min(teams.tiles(), 2 * Multiprocessors()); }

// `room` is for the partial sums of scale and of shift.
template <class T>
void LaunchBackward(Queue queue, const Teams& teams, const Backward<LayerNormTensors>& t,
                    const Dropout& dropout, std::array<Tensor, 2> room) {
  using Kernel = BackwardKernel<T>;
  constexpr bool kResident = kIsResident<T>;
  const auto& [forward, grad] = t;
  const int64_t blocks = BackwardBlocks(teams);
  for (Tensor& partials : room) {
    partials = partials.Slice(0, 0, kResident ? blocks : blocks * teams.per_block());
    if (!kResident) Fill(queue, partials, 0);
    partials.accumulate = !kResident;
  }
  const bool given = bool(forward.given_variance);
  Launch<kBlock, 2>(
      queue, blocks,
      Kernel{teams,
             dropout,
             blocks,
             given,
             forward.x,
             forward.residual,
             forward.scale,
             given ? forward.given_mean : forward.mean,
             given ? forward.given_variance : forward.variance,
             grad.y,
             grad.sum,
             grad.x,
             grad.residual,
             {room[0], room[1]}},
      kTeamSumBytes + (kResident && (room[0] || room[1]) ? sizeof(typename Kernel::Sums) : 0));
  SumPartials(queue, room[0], grad.scale);
  SumPartials(queue, room[1], grad.shift);
}

}  // namespace

void Normalize(Queue queue, const LayerNormTensors& t, const LayerNormOptions& options,
               const Dropout& dropout) {
  const Teams teams = ResidentTeams(t.x, options, dropout, false);
  WithRowType(teams, {t.x, t.residual, t.y, t.sum}, t.scale, t.shift, [&]<class T>(T) {
    Launch<kBlock, sizeof(T) == 2 ? 3 : 2>(
        queue, teams.tiles(),
        ForwardKernel<T>{teams, dropout, t.x, t.residual, t.scale, t.shift, t.given_mean,
                         t.given_variance, t.y, t.sum, t.mean, t.variance},
        kTeamSumBytes);
  });
}

// Which kernel runs depends on the addresses, so the scratch is enough for either.
void NormalizeBackward(Context& context, const Backward<LayerNormTensors>& t,
                       const LayerNormOptions& options, const Dropout& dropout) {
  const LayerNormTensors& forward = t.forward;
  const LayerNormTensors& grad = t.grad;
  const Teams resident = ResidentTeams(forward.x, options, dropout, true),
              other(forward.x, options, resident.held, kWarp);
  const Shape shape = {BackwardBlocks(other) * other.per_block(), other.width};
  const std::array room = {grad.scale ? PaddedScratch(context, DType::kFloat32, shape) : Tensor(),
                           grad.shift ? PaddedScratch(context, DType::kFloat32, shape) : Tensor()};
  WithRowType(resident, {forward.x, forward.residual, grad.y, grad.sum, grad.x, grad.residual},
              forward.scale, {}, [&]<class T>(T) {
                LaunchBackward<T>(context, kIsResident<T> ? resident : other, t, dropout, room);
              });
}

template <>
void Run(Context& context, const LayerNormTensors& t, const LayerNormOptions& options) {
  Normalize(context, t, options);
}

template <>
void Run(Context& context, const Backward<LayerNormTensors>& t, const LayerNormOptions& options) {
  NormalizeBackward(context, t, options);
}

}  // namespace seqfuse::cuda
