#include "ops/checks.h"
#include "ops/describe.h"
#include "ops/stack/program.h"
#include "ops/stack/step.h"

namespace seqfuse::detail {
namespace {

using T = StepTensors;

void CheckMemory(const T& t, const Program& program) {
  Require(t.memory || !(t.memory_lengths || t.memory_offsets),
          "memory_lengths and memory_offsets need memory");
  if (!program.crosses()) return Require(!t.memory, "memory is given, but no block takes it");
  Require(t.memory || t.memory_cache, "memory is required",
          t.cache ? " in a cache's first step" : "");
  Require(!t.cache || !t.memory_offsets,
          "a cache excludes memory_offsets; pad the memory, and give memory_lengths");
  if (t.memory) CheckSequences("memory", t.Memory());
  const int64_t samples = t.Tokens().count(), sources = t.sources();
  Require(sources == samples || (Range{1, samples}.contains(sources) && samples % sources == 0),
          "memory must have a number of sources that divides the ", samples, " samples, got ",
          sources);
}

void CheckStep(const T& t, const StepOptions& options) {
  CheckSequences("token", t.Tokens());
  Require(!t.cache || t.cache.shape[1] == t.Tokens().count(), "x must have ", t.cache.shape[1],
          " samples like the cache, got ", t.Tokens().count());
  Require(!t.key_rows || !(t.cache || t.token_lengths || t.token_offsets),
          "key_rows excludes a cache, token_lengths and token_offsets");
  CheckMemory(t, *options.program);
}

void CheckData(const T& t, const StepOptions&) {
  CheckSequenceData("token", t.Tokens());
  if (t.memory) CheckSequenceData("memory", t.Memory());
  const Range all = {0, t.Tokens().batch * t.Tokens().positions};
  CheckEntries("rows", t.rows, all);
  CheckEntries("key_rows", t.key_rows, all);
  for (int64_t i = 1; t.key_rows && i < t.key_rows.size(); ++i) {
    if (IndexAt(t.key_rows, i) <= IndexAt(t.key_rows, i - 1))
      Fail<ErrorCode::kOutOfRange>("key_rows must rise, and does not at position [", i, "]");
  }
}

}  // namespace

template <>
const Description& Describe<T>() {
  constexpr unsigned kStore = kOptional | kCache | kConstant;
  static const Description description = Build<Step>({
      .name = "stack",
      .slots = {Input("x", &T::x, kData, "batch? tokens width", kCpuOnly),
                Lengths("token_lengths", &T::token_lengths, "_"),
                Lengths("token_offsets", &T::token_offsets, "_"),
                Input("memory", &T::memory, kData, "sources? memory_tokens _", kOptional),
                Lengths("memory_lengths", &T::memory_lengths, "_"),
                Lengths("memory_offsets", &T::memory_offsets, "_"),
                Input("rows", &T::rows, kIndex, "count", kOptional),
                Input("key_rows", &T::key_rows, kIndex, "_", kOptional),
                Output("y", &T::y, kData, "", kOpaque),
                Output("cache", &T::cache, kData, "_ _ _", kStore),
                Lengths("cache_lengths", &T::cache_lengths, "_"),
                Output("memory_cache", &T::memory_cache, kData, "_ _ _", kStore),
                Lengths("memory_cache_lengths", &T::memory_cache_lengths, "_")},
      .check = CheckStep,
      .check_data = CheckData,
      .implementations = OnEveryCpuBackend<Step>(Compose),
  });
  return description;
}

Description DescribeStep(std::vector<Slot> named) {
  Description description = Step::description();
  for (Slot& slot : named) {
    slot.offset =
        std::exchange(description.tensors_size, description.tensors_size + sizeof(Tensor));
    description.slots.push_back(std::move(slot));
  }
  const auto none = std::make_shared<std::vector<Tensor>>(description.slots.size());
  description.no_tensors = {none, none->data()};
  description.new_tensors = nullptr;
  return description;
}

}  // namespace seqfuse::detail
