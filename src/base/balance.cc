#include "base/balance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/copy.h"
#include "base/int8_format.h"
#include "platform/team.h"

namespace seqfuse {
namespace {

// With more to gain than this, the inputs have different units. Of a trained transformer's weights,
// hardly any has but a head such as GPT-2's.
constexpr double kGainOfMixedUnits = 2;
constexpr int kRefinements = 3;
// A column is small if the median one is this many times its size. A nearly square weight needs
// more reason, since attention's projections would stop sharing their rounded input.
constexpr double kSmallColumn = 4, kSmallColumnOfSquare = 10;
// These are in multiples of the weight's root mean square, which chance alone keeps below 6. An
// entry of the first size makes a massive activation, and one of the second reads it.
constexpr double kPeakThatWrites = 25, kPeakThatReads = 8;
// The input that is read so is shrunk by this. More would spoil the output that has the entry.
constexpr float kShrinkage = 3;
constexpr double kLeastFactor = 0x1p-100;

using Columns = std::vector<double>;  // A value for each input.

double Mean(const Columns& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / double(values.size());
}

struct Spread {
  Columns means;                     // 0, unless most outputs share it.
  Columns squares, centred_squares;  // Their means, before and after `means` are subtracted.
  Columns peaks;                     // The largest square.

  // By how much balancing divides the error, if each input is as large as its centred weights are
  // small.
  double Gain() const {
    double inputs = 0;
    for (const double square : centred_squares) inputs += 1 / square;
    return std::sqrt(Mean(squares) * inputs / double(squares.size()));
  }
};

void Read(const Tensor& weight, int64_t output, Range inputs, float* to) {
  CopyStrip({weight.pointer(output, inputs.begin), weight.dtype, weight.strides[1]},
            {to, DType::kFloat32}, inputs.size(), false);
}

// Every weight that is packed pays for this pass, so it sums a few rows at a time in float32.
void AddUp(const Tensor& weight, Range inputs, Spread& spread) {
  constexpr int64_t kRows = 32, kColumns = 1024;
  for (int64_t output = 0; output < weight.shape[0]; output += kRows) {
    for (int64_t first = inputs.begin; first < inputs.end; first += kColumns) {
      const Range some = inputs.From(first, kColumns);
      float row[kColumns], sums[kColumns] = {}, squares[kColumns] = {}, peaks[kColumns] = {};
      for (int64_t at = output; at < std::min(output + kRows, weight.shape[0]); ++at) {
        Read(weight, at, some, row);
        for (int64_t i = 0; i < some.size(); ++i) {
          const float square = row[i] * row[i];
          sums[i] += row[i];
          squares[i] += square;
          peaks[i] = square > peaks[i] ? square : peaks[i];
        }
      }
      for (int64_t i = 0; i < some.size(); ++i) {
        spread.means[first + i] += sums[i];
        spread.squares[first + i] += squares[i];
        spread.peaks[first + i] = std::max(spread.peaks[first + i], double{peaks[i]});
      }
    }
  }
}

Spread Measure(const Tensor& weight) {
  const int64_t inputs = weight.shape[1];
  const auto outputs = double(weight.shape[0]);
  Spread spread = {Columns(inputs), Columns(inputs), Columns(inputs), Columns(inputs)};
  Parallel(ThreadsFor(ResolveThreads(0), double(weight.size())),
           [&](const Team& team) { AddUp(weight, team.Share(inputs, 16), spread); });
  for (int64_t i = 0; i < inputs; ++i) {
    const double mean = spread.means[i] / outputs, square = spread.squares[i] / outputs;
    // Beyond twice the deviation. No fewer than four rows in five can make it so.
    const bool shared = 5 * mean * mean > 4 * square;
    spread.means[i] = shared ? static_cast<float>(mean) : 0;
    spread.squares[i] = square;
    spread.centred_squares[i] = shared ? std::max(0.0, square - mean * mean) : square;
  }
  return spread;
}

// Measures again with every row brought to one size, since each output has a scale of its own and a
// large one must not speak for the rest. It is a step of Sinkhorn's iteration. A zero says nothing
// of units, and does not count.
void Refine(const Tensor& weight, Spread& spread) {
  const int64_t inputs = weight.shape[1];
  Columns inverses(inputs), counts(inputs), centred(inputs);
  for (int64_t i = 0; i < inputs; ++i) {
    inverses[i] = spread.centred_squares[i] == 0 ? 0 : 1 / spread.centred_squares[i];
    spread.squares[i] = spread.centred_squares[i] = 0;
  }
  std::vector<float> row(inputs);
  for (int64_t output = 0; output < weight.shape[0]; ++output) {
    Read(weight, output, {0, inputs}, row.data());
    double size = 0, count = 0;
    for (int64_t i = 0; i < inputs; ++i) {
      centred[i] = (row[i] - spread.means[i]) * (row[i] - spread.means[i]);
      size += centred[i] * inverses[i];
      count += centred[i] != 0 ? 1 : 0;
    }
    const double importance = size == 0 ? 1 : count / size;
    for (int64_t i = 0; i < inputs; ++i) {
      spread.squares[i] += double{row[i]} * row[i] * importance;
      spread.centred_squares[i] += centred[i] * importance;
      counts[i] += row[i] != 0 ? 1 : 0;
    }
  }
  for (int64_t i = 0; i < inputs; ++i) {
    spread.squares[i] /= std::max(1.0, counts[i]);
    spread.centred_squares[i] /= std::max(1.0, counts[i]);
  }
}

// Those that make all the columns one size.
std::vector<float> EvenFactors(const Columns& squares) {
  const double largest = std::ranges::max(squares);
  std::vector<float> factors;
  for (const double square : squares) {
    const double factor = square == 0 ? 0 : std::sqrt(square / largest);
    factors.push_back(static_cast<float>(std::max(factor, kLeastFactor)));
  }
  return factors;
}

bool HasSmallColumn(Columns squares, double ratio) {
  const auto median = squares.begin() + std::ssize(squares) / 2;
  std::ranges::nth_element(squares, median);
  return std::ranges::min(squares) * ratio * ratio < *median;
}

// The few columns with the largest entries, if those are beyond `peak`.
std::vector<int64_t> PeakedColumns(Spread spread, double peak) {
  const double least = peak * peak * Mean(spread.squares);
  std::vector<int64_t> columns;
  while (std::ssize(columns) < kMostExactInputs) {
    const auto largest = std::ranges::max_element(spread.peaks);
    if (*largest <= least) break;
    columns.push_back(largest - spread.peaks.begin());
    *largest = 0;
  }
  return columns;
}

}  // namespace

std::optional<Balance> BalanceOf(const Tensor& weight) {
  const int64_t outputs = weight.shape[0], inputs = weight.shape[1];
  Spread spread = Measure(weight);
  if (!std::isfinite(Mean(spread.squares))) return {};
  if (spread.Gain() > kGainOfMixedUnits) {
    for (int i = 0; i < kRefinements; ++i) Refine(weight, spread);
    if (!std::isgreater(spread.Gain(), kGainOfMixedUnits)) return {};
    return Balance{EvenFactors(spread.centred_squares), {spread.means.begin(), spread.means.end()}};
  }

  const bool contracts = outputs <= MostOutputsForExactInputs(inputs);
  if (!contracts && outputs < 2 * inputs) {
    if (!HasSmallColumn(spread.squares, kSmallColumnOfSquare)) return {};
    return Balance{EvenFactors(spread.squares)};
  }
  const std::vector<float> ones(inputs, 1);
  std::vector<float> factors =
      HasSmallColumn(spread.squares, kSmallColumn) ? EvenFactors(spread.squares) : ones;
  for (const int64_t input : PeakedColumns(spread, contracts ? kPeakThatWrites : kPeakThatReads))
    factors[input] = contracts ? 0 : factors[input] / kShrinkage;
  if (factors == ones) return {};
  return Balance{factors};
}

std::optional<Balance> BalanceOf(const Tensor& weight, std::span<const float> input_sizes) {
  std::optional<Balance> plain = BalanceOf(weight);
  if (input_sizes.empty() || (plain && !plain->means.empty())) return plain;
  const Range all = {0, weight.shape[1]};
  const auto is_exact = [&](int64_t i) { return plain && plain->factors[i] == 0; };
  Columns columns = Measure(weight).squares, inputs(all.end), squares(all.end);
  for (int64_t i = 0; i < all.end; ++i) {
    columns[i] = is_exact(i) ? 0 : std::sqrt(columns[i]);
    inputs[i] = is_exact(i) ? 0 : input_sizes[i];
  }
  // An input that happened to be quiet may not always be.
  const double least_column = 0.02 * Mean(columns), least_input = 0.02 * Mean(inputs);
  if (!std::isnormal(least_column * least_input)) return plain;
  for (int64_t first = 0; first < all.end; first += kRotatedBlock) {
    // The blocks of a run share a scale, so each is then brought to one size.
    const Range block = all.From(first, kRotatedBlock);
    double size = 0;
    for (int64_t i = block.begin; i < block.end; ++i) {
      squares[i] = (columns[i] + least_column) / (inputs[i] + least_input);
      size += (columns[i] + least_column) * (inputs[i] + least_input);
    }
    for (int64_t i = block.begin; i < block.end; ++i) squares[i] *= size;
  }
  Balance balance = {EvenFactors(squares)};
  for (int64_t i = 0; i < all.end; ++i) balance.factors[i] *= is_exact(i) ? 0 : 1;
  return balance;
}

}  // namespace seqfuse
