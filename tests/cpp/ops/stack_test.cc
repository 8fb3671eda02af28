// A stack against its operators one by one, and its cache against the whole sequence.
#include <gtest/gtest.h>

#include <thread>

#include "support/allocations.h"
#include "support/expect_error.h"
#include "support/stacks.h"

namespace seqfuse::test {
namespace {

using Numbers = std::vector<double>;
using Integers = std::vector<int64_t>;
constexpr int64_t kWidth = RandomModel::kWidth, kMemoryWidth = RandomModel::kMemoryWidth;

Tensor ViewOf(const Integers& values) { return {values.data(), {std::ssize(values)}}; }
Integers LengthsOf(const StackCache& cache) {
  return {cache.lengths().begin(), cache.lengths().end()};
}

// Of a [batch, tokens, width] tensor.
Tensor TokensOf(const Tensor& rows, int64_t sample, int64_t first, int64_t count) {
  return rows.Slice(0, sample, 1).Slice(1, first, count);
}

// The entries of the first axis that have these indices.
Array Picked(const Tensor& from, const Integers& indices) {
  Shape shape = from.shape;
  shape[0] = std::ssize(indices);
  const Array picked(from.dtype, shape);
  for (int64_t i = 0; i < shape[0]; ++i) Copy(from.Select(0, indices[i]), picked.Select(0, i));
  return picked;
}

struct Arithmetic {
  DType dtype;
  Precision precision;
};
void PrintTo(const Arithmetic& a, std::ostream* out) { *out << a.dtype << " at " << a.precision; }

class Stacks : public testing::TestWithParam<std::tuple<Family, Arithmetic>> {
 protected:
  Tensor Memory(const Shape& shape) {
    return family == Family::kRelative ? random.Normal(shape) : Tensor();
  }
  Tensor OfMemory(const Integers& values) const {
    return family == Family::kRelative ? ViewOf(values) : Tensor();
  }
  StackCache NewCache(int64_t samples, int64_t capacity) const {
    return {stack, {samples, capacity, arithmetic.dtype}};
  }

  // One sample, read in one step.
  Tensor Whole(const Tensor& x, const Tensor& memory) const {
    StackCache cache = NewCache(1, x.shape[1]);
    return stack.Call({.x = x, .memory = memory, .cache = &cache});
  }

