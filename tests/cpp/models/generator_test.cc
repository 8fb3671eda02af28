// What only C and C++ can show. tests/python compares the tokens with transformers'.
#include "seqfuse/generator.h"

#include <algorithm>
#include <thread>

#include "seqfuse/c_api.h"
#include "support/expect_error.h"
#include "support/tiny_decoder.h"

namespace seqfuse::test {
namespace {

using Ids = std::vector<int64_t>;
constexpr int64_t kWords = 40, kContext = 1200;

struct Folder : TemporaryFolder {
  Folder() {
    const TinyEncoder llama = TinyLlama(64, kWords, kContext);
    Write("config.json", llama.config);
    Write("model.safetensors", Safetensors(llama.tensors));
  }
};

GeneratorModel Model(Precision precision = Precision::kExact) {
  return GeneratorModel(Folder().path(), {precision});
}

Ids Text(int64_t length, int64_t salt = 0) {
  Ids ids(length);
  for (int64_t i = 0; i < length; ++i) ids[i] = (i * i / 3 + i * i * i / 7 + salt) % kWords;
  return ids;
}

Ids Plainly(const GeneratorModel& model, Prompt prompt) {
  prompt.options.draft = prompt.options.reuse_prefix = false;
  return model.Generate(prompt.ids, prompt.options, {.threads = 1});
}

// Checks the tokens, too.
GenerationCounts CountsOf(const GeneratorModel& model, const Prompt& prompt) {
  Generation generation(model, prompt);
  while (!generation.done()) generation.Step();
  EXPECT_TRUE(std::ranges::equal(generation.tokens(), Plainly(model, prompt)));
  return generation.counts();
}

TEST(Generator, GivesEachSampleOfABatchItsOwnTokens) {
  for (const Precision precision :
       {Precision::kExact, Precision::kBFloat16, Precision::kInt8, Precision::kInt4}) {
    const GeneratorModel model = Model(precision);
    std::vector<Ids> texts(45);  // More than have slots, and some that take several steps to read.
    std::vector<Prompt> prompts;
    for (int64_t i = 0; i < std::ssize(texts); ++i) {
      texts[i] = Text(i % 20 == 3 ? 250 + 7 * i : 1 + i, i);
      prompts.push_back({texts[i],
                         {.max_new_tokens = i * 5 % 31,
                          .end_tokens = Ids{i % kWords},
                          .repetition_penalty = i % 4 == 0 ? 1.2 : 1,
                          .temperature = 0.02 * double(i % 3),
                          .top_p = 0.9,
                          .seed = i}});
    }
    const std::vector<Ids> together = model.Generate(prompts, {.threads = 2});
    for (size_t i = 0; i < prompts.size(); ++i) EXPECT_EQ(together[i], Plainly(model, prompts[i]));
  }
}

TEST(Generator, GivesTheSameTokensToSamplesThatOutgrowAFullBatch) {
  const GeneratorModel model = Model(Precision::kInt8);
  const Ids text = Text(1100);
  std::vector<Prompt> prompts;
  for (const int64_t length : {1040, 880, 890}) {  // 32 slots hold 1,024 tokens each.
    prompts.push_back({std::span(text).first(length),
                       {.max_new_tokens = 150, .repetition_penalty = 1.1, .top_k = 9, .seed = 0}});
  }
  prompts.resize(33, {std::span(text).first(3), {.max_new_tokens = 40}});
  const std::vector<Ids> together = model.Generate(prompts);
  for (const size_t i : {0, 1, 2, 32}) EXPECT_EQ(together[i], Plainly(model, prompts[i]));
}

TEST(Generator, DraftsSaveStepsAndFillTheContextExactly) {
  const GeneratorModel model = Model();
  const Ids text = Text(5);
  const GenerationCounts counts =
      CountsOf(model, {text, {.end_tokens = Ids{}, .temperature = 0.01, .seed = 0}});
  EXPECT_EQ(counts.steps + counts.accepted, kContext - 5);
  EXPECT_LT(counts.steps, kContext / 2);  // So small a model soon goes round in circles.
  EXPECT_GT(counts.drafted, counts.accepted);
}

TEST(Generator, ReusesWhatAPromptSharesWithTheLastConversation) {
  const GeneratorModel model = Model();
  const GenerateOptions options = {.max_new_tokens = 9, .end_tokens = Ids{}};
  Ids text = Text(300);
  EXPECT_EQ(CountsOf(model, {text, options}).reused, 0);
  EXPECT_EQ(CountsOf(model, {text, options}).reused, 299);
  for (const int64_t token : Plainly(model, {text, options})) text.push_back(token);
  text.resize(450, 3);
  EXPECT_EQ(CountsOf(model, {text, options}).reused, 308);
  text[100] = (text[100] + 1) % kWords;
  EXPECT_EQ(CountsOf(model, {text, options}).reused, 100);

  text = Text(600, 1);
  Generation(model, {text, options}).Step();  // It is dropped within its prompt.
  EXPECT_EQ(CountsOf(model, {text, options}).reused, 256);
}

TEST(Generator, ServesThreadsThatContendForTheLastConversation) {
  const GeneratorModel model = Model();
  std::array<std::thread, 3> threads;
  for (int64_t salt = 0; salt < 3; ++salt) {
    threads[salt] = std::thread([&, salt] {
      for (int64_t turn = 0; turn < 15; ++turn) {
        Ids text = Text(20 + turn);
        text[10 + salt] = salt;
        const GenerateOptions options = {.max_new_tokens = 5};
        EXPECT_EQ(model.Generate(text, options, {.threads = 1}), Plainly(model, {text, options}));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST(Generator, GoesOnAfterAnInterruption) {
  const GeneratorModel model = Model();
  const Ids text = Text(300);
  const Prompt prompt = {text, {.max_new_tokens = 30, .temperature = 0.1, .seed = 5}};
  int polls = 0, interruptions = 0;
  const auto poll = [](void* count) {
    if (++*static_cast<int*>(count) % 11 == 2) throw std::logic_error("interrupted");
  };
  Generation generation(model, prompt);
  while (!generation.done()) {
    try {
      generation.Step({.poll = poll, .poll_state = &polls});
    } catch (const std::logic_error&) {
      ++interruptions;
    }
  }
  EXPECT_GT(interruptions, 0);
  EXPECT_TRUE(std::ranges::equal(generation.tokens(), Plainly(model, prompt)));
}

TEST(Generator, RunsFromC) {
  const Folder folder;
  const Ids text = Text(9);
  const int64_t most = 12, top_k = 5;
  const uint64_t seed = 7;
  const Ids expected =
      Plainly(Model(Precision::kInt8),
              {text, {.max_new_tokens = most, .end_tokens = Ids{}, .top_k = top_k, .seed = seed}});
  seqfuse_prompt_t prompt = {9, text.data(), &most, 0, expected.data()};
  prompt.top_k = &top_k, prompt.seed = &seed;
  seqfuse_prompt_t prompts[] = {prompt, prompt, prompt};
  prompts[1].end_token_count = 1;

  seqfuse_generator_t model = nullptr;
  seqfuse_generation_t generation = nullptr;
  const seqfuse_generator_options_t options = {"int8"};
  seqfuse_generator_sizes_t sizes;
  ASSERT_EQ(seqfuse_generator_load(&model, folder.path().c_str(), &options), seqfuse_success);
  ASSERT_EQ(seqfuse_generator_sizes(model, &sizes), seqfuse_success);
  EXPECT_EQ(sizes.vocabulary_size, kWords);
  EXPECT_EQ(sizes.max_tokens, kContext);
  prompt.ids = nullptr;
  EXPECT_EQ(seqfuse_generation_create(&generation, model, 1, &prompt), seqfuse_invalid_arguments);
  EXPECT_EQ(seqfuse_generation_create(&generation, model, -1, prompts), seqfuse_invalid_arguments);
  ASSERT_EQ(seqfuse_generation_create(&generation, model, 3, prompts), seqfuse_success);
  seqfuse_generator_destroy(model);

  for (int32_t done = 0; done == 0;) {
    ASSERT_EQ(seqfuse_generation_step(generation, 0, &done), seqfuse_success);
    EXPECT_EQ(seqfuse_generation_stop(generation, 2), seqfuse_success);
  }
  seqfuse_sample_t sample;
  const int32_t endings[] = {seqfuse_ended_by_length, seqfuse_ended_by_token,
                             seqfuse_ended_by_stop};
  for (int64_t index = 0; index < 3; ++index) {
    ASSERT_EQ(seqfuse_generation_sample(generation, index, &sample), seqfuse_success);
    EXPECT_EQ(sample.ending, endings[index]);
    EXPECT_TRUE(std::ranges::equal(std::span(sample.tokens, sample.length),
                                   std::span(expected).first(sample.length)));
    EXPECT_EQ(sample.length == most, index == 0);
  }
  EXPECT_EQ(seqfuse_generation_sample(generation, 3, &sample), seqfuse_out_of_range);
  seqfuse_generation_destroy(generation);
}

}  // namespace
}  // namespace seqfuse::test
