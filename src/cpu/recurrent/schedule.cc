#include "cpu/recurrent/schedule.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "platform/caches.h"
#include "platform/crowding.h"

namespace seqfuse::cpu {
namespace {

// A thread's share of the recurrent weights repays two barriers a step from this many on. Half as
// many would between cores that share a last-level cache, but not between those that do not.
constexpr int64_t kWeightsWorthSharing = 64 << 10;

constexpr double kCyclesOfAnyToken = 32;  // However few weights there are.

int64_t RecurrentWeights(const CellShape& cell) {
  return (cell.recurrent_gates.size() + cell.unprojected_size) * cell.h_size;
}

// Weights that come from further out at every step need enough rows to pay for the trip.
int64_t FewestRowsOfASlice(const CellShape& cell) {
  const bool stay = 4 * RecurrentWeights(cell) <= Caches().second_level * 3 / 4;
  return stay ? 1 : 24;
}

}  // namespace

SortedBatch::SortedBatch(Context& context, const Recurrence& recurrence)
    : r_(recurrence),
      samples_(context.Shared<int64_t>(r_.batch)),
      starts_(r_.packing == Packing::kBySample ? context.Shared<int64_t>(2, r_.batch) : samples_),
      tokens_before_(context.Shared<int64_t>(r_.steps + 1)) {}

void SortedBatch::Sort() {
  const int64_t batch = r_.batch;
  std::iota(samples_, samples_ + batch, 0);
  if (r_.lengths) {
    std::sort(samples_, samples_ + batch, [&](int64_t a, int64_t b) {
      return std::pair(r_.Length(b), a) < std::pair(r_.Length(a), b);
    });
  }
  CountTokens(batch);
  whole_ = {tokens_before_, tokens(), 0};
  if (r_.packing != Packing::kBySample) return;
  int64_t* of_samples = starts_ + batch;
  for (int64_t sample = 0, start = 0; sample < batch; start += r_.Length(sample++))
    of_samples[sample] = start;
  for (int64_t place = 0; place < batch; ++place) starts_[place] = of_samples[samples_[place]];
}

SortedBatch SortedBatch::Band(Range places, int64_t* scratch) const {
  SortedBatch band = *this;
  band.samples_ += places.begin, band.starts_ += places.begin, band.whole_.first += places.begin;
  band.tokens_before_ = scratch;
  band.CountTokens(places.size());
  return band;
}

void SortedBatch::CountTokens(int64_t places) {
  longest_ = places > 0 ? r_.Length(samples_[0]) : 0;
  tokens_before_[0] = 0;
  for (int64_t step = 0, running = places; step < longest_; ++step) {
    while (r_.Length(samples_[running - 1]) <= step) --running;
    tokens_before_[step + 1] = tokens_before_[step] + running;
  }
}

int RecurrentThreads(int available, const Recurrence& r, const SortedBatch& sorted) {
  const int64_t recurrent_weights = RecurrentWeights(r.cell);
  const int64_t weights = recurrent_weights + r.cell.gates() * r.input_size;
  const double cycles = double(r.layers * r.directions) *
                        double(sorted.tokens() + 4 * sorted.longest()) *
                        (double(weights) / 16 + kCyclesOfAnyToken);
  const int64_t threads = ThreadsFor(available, cycles);
  if (threads == 1) return 1;
  if (LockstepPays()) {
    const int64_t most = std::max({int64_t{1}, r.batch, recurrent_weights / kWeightsWorthSharing});
    return static_cast<int>(std::min(threads, r.directions * most));
  }
  // Only as many as can each take slices of their own.
  const int64_t slices = std::max<int64_t>(1, r.batch / FewestRowsOfASlice(r.cell));
  return static_cast<int>(std::min(threads <= slices ? threads : RoundDown(threads, r.directions),
                                   r.directions * slices));
}

void ForEachSlice(const Team& team, const Recurrence& r, int64_t most_rows,
                  FunctionRef<void(const Team&, const BatchSlice&)> body) {
  const int64_t batch = r.batch, directions = r.directions;
  const int side_by_side = team.size() % directions == 0 ? static_cast<int>(directions) : 1;
  const int threads = team.size() / side_by_side;

  const int64_t fewest_rows = FewestRowsOfASlice(r.cell);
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
