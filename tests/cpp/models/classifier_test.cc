// What only C and C++ can show. tests/python compares classifiers with transformers.
#include <cmath>

#include "base/fail.h"
#include "seqfuse/c_api.h"
#include "seqfuse/models.h"
#include "support/checkpoints.h"
#include "support/expect_error.h"

namespace seqfuse::test {
namespace {

class Classifiers : public testing::TestWithParam<bool> {
 protected:
  Classifiers() {
    folder.Write("config.json", TinyClassifier(GetParam()).config);
    folder.Write("model.safetensors", Safetensors(TinyClassifier(GetParam()).tensors));
  }

  TemporaryFolder folder;
  const int64_t ids[6] = {1, 2, 3, 4, 5, 0}, mask[6] = {1, 1, 1, 1, 1, 0};
  const TokenBatch batch = {Tensor(ids, {2, 3}), Tensor(mask, {2, 3})};
};
INSTANTIATE_TEST_SUITE_P(OfTokens, Classifiers, testing::Bool());

TEST_P(Classifiers, GiveCTheSameScores) {
  const ClassifierModel model(folder.path());
  const Array logits = model(batch), probabilities = model(batch, Scores::kProbabilities);
  EXPECT_EQ(logits.shape, (GetParam() ? Shape{2, 3, 2} : Shape{2, 2}));
  const float* first = logits.pointer<float>();
  EXPECT_NEAR(*probabilities.pointer<float>(), 1 / (1 + std::exp(first[1] - first[0])), 1e-6);
  EXPECT_EQ(probabilities.pointer<float>()[logits.size() - 1] == 0, GetParam());  // Padding.
  ExpectError([&] { model(batch, Scores::kLogits, logits.Select(0, 0)); }, "y must be float32[2, ");

  seqfuse_classifier_t handle = nullptr;
  seqfuse_classifier_sizes_t sizes;
  const seqfuse_token_batch_t tokens = {2, 3, ids, mask};
  std::vector<float> y(logits.size());
  EXPECT_EQ(seqfuse_classifier_load(&handle, "", nullptr), seqfuse_invalid_arguments);
  ASSERT_EQ(seqfuse_classifier_load(&handle, folder.path().c_str(), nullptr), seqfuse_success);
  ASSERT_EQ(seqfuse_classifier_sizes(handle, &sizes), seqfuse_success);
  EXPECT_EQ((Shape{sizes.labels, sizes.max_tokens, sizes.labels_tokens}),
            (Shape{2, 6, GetParam()}));
  EXPECT_STREQ(seqfuse_classifier_label(handle, 1), "yes");
  EXPECT_EQ(seqfuse_classifier_label(handle, 2), nullptr);
  EXPECT_EQ(seqfuse_classifier_run(handle, &tokens, "odds", y.data(), 1),
            seqfuse_invalid_arguments);
  EXPECT_EQ(seqfuse_classifier_run(handle, &tokens, "probabilities", y.data(), 1), seqfuse_success);
  EXPECT_TRUE(std::equal(y.begin(), y.end(), probabilities.pointer<float>()));
  seqfuse_classifier_destroy(handle);
}

TEST_P(Classifiers, GiveTheSameBitsInABatchOfManyPieces) {
  constexpr int64_t kSamples = 1501;
  const ClassifierModel model(folder.path());
  const Array one = model({Tensor(ids, {1, 3})});
  const Array all =
      model({Tensor(const_cast<int64_t*>(ids), DType::kInt64, {kSamples, 3}, {0, 1})});
  for (int64_t i = 0; i < all.size(); ++i)
    ASSERT_EQ(all.pointer<float>()[i], one.pointer<float>()[i % one.size()]) << i;
}

// Any exception but an Error fails the test.
TEST_P(Classifiers, GiveScoresOrAnErrorWhateverIsChanged) {
  auto files = GetParam() ? decltype(CrossEncoderFiles())() : CrossEncoderFiles();
  if (files.empty()) files.emplace_back("config.json", TinyClassifier(true).config);
  for (const auto& [name, text] : files) folder.Write(name, text);
  const auto works = [&] {
    try {
      const Array y = ClassifierModel(folder.path())(batch, Scores::kRelevance, 1);
      return std::abs(*y.pointer<float>()) <= 1;
    } catch (const Error&) {
      return false;
    }
  };
  ASSERT_TRUE(works());
  int64_t refused = 0;
  for (const auto& [name, text] : files) {
    for (size_t at = text.find(':'); at != text.npos; at = text.find(':', at + 1)) {
      // The value's name goes to one of another type.
      for (const char* value : {"null", "true", "-1", "2.5", "\"\"", "[]", "[0]", "{}"}) {
        folder.Write(name,
                     Concat(text.substr(0, at + 1), value, R"(,"in_features")", text.substr(at)));
        refused += works() ? 0 : 1;
      }
    }
    folder.Write(name, text);
  }
  EXPECT_GT(refused, 50);
}

TEST(EncoderModel, IsToldThePromptsLengthFromC) {
  const TemporaryFolder folder;
  folder.Write("config.json", TinyBert().config);
  folder.Write("model.safetensors", Safetensors(TinyBert().tensors));
  folder.Write("modules.json", R"([{"type":"sentence_transformers.Transformer","path":""},)"
                               R"({"type":"sentence_transformers.Pooling","path":"pooling"}])");
  folder.Write("pooling/config.json", R"({"include_prompt":false})");
  const int64_t ids[] = {1, 2, 3};
  const seqfuse_token_batch_t batch = {1, 3, ids};
  seqfuse_encoder_t model = nullptr;
  float y[4];
  ASSERT_EQ(seqfuse_encoder_load(&model, folder.path().c_str(), nullptr), seqfuse_success);
  EXPECT_EQ(seqfuse_encoder_embed(model, &batch, y, 1), seqfuse_invalid_arguments);
  EXPECT_EQ(seqfuse_encoder_embed_prompted(model, &batch, 2, y, 1), seqfuse_success);
  seqfuse_encoder_destroy(model);
  const Array states = EncoderModel(folder.path())({Tensor(ids, {3})});
  EXPECT_TRUE(std::equal(y, y + 4, states.pointer<float>(2)));
}

}  // namespace
}  // namespace seqfuse::test
