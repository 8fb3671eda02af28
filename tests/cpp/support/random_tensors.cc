#include "support/random_tensors.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <string>

#include "base/scalar.h"

namespace seqfuse::test {
namespace {

constexpr uint8_t kPoison = 0xFF;  // A NaN in every float dtype.
constexpr int64_t kGuardElements = 67;

}  // namespace

double Rounds() {
  const char* setting = std::getenv("SEQFUSE_TEST_ROUNDS");
  return setting != nullptr ? std::stod(setting) : 1;
}

std::vector<int> Seeds(double in_a_round) {
  if (const char* only = std::getenv("SEQFUSE_TEST_SEED")) return {std::stoi(only)};
  std::vector<int> seeds(static_cast<size_t>(std::ceil(in_a_round * Rounds())));
  std::iota(seeds.begin(), seeds.end(), 0);
  return seeds;
}

std::vector<double> Values(const Tensor& tensor) {
  std::vector<double> values(tensor.size());
  Copy(tensor, Tensor(values.data(), tensor.shape));
  return values;
}

void Assign(const Tensor& tensor, const std::vector<double>& values) {
  Copy(Tensor(values.data(), tensor.shape), tensor);
}

Array FromValues(const Shape& shape, const std::vector<double>& values, DType dtype) {
  Array array(dtype, shape);
  Assign(array, values);
  return array;
}

Tensor Expanded(Tensor tensor, const Shape& shape) {
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (tensor.shape[axis] != shape[axis]) tensor.strides[axis] = 0;
  }
  tensor.shape = shape;
  return tensor;
}

Tensor Stored(Tensor tensor) {
  for (int axis = 0; axis < tensor.ndim(); ++axis) {
    if (tensor.strides[axis] == 0) tensor.shape[axis] = std::min<int64_t>(tensor.shape[axis], 1);
  }
  return tensor;
}

int64_t Random::Between(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(engine_() % static_cast<uint64_t>(high - low + 1));
}

bool Random::Chance(double probability) { return double(Between(0, 9999)) < probability * 10000; }

int64_t Random::Size(int64_t most, int64_t least) {
  if (Chance(0.02)) return least;
  const int64_t edge = Pick<int64_t>({4, 6, 8, 12, 16, 24, 32, 64, 96, 128, 256, 512, 768, 1024});
  const int64_t size = Chance(0.3)                  ? Between(1, 9)
                       : edge < most && Chance(0.7) ? edge + Between(-1, 1)
                                                    : Between(1, most);
  return std::clamp(size, least, most);
}

Shape Random::Leading(int64_t most) {
  switch (Between(0, 7)) {
    case 0:
      return {};
    case 1:
    case 2:
      return {Between(1, 3), Size(most / 3)};
    case 3:
      return {Size(most / 6), 2, Between(1, 3)};
    default:
      return {Size(most)};
  }
}

Tensor Random::Poisoned(const Shape& shape, DType dtype, int64_t skew) {
  std::vector<int> inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  const bool odd = Chance(0.4);
  if (odd && Chance()) std::shuffle(inner_first.begin(), inner_first.end(), engine_);
  Shape strides = shape;
  int64_t span = odd && Chance(0.2) ? 2 : 1;
  const int64_t before = kGuardElements + Between(0, 15);
  int64_t origin = before;
  for (const int axis : inner_first) {
    const bool reversed = odd && Chance(0.15);
    strides[axis] = reversed ? -span : span;
    if (reversed) origin += span * std::max<int64_t>(shape[axis] - 1, 0);
    span *= std::max<int64_t>(shape[axis], 1) + (odd && Chance() ? Between(1, 3) : 0);
  }
  auto& [bytes, tensor] = buffers_.emplace_back();
  bytes.assign((span + 3 * kGuardElements) * SizeOf(dtype), kPoison);
  tensor = Tensor(bytes.data() + origin * SizeOf(dtype) + skew, dtype, shape, strides);
  // Under AddressSanitizer, even reading the guards on either side is an error.
  [[maybe_unused]] const size_t end = (before + span) * SizeOf(dtype) + skew;
  ASAN_POISON_MEMORY_REGION(bytes.data(), before * SizeOf(dtype));
  ASAN_POISON_MEMORY_REGION(bytes.data() + end, bytes.size() - end);
  return tensor;
}

Tensor Random::With(const Shape& shape, DType dtype, const std::function<double()>& next) {
  const Tensor tensor = Poisoned(shape, dtype);
  std::vector<double> values(tensor.size());
  std::ranges::generate(values, next);
  Assign(tensor, values);
  return tensor;
}

Tensor Random::Normal(const Shape& shape, double deviation, std::optional<DType> dtype) {
  // The values are the same in every dtype, so that float64 can be given the very same problem.
  std::normal_distribution<double> normal(0, deviation);
  const DType type = dtype.value_or(data_);
  return With(shape, type, [&] { return double(static_cast<float>(normal(engine_))); });
}

Tensor Random::Data(const Shape& shape) {
  if (shape.size() < 2 || !Chance(0.05)) return Normal(shape);
  Shape stored = shape;
  stored[static_cast<int>(Between(0, shape.size() - 2))] = 1;
  return Expanded(Normal(stored), shape);
}

Tensor Random::Weight(int64_t out, int64_t in) {
  return Normal({out, in}, 1 / std::sqrt(double(in + 1)));
}

Tensor Random::Parameter(const Shape& shape) {
  return Normal(shape, 1, Chance() ? data_ : AccumulatorOf(data_));
}

Tensor Random::Integers(const Shape& shape, int64_t low, int64_t high) {
  return With(shape, Pick({DType::kInt32, DType::kInt64}),
              [&] { return double(Between(low, high)); });
}

Tensor Random::Flags(const Shape& shape, double probability, DType dtype) {
  return With(shape, dtype, [&] { return Chance(probability) ? 1.0 : 0.0; });
}

Tensor Random::Offsets(int64_t samples, int64_t tokens) {
  const Tensor offsets = Integers({samples + 1}, 0, tokens);
  std::vector<double> cuts = Values(offsets);
  std::ranges::sort(cuts);
  cuts.front() = 0;
  cuts.back() = double(tokens);
  Assign(offsets, cuts);
  return offsets;
}

Tensor Random::Seed() {
  const Tensor seed = Poisoned({}, DType::kInt64);
  seed.at<int64_t>() = static_cast<int64_t>(engine_());
  return seed;
}

Shape Random::Broadcast(Shape shape) {
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (Chance(axis + 1 == shape.size() ? 0.1 : 0.4)) shape[axis] = 1;
  }
  return shape;
}

std::span<Tensor> Random::List(int64_t count, const std::function<Tensor(int64_t)>& make) {
  std::vector<Tensor> entries;
  entries.reserve(count);
  for (int64_t i = 0; i < count; ++i) entries.push_back(make(i));
  return lists_.emplace_back(std::move(entries));
}

bool Random::GuardsIntact() {
  return std::ranges::all_of(buffers_, [](auto& buffer) {
    const auto& [bytes, tensor] = buffer;
    int64_t poison = -1;
    Tensor source(&poison, tensor.dtype, tensor.shape);
    for (int axis = 0; axis < source.ndim(); ++axis) source.strides[axis] = 0;
    if (tensor.dtype == DType::kBool) return true;  // 0xFF is no bool, and none is an output.
    ASAN_UNPOISON_MEMORY_REGION(bytes.data(), bytes.size());
    Copy(source, tensor);
    return std::ranges::all_of(bytes, [](uint8_t byte) { return byte == kPoison; });
  });
}

}  // namespace seqfuse::test
