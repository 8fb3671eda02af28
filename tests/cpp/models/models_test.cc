// What only C and C++ can show. tests/python compares the models with transformers and PyTorch.
#include "seqfuse/models.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <thread>

#include "base/fail.h"
#include "seqfuse/c_api.h"
#include "support/allocations.h"
#include "support/checkpoints.h"
#include "support/expect_error.h"

// The linker sends the library's calls through these. The second guards a static's initialisation.
// NOLINTBEGIN(bugprone-reserved-identifier)
static thread_local int64_t lock_count = 0;
extern "C" int __real_pthread_mutex_lock(void*);
extern "C" int __real___cxa_guard_acquire(void*);
extern "C" int __wrap_pthread_mutex_lock(void* mutex) {
  return ++lock_count, __real_pthread_mutex_lock(mutex);
}
extern "C" int __wrap___cxa_guard_acquire(void* guard) {
  return ++lock_count, __real___cxa_guard_acquire(guard);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace seqfuse::test {
namespace {

constexpr int64_t kMaxSteps = 70;

std::vector<float> Wave(int64_t size) {
  std::vector<float> values(size);
  for (int64_t i = 0; i < size; ++i) values[i] = std::sin(0.7f * float(i));
  return values;
}

std::vector<float> ValuesOf(const Array& array) {
  return {array.pointer<float>(), array.pointer<float>() + array.size()};
}

struct StreamCase {
  int64_t gates, hidden, layers, batch;
  const char* precision;
};
constexpr StreamCase kStreamCases[] = {{4, 16, 1, 1, "exact"},    {4, 72, 3, 2, "exact"},
                                       {4, 72, 2, 1, "int8"},     {3, 20, 2, 1, "exact"},
                                       {3, 64, 1, 3, "bfloat16"}, {1, 5, 2, 7, "exact"}};

// Through the C ABI, which has the C++ classes inside.
struct Streaming {
  explicit Streaming(const StreamCase& given)
      : x(Wave(kMaxSteps * given.batch * 3)), y(kMaxSteps * given.batch * given.hidden), whole(y) {
    const TemporaryFolder folder;
    const std::string file = folder.Write(
        "model", Safetensors(RecurrentShapes(given.gates, 3, given.hidden, given.layers)));
    const seqfuse_recurrent_options_t options = {.precision = given.precision,
                                                 .nonlinearity = "tanh"};
    seqfuse_recurrent_t model = nullptr;
    const seqfuse_sequence_batch_t batch = {kMaxSteps, given.batch, x.data(), whole.data()};
    EXPECT_EQ(seqfuse_recurrent_load(&model, file.c_str(), &options), seqfuse_success);
    EXPECT_EQ(seqfuse_recurrent_run(model, &batch, 1), seqfuse_success);
    EXPECT_EQ(seqfuse_stream_create(&stream, model, kMaxSteps, given.batch), seqfuse_success);
    seqfuse_recurrent_destroy(model);
  }
  ~Streaming() { seqfuse_stream_destroy(stream); }

  // Whether every cut of the sequence in two gives the bits of the whole.
  bool MatchesAtEveryCut() {
    bool matches = true;
    for (int64_t cut = 0; cut <= kMaxSteps; ++cut) {
      std::ranges::fill(y, NAN);
      matches &= seqfuse_stream_reset(stream) == seqfuse_success &&
                 seqfuse_stream_run(stream, cut, x.data(), y.data()) == seqfuse_success &&
                 seqfuse_stream_run(stream, kMaxSteps - cut, x.data() + cut * x.size() / kMaxSteps,
                                    y.data() + cut * y.size() / kMaxSteps) == seqfuse_success &&
                 y == whole;
    }
    return matches;
  }

  std::vector<float> x, y, whole;
  seqfuse_stream_t stream = nullptr;
};

TEST(Stream, TakesAnyBlocksWithNoAllocationOrLock) {
  const int64_t locks_before = lock_count;
  for (const StreamCase& given : kStreamCases) {
    Streaming streaming(given);
    ASSERT_GT(lock_count, locks_before);  // Setting up takes some, so they are being counted.
    std::thread([&] {                     // As an audio thread would, which has made no call yet.
      const int64_t allocations = AllocationCount();
      EXPECT_TRUE(streaming.MatchesAtEveryCut()) << given.gates << " x " << given.hidden;
      EXPECT_EQ(AllocationCount(), allocations);
      EXPECT_EQ(lock_count, 0);
    })
        .join();
  }
}

// Runs `body` in a child that the kernel kills at any system call but its exit.
enum class Outcome : uint8_t { kTrue, kFalse, kNoFilters, kKilled };
Outcome WithoutSystemCalls(FunctionRef<bool()> body) {
  const pid_t child = fork();
  if (child == 0) {
    sock_filter code[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)};
    const sock_fprog filter = {std::size(code), code};
    const bool filters = prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) == 0 &&
                         prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
                         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
    syscall(SYS_exit_group, !filters ? Outcome::kNoFilters
                            : body() ? Outcome::kTrue
                                     : Outcome::kFalse);
  }
  int status = 0;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  return WIFEXITED(status) ? static_cast<Outcome>(WEXITSTATUS(status)) : Outcome::kKilled;
}

TEST(Stream, MakesNoSystemCallInAForkedChild) {
  const Outcome control = WithoutSystemCalls([] { return getppid() > 0; });
  if (control == Outcome::kNoFilters) GTEST_SKIP() << "there is no seccomp, as under an emulator";
  ASSERT_EQ(control, Outcome::kKilled);
  for (const StreamCase& given : kStreamCases) {
    Streaming streaming(given);
    EXPECT_EQ(WithoutSystemCalls([&] { return streaming.MatchesAtEveryCut(); }), Outcome::kTrue);
  }
}

TEST(Stream, RefusesABadBlockAndKeepsItsState) {
  const TemporaryFolder folder;
  const RecurrentModel model(folder.Write("model", Safetensors(RecurrentShapes(4, 2, 2, 1))));
  ExpectError([&] { RecurrentStream(model, 0); }, "max_steps and batch must be at least 1");
  RecurrentStream stream(model, 3);
  std::vector<float> x = Wave(8), y(8);
  const auto first = [](std::vector<float>& values, size_t count) {
    return std::span(values).first(count);
  };
  stream(first(x, 6), first(y, 6));
  ExpectError([&] { stream(x, y); }, "at most max_steps, 3, got 4");
  ExpectError([&] { stream(first(x, 3), first(y, 2)); }, "x must have 2 values a step");
  ExpectError([&] { stream(first(x, 4), first(y, 2)); }, "got 4 and 2");
  ExpectError([&] { stream(first(x, 4), std::span(x).subspan(2, 4)); }, "y overlaps x");
  EXPECT_EQ(stream.h().at<float>(0, 0, 1), y[5]);
  stream(std::span(x).last(2), std::span(y).last(2));
  EXPECT_EQ(y, ValuesOf(model(Tensor(x.data(), {4, 2}))));
}

template <class Stream>
constexpr bool kShowsState =
    requires { std::declval<Stream>().h(); } || requires { std::declval<Stream>().c(); };
static_assert(kShowsState<RecurrentStream&> && !kShowsState<RecurrentStream>);

TEST(Stream, ShowsCItsSizesAndState) {
  const TemporaryFolder folder;
  const std::string file = folder.Write("model", Safetensors(RecurrentShapes(3, 2, 5, 1)));
  seqfuse_recurrent_t model = nullptr;
  seqfuse_recurrent_sizes_t sizes;
  seqfuse_stream_t stream = nullptr;
  float x[] = {1, 2}, y[5], *h = nullptr, *c = y;
  ASSERT_EQ(seqfuse_recurrent_load(&model, file.c_str(), nullptr), seqfuse_success);
  ASSERT_EQ(seqfuse_recurrent_sizes(model, &sizes), seqfuse_success);
  EXPECT_EQ(Concat(sizes.kind, sizes.input_size, sizes.output_size, sizes.num_layers), "gru251");
  ASSERT_EQ(seqfuse_stream_create(&stream, model, 1, 1), seqfuse_success);
  EXPECT_EQ(seqfuse_stream_run(stream, 1, x, y), seqfuse_success);
  ASSERT_EQ(seqfuse_stream_state(stream, &h, &c), seqfuse_success);
  EXPECT_TRUE(std::equal(h, h + 5, y) && c == nullptr);
  EXPECT_EQ(seqfuse_stream_run(stream, -1, x, y), seqfuse_invalid_arguments);
  EXPECT_EQ(seqfuse_stream_run(stream, 1, nullptr, y), seqfuse_invalid_arguments);
  EXPECT_EQ(seqfuse_stream_run(nullptr, 1, x, y), seqfuse_invalid_arguments);
  seqfuse_stream_destroy(stream);
  seqfuse_recurrent_destroy(model);
}

TEST(Checkpoint, IsRefusedAtEveryTruncation) {
  const TemporaryFolder folder;
  const std::string bytes = Safetensors(RecurrentShapes(1, 2, 2, 1));
  for (size_t size = 0; size < bytes.size(); ++size)
    ExpectError([&] { RecurrentModel{folder.Write("model", bytes.substr(0, size))}; }, "truncated");
}

class Encoders : public testing::TestWithParam<bool> {
 protected:
  Encoders() {
    const auto [config, tensors] = GetParam() ? TinyModernBert() : TinyBert();
    folder.Write("config.json", config);
    folder.Write("model.safetensors", Safetensors(tensors));
  }

  TemporaryFolder folder;
  const int64_t ids[8] = {1, 2, 3, 4, 5, 0, 2, 0}, mask[8] = {1, 1, 1, 1, 1, 0, 1, 0};
  const TokenBatch batch = {Tensor(ids, {2, 4}), Tensor(mask, {2, 4})};
};
INSTANTIATE_TEST_SUITE_P(Rotary, Encoders, testing::Bool());

TEST_P(Encoders, ServeManyThreadsWithoutTheirFiles) {
  const EncoderModel model(folder.path());
  const std::vector<float> expected = ValuesOf(model(batch));
  std::filesystem::resize_file(folder.path() / "model.safetensors", 0);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 10; ++i) EXPECT_EQ(ValuesOf(model(batch, 1)), expected);
    });
  }
}

