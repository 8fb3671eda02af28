#include "cpu/recurrent/schedule.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "platform/caches.h"

namespace seqfuse::cpu {
namespace {

// A thread's share of the recurrent weights repays two barriers a step from this many on. Half as
// many would between cores that share a last-level cache, but not between those that do not.
constexpr int64_t kWeightsWorthSharing = 64 << 10;

int64_t RecurrentWeights(const CellShape& cell) {
  return (cell.recurrent_gates.size() + cell.unprojected_size) * cell.h_size;
}

}  // namespace

SortedBatch::SortedBatch(Context& context, const Recurrence& recurrence)
    : recurrence_(recurrence),
      samples_(context.Shared<int64_t>(recurrence.batch)),
      tokens_before_(context.Shared<int64_t>(recurrence.steps + 1)) {}

void SortedBatch::Sort() {
  const int64_t steps = recurrence_.steps, batch = recurrence_.batch;
  const Tensor& lengths = recurrence_.lengths;
  const auto length = [&](int64_t sample) { return lengths ? lengths.at<int64_t>(sample) : steps; };
  std::iota(samples_, samples_ + batch, 0);
  if (lengths) {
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

int RecurrentThreads(int available, const Recurrence& r) {
  const int64_t recurrent_weights = RecurrentWeights(r.cell);
  const int64_t weights = recurrent_weights + r.cell.input_gates.size() * r.input_size;
  const double cycles =
      double(r.layers * r.directions * r.steps) * double(r.batch + 4) * double(weights) / 16;
  const int64_t per_direction =
      std::max({int64_t{1}, r.batch, recurrent_weights / kWeightsWorthSharing});
  return static_cast<int>(
      std::min<int64_t>(ThreadsFor(available, cycles), r.directions * per_direction));
}

void ForEachSlice(const Team& team, const Recurrence& r, int64_t most_rows,
                  FunctionRef<void(const Team&, const BatchSlice&)> body) {
  const int64_t batch = r.batch, directions = r.directions;
  const int side_by_side = team.size() % directions == 0 ? static_cast<int>(directions) : 1;
  const int threads = team.size() / side_by_side;

  // Weights that come from further out at every step need enough rows to pay for the trip.
  const bool stay = 4 * RecurrentWeights(r.cell) <= Caches().second_level * 3 / 4;
  const int64_t fewest_rows = stay ? 1 : 24;
  int subteams = threads;
  while (subteams > 1 && (threads % subteams != 0 || batch < subteams * fewest_rows)) --subteams;
  const Team subteam = team.Subteam(threads / subteams);

  const int64_t slices = std::min(batch, RoundUp(DivideUp(batch, most_rows), subteams));
  bool later = false;
  for (int64_t direction = team.index() / threads; direction < directions;
       direction += side_by_side) {
    for (int64_t first = team.index() % threads / subteam.size(); first < slices;
         first += subteams) {
      if (std::exchange(later, true)) subteam.Barrier();
      const Range run = Range{0, batch}.Part(first, slices);
      body(subteam, r.lengths
                        ? BatchSlice{direction, first, slices, DivideUp(batch - first, slices)}
                        : BatchSlice{direction, run.begin, 1, run.size()});
    }
  }
}

}  // namespace seqfuse::cpu