  Family family = std::get<0>(GetParam());
  Arithmetic arithmetic = std::get<1>(GetParam());
  Random random{static_cast<uint64_t>(family), arithmetic.dtype};
  RandomModel model{random, family, arithmetic.precision};
  Stack stack{model.Blocks()};
};
class Decoders : public Stacks {};

auto Arithmetics() {
  return testing::Values(Arithmetic{DType::kFloat32, Precision::kExact},
                         Arithmetic{DType::kFloat32, Precision::kBFloat16},
                         Arithmetic{DType::kFloat32, Precision::kInt8},
                         Arithmetic{DType::kBFloat16, Precision::kExact},
                         Arithmetic{DType::kFloat16, Precision::kInt8},
                         Arithmetic{DType::kFloat64, Precision::kExact});
}

INSTANTIATE_TEST_SUITE_P(All, Stacks,
                         testing::Combine(testing::Values(Family::kPostNorm, Family::kRotary,
                                                          Family::kRelative),
                                          Arithmetics()));
INSTANTIATE_TEST_SUITE_P(All, Decoders,
                         testing::Combine(testing::Values(Family::kRotary, Family::kRelative),
                                          Arithmetics()));

TEST_P(Stacks, HaveTheBitsOfTheirOperators) {
  const Integers lengths = {9, 0, 4}, offsets = {0, 14, 14, 17}, of_memory = {5, 7, 2},
                 packed_memory = {0, 3, 4, 9};
  const std::array<StackStep, 4> steps = {{
      {.x = random.Normal({3, 9, kWidth}), .memory = Memory({3, 7, kMemoryWidth})},
      {.x = random.Normal({3, 9, kWidth}),
       .token_lengths = ViewOf(lengths),
       .memory = Memory({3, 7, kMemoryWidth}),
       .memory_lengths = OfMemory(of_memory)},
      {.x = random.Normal({1, 17, kWidth}),
       .token_offsets = ViewOf(offsets),
       .memory = Memory({1, 9, kMemoryWidth}),
       .memory_offsets = OfMemory(packed_memory)},
      {.x = random.Normal({2, 0, kWidth}), .memory = Memory({2, 0, kMemoryWidth})},
  }};
  std::vector<int> implementations = Encoder::active_implementation_indices();
  if (arithmetic.dtype == DType::kFloat64) implementations = {implementations.back()};
  for (const int index : implementations) {
    for (const StackStep& step : steps) {
      const Numbers expected = Values(model.OneByOne({index}, step));
      for (const int threads : {1, 3})
        EXPECT_EQ(Values(stack.Call({.threads = threads}, {index}, step)), expected);
    }
  }
}

TEST_P(Stacks, HaveThoseBitsOnThreadsThatTheyHold) {
  if (arithmetic.dtype == DType::kFloat64) return;  // The reference has one thread.
  const StackStep step = {.x = random.Normal({56, 40, kWidth}),
                          .memory = Memory({56, 7, kMemoryWidth})};
  const Numbers expected = Values(model.OneByOne({}, step));
  for (const int threads : {2, 3})
    EXPECT_EQ(Values(stack.Call({.threads = threads}, {}, step)), expected);
}

TEST_P(Stacks, ComputeTheRowsThatAreWanted) {
  const Integers rows = {26, 0, 9, 9};
  StackStep step = {.x = random.Normal({3, 9, kWidth}), .memory = Memory({3, 7, kMemoryWidth})};
  const Tensor all = stack.Call(step);
  const Array expected = Picked({all.data, all.dtype, {27, all.shape[2]}}, rows);
  step.rows = ViewOf(rows);
  step.y = random.Poisoned(expected.shape, expected.dtype);
  EXPECT_EQ(Values(stack.Call(step)), Values(expected));
  step.rows = step.rows.Slice(0, 0, 0);
  step.y = {};
  EXPECT_EQ(stack.Call(step).shape, (Shape{0, all.shape[2]}));
  EXPECT_TRUE(random.GuardsIntact());
}

TEST_P(Decoders, GiveATokenTheSameBitsInAnyStep) {
  const Tensor x = random.Normal({2, 20, kWidth}), memory = Memory({2, 7, kMemoryWidth});
  StackCache cache = NewCache(2, 8);
  const Array y(x.dtype, {2, 20, 10});
  for (int64_t first = 0; const int64_t count : {6, 1, 1, 0, 9, 1, 2}) {
    cache.Reserve(first + count);
    stack.Call({.threads = 1 + int(first % 3)}, {},
               {.x = x.Slice(1, first, count),
                .memory = first == 0 ? memory : Tensor(),
                .y = y.Slice(1, first, count),
                .cache = &cache});
    first += count;
  }
  EXPECT_EQ(LengthsOf(cache), (Integers{20, 20}));
  for (int64_t sample = 0; sample < 2; ++sample)
    EXPECT_EQ(Values(y.Slice(0, sample, 1)),
              Values(Whole(x.Slice(0, sample, 1), memory.Slice(0, sample, 1))));
  EXPECT_EQ(Values(y), Values(model.OneByOne({}, {.x = x, .memory = memory})));
}

TEST_P(Decoders, TakeSamplesOfUnequalLengths) {
  const Tensor x = random.Normal({2, 12, kWidth}), memory = Memory({2, 7, kMemoryWidth});
  const Integers prompts = {3, 8}, of_memory = {7, 4}, offsets = {0, 5, 6};
  const std::array whole = {Whole(x.Slice(0, 0, 1), TokensOf(memory, 0, 0, 7)),
                            Whole(x.Slice(0, 1, 1), TokensOf(memory, 1, 0, 4))};
  StackCache cache = NewCache(2, 64);
  const Tensor padded = stack.Call({.x = x.Slice(1, 0, 8),
                                    .token_lengths = ViewOf(prompts),
                                    .memory = memory,
                                    .memory_lengths = OfMemory(of_memory),
                                    .cache = &cache});
  const Array more(x.dtype, {1, 6, kWidth});
  Copy(TokensOf(x, 0, 3, 5), more.Slice(1, 0, 5));
  Copy(TokensOf(x, 1, 8, 1), more.Slice(1, 5, 1));
  const Tensor packed = stack.Call({.x = more, .token_offsets = ViewOf(offsets), .cache = &cache});
  EXPECT_EQ(LengthsOf(cache), (Integers{8, 9}));
  for (int64_t sample = 0; sample < 2; ++sample) {
    const int64_t prompt = prompts[sample], count = offsets[sample + 1] - offsets[sample];
    EXPECT_EQ(Values(TokensOf(padded, sample, 0, prompt)),
              Values(whole[sample].Slice(1, 0, prompt)));
    EXPECT_EQ(Values(packed.Slice(1, offsets[sample], count)),
              Values(whole[sample].Slice(1, prompt, count)));
  }
}

// Each beam's history is kept beside the cache, and read whole at every step.
TEST_P(Decoders, FollowBeamsThroughForksReorderingsAndCrops) {
  constexpr int64_t kBeams = 3, kSamples = 2 * kBeams, kCapacity = 16;
  const Tensor prompts = random.Normal({2, kCapacity, kWidth}),
               memory = Memory({2, 7, kMemoryWidth});
  StackCache original = NewCache(2, kCapacity);
  stack.Call({.x = prompts.Slice(1, 0, 3), .memory = memory, .cache = &original});
  StackCache cache = original.Fork(kBeams);
  if (memory) {
    EXPECT_EQ(cache.keys(1).data, original.keys(1).data);
  }
  Array history = Picked(prompts, {0, 0, 0, 1, 1, 1});
  const Integers one_each = {0, 1, 2, 3, 4, 5, 6}, ones(kSamples, 1);
  for (int64_t round = 0; round < 9; ++round) {
    const Integers before = LengthsOf(cache);
    const Tensor x = random.Normal({kSamples, 1, kWidth});
    const Tensor y =
        round % 3 == 2
            ? stack.Call({.x = x.Select(1, 0), .token_offsets = ViewOf(one_each), .cache = &cache})
                  .Unsqueezed(1)
            : stack.Call({.x = x,
                          .token_lengths = round % 3 == 1 ? ViewOf(ones) : Tensor(),
                          .cache = &cache});
    Integers parents, lengths;
    for (int64_t beam = 0; beam < kSamples; ++beam) {
      Copy(x.Slice(0, beam, 1), TokensOf(history, beam, before[beam], 1));
      const Tensor whole =
          Whole(TokensOf(history, beam, 0, before[beam] + 1), memory.Slice(0, beam / kBeams, 1));
      ASSERT_EQ(Values(y.Select(0, beam)), Values(whole.Select(1, before[beam])))
          << round << ' ' << beam;
      parents.push_back(beam / kBeams * kBeams + random.Between(0, kBeams - 1));
      lengths.push_back(random.Chance(0.2) ? random.Between(0, before[beam]) : kCapacity);
    }
    cache.Crop(lengths);
    cache.Reorder(parents);
    history = Picked(history, parents);
  }
  EXPECT_EQ(Values(stack.Call({.x = prompts.Slice(1, 3, 1), .cache = &original}).Select(0, 1)),
            Values(Whole(TokensOf(prompts, 1, 0, 4), memory.Slice(0, 1, 1)).Select(1, 3)));
}

class OneStack : public testing::Test {
 protected:
  Random random{0, DType::kFloat32};
  RandomModel model{random, Family::kRelative};
  Stack stack{model.Blocks()};
  Tensor x = random.Normal({2, 5, kWidth}), memory = random.Normal({2, 7, kMemoryWidth});
  StackCache cache{stack, {.samples = 2, .capacity = 48}};
  StackStep first = {.x = x, .memory = memory, .cache = &cache}, later = {.x = x, .cache = &cache};

