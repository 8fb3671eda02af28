#include "support/hostile_values.h"

#include <cmath>

#include "base/scalar.h"
#include "support/problems.h"

namespace seqfuse::test {
namespace {

// A softmax or a gate turns a huge parameter into a problem that has no right answer in float32:
// the last bit of a sum decides which key wins, or which way a recurrence goes. So does huge data
// where 16-bit roundings lie between it and the softmax.
bool MayBeHuge(const Argument& input, const Conditioning& conditioning, DType data) {
  if (conditioning.degree == 0) return true;
  return !input.slot->has(detail::kLearned) && (conditioning.degree == 1 || SizeOf(data) > 2);
}

// As large as keeps the true results, and what 16-bit stages pass on, within the dtype.
double Huge(const Conditioning& conditioning, Random& random) {
  if (random.data() == DType::kFloat16) return conditioning.stages > 2 ? 0x1p5 : 0x1p8;
  // The squares of the second overflow float32.
  return conditioning.degree > 0 || conditioning.multiplies_data ? 0x1p30
                                                                 : random.Pick({0x1p30, 0x1p80});
}

double ValueFor(Hostility::Kind kind, const Conditioning& conditioning, Random& random) {
  switch (kind) {
    case Hostility::kHuge:
      return Huge(conditioning, random);
    case Hostility::kTiny:
      return random.data() == DType::kFloat16 ? 0x1p-18 : random.Pick({0x1p-40, 0x1p-132});
    case Hostility::kConstant:
      return random.Pick({0.0, -0.0, 0.1, -0.1});
    case Hostility::kInfinite:
      return random.Pick({HUGE_VAL, -HUGE_VAL});
    default:
      return NAN;
  }
}

}  // namespace

Hostility Hostility::Inflict(const ErasedProblem& problem, Random& random, bool huge) {
  const Kind kind = random.Pick({huge ? kHuge : kNan, kTiny, kConstant, kInfinite, kNan});
  std::vector<Argument> inputs = Arguments(*problem.forward, problem.tensors.get());
  std::erase_if(inputs, [&](const Argument& input) {
    return !input.slot->differentiable() ||
           (kind == kHuge && !MayBeHuge(input, problem.conditioning, random.data()));
  });
  Hostility hostility = {kind, "grad.y", ValueFor(kind, problem.conditioning, random)};
  if (inputs.empty() || random.Chance(0.15)) return hostility;
  // The first is the data, which deserves more turns than each of twenty parameters.
  const Argument& victim =
      inputs[random.Chance(0.3) ? 0 : random.Between(0, std::ssize(inputs) - 1)];
  hostility.victim = victim.name;
  hostility.Spoil(victim.tensor, random);
  return hostility;
}

void Hostility::Spoil(const Tensor& tensor, Random& random) const {
  const Tensor stored = Stored(tensor);
  std::vector<double> values = Values(stored);
  if (values.empty()) return;
  if (kind == kInfinite || kind == kNan) {
    for (int64_t count = random.Between(1, 2); count > 0; --count) {
      values[random.Between(0, std::ssize(values) - 1)] = value;
    }
  } else {
    for (double& element : values) element = kind == kConstant ? value : element * value;
  }
  // Copy() would flush subnormals if it had to convert them.
  const Array converted(stored.dtype, stored.shape);
  WithElementType(stored.dtype, [&]<class T>(T) {
    std::ranges::transform(values, converted.pointer<T>(), Convert<T, double>);
  });
  Copy(converted, stored);
}

std::ostream& operator<<(std::ostream& out, const Hostility& hostility) {
  constexpr std::array kNames = {"", "huge", "tiny", "constant", "infinite", "nan"};
  if (hostility.kind == Hostility::kNone) return out;
  return out << ", " << kNames[hostility.kind] << ' ' << hostility.victim << " (" << hostility.value
             << ')';
}

}  // namespace seqfuse::test
