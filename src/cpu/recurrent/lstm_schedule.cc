#include "cpu/recurrent/lstm_schedule.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "platform/caches.h"

namespace seqfuse::cpu {
namespace {

// A thread's share of the recurrent weights repays two barriers a step from this many on. Half as
// many would between cores that share a last-level cache, but not between those that do not.
constexpr int64_t kWeightsWorthSharing = 64 << 10;

int64_t RecurrentWeights(const LstmOptions& options) {
  return (options.projection_size ? 5 : 4) * options.state_size * options.output_size();
}

}  // namespace

LengthOrder::LengthOrder(Context& context, const LstmTensors& t)
    : t_(t),
      samples_(context.Shared<int64_t>(t.x.shape[1])),
      tokens_before_(context.Shared<int64_t>(t.x.shape[0] + 1)) {}

void LengthOrder::Sort() {
  const int64_t steps = t_.x.shape[0], batch = t_.x.shape[1];
  const auto length = [&](int64_t sample) {
    return t_.lengths ? t_.lengths.at<int64_t>(sample) : steps;
  };
  std::iota(samples_, samples_ + batch, 0);
  if (t_.lengths) {
    std::sort(samples_, samples_ + batch, [&](int64_t a, int64_t b) {
      return std::pair(length(b), a) < std::pair(length(a), b);
    });
  }
  tokens_before_[0] = 0;
  for (int64_t step = 0, running = batch; step < steps; ++step) {
    while (running > 0 && length(samples_[running - 1]) <= step) --running;
    tokens_before_[step + 1] = tokens_before_[step] + running;
  }
}

int LstmThreads(int available, const LstmTensors& t, const LstmOptions& options) {
  const int64_t steps = t.x.shape[0], batch = t.x.shape[1];
  const int64_t weights = RecurrentWeights(options) + 4 * options.state_size * t.x.shape[2];
  const double cycles = double(options.num_layers * options.directions() * steps) *
                        double(batch + 4) * double(weights) / 16;
  const int64_t per_direction =
      std::max({int64_t{1}, batch, RecurrentWeights(options) / kWeightsWorthSharing});
  return static_cast<int>(
      std::min<int64_t>(ThreadsFor(available, cycles), options.directions() * per_direction));
}

void ForEachStrand(const Team& team, const LstmTensors& t, const LstmOptions& options,
                   int64_t most_rows, FunctionRef<void(const Team&, const Strand&)> body) {
  const int64_t batch = t.x.shape[1], directions = options.directions();
  const int side_by_side = team.size() % directions == 0 ? static_cast<int>(directions) : 1;
  const int threads = team.size() / side_by_side;

  // Weights that come from further out at every step need enough rows to pay for the trip.
  const bool stay = 4 * RecurrentWeights(options) <= Caches().second_level * 3 / 4;
  const int64_t fewest_rows = stay ? 1 : 24;
  int crews = threads;
  while (crews > 1 && (threads % crews != 0 || batch < crews * fewest_rows)) --crews;
  const Team crew = team.Subteam(threads / crews);

  const int64_t strands = std::min(batch, RoundUp(DivideUp(batch, most_rows), crews));
  bool later = false;
  for (int64_t direction = team.index() / threads; direction < directions;
       direction += side_by_side) {
    for (int64_t first = team.index() % threads / crew.size(); first < strands; first += crews) {
      if (std::exchange(later, true)) crew.Barrier();
      const Range run = Range{0, batch}.Part(first, strands);
      body(crew, t.lengths ? Strand{direction, first, strands, DivideUp(batch - first, strands)}
                           : Strand{direction, run.begin, 1, run.size()});
    }
  }
}

}  // namespace seqfuse::cpu