  Tensor square = random.Weight(kWidth, kWidth);
  MultiHeadAttentionTensors attention = {.query_weight = square,
                                         .key_weight = square,
                                         .value_weight = square,
                                         .output_weight = square};
  MultiHeadAttentionOptions heads = {.d_model = kWidth, .n_heads = 2};
  StackBlock attends = StackBlock::Of<MultiHeadAttention>(attention, heads);
  StackBlock norm = StackBlock::Of<LayerNorm>({});
};

TEST_F(OneStack, BlocksReadAndWriteTheStepsNamedTensors) {
  const Stack named(
      {attends.Takes("hide_keys", "padding").Takes("rotary_cos", "cos").Takes("rotary_sin", "sin"),
       attends.Takes("hide_keys", "padding").Takes("weights", "seen"),
       StackBlock::Of<Linear>({}).Takes("weight", "head").Takes("bias", "absent")});
  const Tensor padding = random.Flags({2, 5}, 0.3), cos = random.Normal({9, 32}),
               sin = random.Normal({9, 32});
  const PackedWeight head(random.Weight(200, kWidth), Precision::kInt8);  // The others stay exact.
  const Array seen(DType::kFloat32, {2, 2, 5, 5});
  const Tensor y = named.Call(
      {.x = x,
       .named = {
           {"padding", padding}, {"cos", cos}, {"sin", sin}, {"seen", seen}, {"head", head}}});

  MultiHeadAttentionTensors t = attention;
  t.hide_keys = padding;
  MultiHeadAttentionTensors rotated = t;
  rotated.query = x;
  rotated.rotary_cos = cos.Slice(0, 0, 5).Unsqueezed(0);
  rotated.rotary_sin = sin.Slice(0, 0, 5).Unsqueezed(0);
  t.query = MultiHeadAttention::Call(rotated, heads).y;
  t.weights = kAllocate;
  t = MultiHeadAttention::Call(t, heads);
  EXPECT_EQ(Values(seen), Values(t.weights));
  EXPECT_EQ(Values(y), Values(Linear::Call({t.y, head}).y));
}

TEST_F(OneStack, APositionBiasMayBeAViewOfDistances) {
  const Array distances = FromValues({2, 19}, Values(random.Normal({2, 19})));
  const Tensor view(distances.pointer<float>(0, 9), {2, 10, 10}, {19, -1, 1});
  const Array dense = FromValues(view.shape, Values(view));
  heads.causal = true;
  const Stack biased(
      {StackBlock::Of<MultiHeadAttention>(attention, heads).Takes("position_bias", "bias")});
  const Tensor expected = biased.Call({.x = x, .named = {{"bias", dense}}});
  EXPECT_EQ(Values(biased.Call({.x = x, .named = {{"bias", view}}})), Values(expected));
  StackCache own(biased, {.samples = 2, .capacity = 5});
  for (int64_t token = 0; token < 5; ++token) {
    EXPECT_EQ(
        Values(biased.Call({.x = x.Slice(1, token, 1), .named = {{"bias", view}}, .cache = &own})),
        Values(expected.Slice(1, token, 1)));
  }
}

TEST_F(OneStack, EachOfManyLayersMayHaveItsOwnTablesAndNames) {
  std::vector<StackBlock> blocks;
  StackStep step = {.x = x};
  MultiHeadAttentionTensors t = attention;
  t.query = x;
  heads.add_residual = true;
  heads.norm = Norm::kRms;
  const TensorList tables = random.List(7, [&](int64_t) { return random.Normal({5, 32}); });
  for (size_t layer = 0; layer < 300; ++layer) {
    const Tensor &cos = tables[layer % 7], &sin = tables[layer % 3];
    attention.rotary_cos = cos;
    blocks.push_back(StackBlock::Of<MultiHeadAttention>(attention, heads)
                         .Takes("rotary_sin", std::to_string(layer)));
    step.Set(std::to_string(layer), sin);
    t.rotary_cos = cos.Unsqueezed(0);
    t.rotary_sin = sin.Unsqueezed(0);
    t.query = MultiHeadAttention::Call(t, heads).y;
  }
  EXPECT_EQ(Values(Stack(blocks).Call(step)), Values(t.query));
}

TEST_F(OneStack, BeamsNeedNoCache) {
  const Array beams = Picked(x, {0, 1, 1, 0}), repeated = Picked(memory, {0, 0, 1, 1});
  EXPECT_EQ(Values(stack.Call({.x = beams, .memory = memory})),
            Values(stack.Call({.x = beams, .memory = repeated})));
}

TEST_F(OneStack, AnyBlockMayComeLast) {
  const Integers rows = {7};
  for (const Stack& short_one : {Stack({attends}), Stack({norm}), Stack({norm, attends})}) {
    EXPECT_EQ(Values(short_one.Call({.x = x, .rows = ViewOf(rows)})),
              Values(short_one.Call({.x = x.Select(0, 1)}).Select(0, 2)));
  }
}

TEST_F(OneStack, OnePlanServesEveryLengthAndAllocatesNothing) {
  stack.Call(first);
  const StackStep step = {
      .x = x.Slice(1, 0, 1), .y = random.Poisoned({2, 1, 10}, DType::kFloat32), .cache = &cache};
  const StackPlan plan = stack.Make(step);
  const Array workspace(DType::kBool, {int64_t(plan.workspace_size_in_bytes(1))});
  const Handle handle = {.threads = 1,
                         .workspace = workspace.data,
                         .workspace_size_in_bytes = size_t(workspace.size())};
  const int64_t allocations = AllocationCount();
  const size_t plans = cached_plan_count();
  for (int round = 0; round < 10; ++round) plan(handle, step);
  EXPECT_EQ(AllocationCount(), allocations);
  stack.Call(step);
  EXPECT_EQ(cached_plan_count(), plans);
  cache.Reserve(49);
  ExpectError([&] { plan(step); }, "stack: cache does not match the plan");
}

TEST_F(OneStack, TakesItsPlansAndItsOwnedTensorsWithIt) {
  const auto use = [&] {
    const Tensor weight = Linear::Call({square, square}).y;
    const StackStep step = {.x = x, .y = random.Poisoned(x.shape, x.dtype).Slice(0, 0, 2)};
    return std::pair(Stack({StackBlock::Of<Linear>({.weight = weight})}).Make(step), step);
  };
  const Tensor expected = Linear::Call({x, Linear::Call({square, square}).y}).y;
  const size_t plans = cached_plan_count();
  {
    const auto [plan, step] = use();
    plan(step);
    EXPECT_EQ(Values(step.y), Values(expected));
  }
  EXPECT_EQ(cached_plan_count(), plans);
}

TEST_F(OneStack, SelectedSamplesGoOnAsBefore) {
  stack.Call(first);
  StackCache beams = cache.Fork(2);
  ExpectError([&] { beams.Select(Integers{1, 2}); }, "runs of 2 beams");
  ExpectError([&] { beams.Select(Integers{4, 5}); }, "from 0 to 3", ErrorCode::kOutOfRange);
  beams.Select(Integers{3, 2});
  const Array twice = Picked(x, {1, 1});
  const Tensor y = stack.Call({.x = twice, .cache = &beams});
  EXPECT_EQ(Values(y.Select(0, 0)), Values(stack.Call(later).Select(0, 1)));
}

TEST_F(OneStack, ForksRunOnAnyThreads) {
  stack.Call(first);
  std::array<Numbers, 3> results;
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (Numbers& result : results) {
      threads.emplace_back([&, fork = cache.Fork()]() mutable {
        result = Values(stack.Call({.x = x, .cache = &fork}));
      });
    }
  }
  const Numbers expected = Values(stack.Call(later));
  for (const Numbers& result : results) EXPECT_EQ(result, expected);
}

TEST_F(OneStack, ACacheTakesTokensFromElsewhere) {
  stack.Call(first);
  std::vector<Tensor> keys(model.Blocks().size()), values(keys.size());
  for (const int block : {0, 3, 6}) {
    keys[block] = cache.keys(block).Slice(2, 0, 5);
    values[block] = cache.values(block).Slice(2, 0, 5);
  }
  EXPECT_FALSE(cache.keys(2));
  StackCache other(stack, {.samples = 2, .capacity = 10});
  other.Append(keys, values);
  EXPECT_EQ(Values(stack.Call({.x = x, .memory = memory, .cache = &other})),
            Values(stack.Call(later)));
  ExpectError([&] { other.Append(keys, values); }, "do not fit its capacity of 10",
              ErrorCode::kOutOfRange);
  for (const int block : {1, 4, 7})
    keys[block] = cache.keys(block), values[block] = cache.values(block);
  StackCache with_memory(stack, {.samples = 2, .capacity = 10});
  with_memory.Append(keys, values);
  other.Crop(5);
  EXPECT_EQ(Values(stack.Call({.x = x, .cache = &with_memory})),
            Values(stack.Call({.x = x, .cache = &other})));
  keys[4] = {};
  ExpectError([&] { cache.Append(keys, values); },
              "keys[4] must be floating-point with shape [2, 4, 7, 16], got none");
  keys[4] = cache.keys(4);
  values[6] = {};
  ExpectError([&] { cache.Append(keys, values); },
              "values[6] must be floating-point with shape [2, 4, 5, 16], got none");
  EXPECT_EQ(LengthsOf(cache), (Integers{10, 10}));
}

TEST_F(OneStack, AnInterruptedStepLeavesTheCacheAsItWas) {
  stack.Call(first);
  StackCache untouched = cache.Fork();
  const StackStep other = {
      .x = random.Normal(x.shape), .memory = random.Normal(memory.shape), .cache = &cache};
  const auto count_down = [](void* left) {
    if (--*static_cast<size_t*>(left) == 0) throw std::runtime_error("stopped");
  };
  for (size_t blocks = 1; blocks <= model.Blocks().size(); ++blocks) {
    size_t left = blocks;
    EXPECT_THROW(stack.Call({.poll = count_down, .poll_state = &left}, {}, other),
                 std::runtime_error);
  }
  EXPECT_EQ(Values(stack.Call(later)), Values(stack.Call({.x = x, .cache = &untouched})));
}

TEST_F(OneStack, RefusesBadBlocks) {
  const auto refuses = [&](const StackBlock& block, const char* message) {
    ExpectError([&] { Stack({norm, block}).Call({.x = x}); }, message);
  };
  const auto linear = StackBlock::Of<Linear>;
  ExpectError([] { Stack(std::vector<StackBlock>()); }, "stack: there must be at least one block");
  refuses(StackBlock::Of<Lstm>({}),
          "stack: block 1, lstm: a block must be multi_head_attention, or");
  refuses(StackBlock::Of<Embedding>({}), "works row by row");
  refuses(StackBlock::Of<LinearBackward>({}), "works row by row");
  refuses(StackBlock::Of<MultiHeadAttention>(attention), "d_model must be at least 1");
  refuses(linear({}, {}), "stack: block 1, linear: weight is required");
  refuses(linear({.weight = memory}, {}), "weight must have shape [out, in]");
  refuses(linear({.weight = square.Slice(1, 0, 3)}, {}), "weight must have shape");
  refuses(linear({.weight = {nullptr, DType::kFloat32, {4, kWidth}}}, {}), "weight has no data");
  refuses(linear({.x = x, .weight = square}, {}),
          "x must be left out, since the stack fills it in");
  refuses(linear({.weight = square}, {.nranks = 2, .ring_id = 0}), "cannot be split over ranks");
  refuses(StackBlock::Of<LayerNorm>({.sum = x}),
          "sum is an output, so it must be taken from the step");
  refuses(attends.Takes("key", "other"), "for cross attention, let it take memory");
  refuses(attends.Takes("key_cache", "mine"), "key_cache must be left out");
  refuses(attends.Takes("saved_keys", "mine"), "no backward pass");
  refuses(attends.Takes("mask", "mine"), "there is no tensor or option named mask");
  refuses(attends.Takes("key_weight", "mine"), "key_weight is given twice");
  refuses(norm.Takes("residual", "x"), "residual cannot take x, which is the stack's own");
  refuses(norm.Takes("residual", "both").Takes("sum", "both"),
          "both is written to, so only one tensor may take it");
  refuses(attends.Takes("key", "memory"), "stack: memory is required");
}

TEST_F(OneStack, RefusesBadSteps) {
  stack.Call(first);
  const Tensor y = random.Normal({2, 5, 10});
  const Numbers before = Values(y);
  const auto refuses = [&](StackStep step, const char* message,
                           ErrorCode code = ErrorCode::kInvalidArgument) {
    if (!step.y) step.y = y;
    step.cache = &cache;
    ExpectError([&] { stack.Call(step); }, message, code);
  };
  const auto out_of_range = ErrorCode::kOutOfRange;
  const Integers too_long = {5, 6}, falling = {0, 6, 5}, rows = {10};
  const auto zeros = [&](const Shape& shape, DType dtype = DType::kFloat32) {
    return random.Normal(shape, 0, dtype);
  };
  refuses({}, "stack: x is required");
  refuses({.x = zeros({kWidth})}, "x must have shape");
  refuses({.x = zeros({2, 5, 3})}, "block 0, multi_head_attention: query must have shape");
  refuses({.x = zeros({3, 5, kWidth})}, "x must have 2 samples like the cache, got 3");
  refuses({.x = zeros(x.shape, DType::kFloat16), .y = zeros(y.shape, DType::kFloat16)},
          "cache must have dtype float16");
  refuses({.x = x, .y = zeros({2, 4, 10})}, "block 10, linear: y must have shape");
  refuses({.x = x, .y = zeros({10})}, "y must have shape");
  refuses({.x = x, .y = x.Slice(2, 0, 10)}, "y overlaps x");
  refuses({.x = x, .token_lengths = ViewOf(too_long)}, "token_lengths must be from 0 to 5",
          out_of_range);
  refuses({.x = x.Select(0, 0), .token_offsets = ViewOf(falling), .y = y.Select(0, 0)},
          "token_offsets must rise", out_of_range);
  refuses({.x = x, .rows = ViewOf(rows), .y = zeros({1, 10})}, "rows must be from 0 to 9",
          out_of_range);
  refuses({.x = x, .memory = zeros({3, 7, kMemoryWidth})},
          "sources that divides the 2 samples, got 3");
  refuses({.x = x, .memory = zeros({2, 7, 5})},
          "block 1, multi_head_attention: key_weight must have shape");
  refuses({.x = x, .memory = memory.Select(0, 0), .memory_offsets = ViewOf(falling)},
          "a cache excludes memory_offsets");
  refuses({.x = x, .memory_lengths = ViewOf(too_long)}, "need memory");
  refuses({.x = x, .named = {{"mask", x}}}, "no block takes a tensor named mask");
  refuses({.x = zeros({2, 44, kWidth}), .y = zeros({2, 44, 10})},
          "44 more do not fit its capacity of 48; reserve more", out_of_range);
  refuses({.x = zeros({2, 36, kWidth}), .y = zeros({2, 36, 10})},
          "position_bias spans 40 positions, but a sample needs 41", out_of_range);
  EXPECT_EQ(Values(y), before);
  EXPECT_EQ(LengthsOf(cache), (Integers{5, 5}));

  const Stack other({attends});
  ExpectError([&] { other.Call(later); }, "the cache was made for a stack with other blocks");
  ExpectError([&] { other.Call({.x = x, .memory = memory}); },
              "memory is given, but no block takes it");
  ExpectError([&] { other.Call({.x = x.Select(0, 0), .y = square.Slice(0, 0, 5)}); },
              "y overlaps query_weight of block 0");
  ExpectError([&] { other.Call({}, {.save_for_backward = true}, {.x = x}); }, "no backward pass");
  const RandomModel rotary(random, Family::kRotary);
  ExpectError([&] { Stack(rotary.Blocks()).Call({.x = zeros({41, kWidth})}); },
              "rotary_cos spans 40 positions", out_of_range);
}

TEST_F(OneStack, RefusesBadUsesOfACache) {
  const auto out_of_range = ErrorCode::kOutOfRange;
  ExpectError([&] { stack.Call(later); }, "memory is required in a cache's first step");
  stack.Call(first);
  ExpectError([&] { StackCache(stack, {.capacity = -1}); },
              "stack cache: samples and capacity must be at least 0");
  ExpectError([&] { StackCache(stack, {.dtype = DType::kInt32}); }, "dtype must be");
  ExpectError([&] { cache.Reserve(INT64_MAX); }, "overflows");
  ExpectError([&] { static_cast<void>(cache.Fork(0)); }, "beams must be at least 1");
  ExpectError([&] { cache.Crop(-1); }, "length must be at least 0", out_of_range);
  ExpectError([&] { cache.Crop(Integers{0, -1}); }, "lengths must be at least 0", out_of_range);
  ExpectError([&] { cache.Reorder(Integers{0}); }, "parents must have 2 entries, got 1");
  ExpectError([&] { cache.Reorder(Integers{1, 0}); },
              "parents[0] must be from 0 to 0, which share its memory", out_of_range);
  ExpectError([&] { cache.keys(11); }, "block must be from 0 to 10", out_of_range);
  EXPECT_EQ(LengthsOf(cache), (Integers{5, 5}));
  cache.Crop(2);
  EXPECT_EQ(LengthsOf(cache), (Integers{2, 2}));
}

}  // namespace
}  // namespace seqfuse::test