TEST_P(Encoders, GiveCTheSameResults) {
  const EncoderModel model(folder.path(), {Precision::kInt8, Pooling::kMax, true});
  const seqfuse_encoder_options_t options = {"int8", "max", 1};
  seqfuse_encoder_t handle = nullptr;
  seqfuse_encoder_sizes_t sizes;
  EXPECT_EQ(seqfuse_encoder_load(&handle, "", nullptr), seqfuse_invalid_arguments);
  ASSERT_EQ(seqfuse_encoder_load(&handle, folder.path().c_str(), &options), seqfuse_success);
  ASSERT_EQ(seqfuse_encoder_sizes(handle, &sizes), seqfuse_success);
  EXPECT_EQ((Shape{sizes.hidden_size, sizes.vocabulary_size, sizes.max_tokens}), (Shape{4, 6, 6}));

  const int64_t offsets[] = {0, 4, 8};
  for (const seqfuse_token_batch_t& tokens :
       {seqfuse_token_batch_t{2, 4, ids, mask}, {2, 8, ids, mask, nullptr, offsets}}) {
    std::vector<float> states(2 * 4 * 4), embeddings(2 * 4);
    EXPECT_EQ(seqfuse_encoder_run(handle, &tokens, states.data(), 1), seqfuse_success);
    EXPECT_EQ(seqfuse_encoder_embed(handle, &tokens, embeddings.data(), 1), seqfuse_success);
    EXPECT_EQ(states, ValuesOf(model(batch)));
    EXPECT_EQ(embeddings, ValuesOf(model.Embed(batch)));
    EXPECT_EQ(seqfuse_encoder_run(handle, &tokens, nullptr, 1), seqfuse_invalid_arguments);
  }
  seqfuse_encoder_destroy(handle);
}

TEST_P(Encoders, RefuseAnOutputOfAnotherLayout) {
  const EncoderModel model(folder.path());
  const Array y(DType::kFloat32, {2, 4, 4});
  ExpectError([&] { model(batch, y.Select(0, 0)); }, "y must be float32[2, 4, 4]");
  ExpectError([&] { model(batch, y.Transposed()); }, "y must be dense");
  ExpectError([&] { model(batch, AddTo(y)); }, "y must be memory to overwrite");
  ExpectError([&] { model({}); }, "input_ids must be [samples, tokens]");
}

}  // namespace
}  // namespace seqfuse::test
