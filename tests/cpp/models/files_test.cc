// What a model's files say, through C and C++, and what damage to them does.
#include <cmath>

#include "models/checkpoint.h"
#include "seqfuse/c_api.h"
#include "seqfuse/models.h"
#include "support/checkpoints.h"
#include "support/expect_error.h"

namespace seqfuse::test {
namespace {

using models::Json;

TEST(Json, TakesWhatPythonWritesForNumbersThatAreNotFinite) {
  const Json json = Json::Parse(R"({"a":[NaN,-Infinity,1e999,2],"b":"\"NaN\\","c":Infinity})", "f");
  EXPECT_EQ(json["a"].At(3).Positive(), 2);
  EXPECT_EQ(json["b"].Text(), R"("NaN\)");
  ExpectError([&] { json["c"].Positive(); }, R"(f: c must be a positive number, got "Infinity")");
}

TEST(Json, GivesTheLineAndColumnOfAnError) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "line 1, column 1"},
      {"[1,\r\n 2,\r\n]", "line 3, column 1"},
      {"[NaN,\n NaN, NaN, ?]", "line 2, column 12"},
      {"[\"a\nb\"]", "line 1, column 4"},
      {"[\n\"\\", "line 2, column 3"}};
  for (const auto& [text, place] : cases)
    ExpectError([&, text = text] { Json::Parse(text, "f"); }, Concat("JSON at ", place, ';'));
}

TEST(Json, TakesOnePassOverALongDocument) {
  for (const char* piece : {"9", "\"", "\\", "[", "NaN,", "\"\\", "1e999 "}) {
    std::string text = "[";
    while (text.size() < 1 << 20) text += piece;
    ExpectError([&] { Json::Parse(text, "f"); }, "invalid JSON at line 1");
  }
}

TEST(Checkpoint, KeepsOneCopyOfTensorsThatAreTied) {
  const TemporaryFolder folder;
  const char* metadata = R"("a":"c","b":"c","c":"d","self":"self","lost":"nothing")";
  auto file = models::Checkpoint::OfFile(
      folder.Write("model", Safetensors({{"c", {2, 2}}, {"d", {3}}}, metadata)));
  EXPECT_EQ(file.Dense("a", {2, 2}).pointer<float>(), file.Dense("c", {2, 2}).pointer<float>());
  EXPECT_EQ(file.Unread([](std::string_view) { return true; }), "b");
  const auto packed = [&](const char* name) {
    const Array weight = file.Packed(name, {2, 2}, Precision::kExact);
    return weight.data;
  };
  EXPECT_EQ(packed("a"), packed("b"));
  EXPECT_FALSE(file.Has("self") || file.Has("lost"));
  ExpectError([&] { file.Dense("a", {4}); }, "a must have shape [4], got [2, 2]");
}

TEST(RecurrentModel, AsksCForAnRnnsNonlinearity) {
  const TemporaryFolder folder;
  const std::string file = folder.Write("model", Safetensors(RecurrentShapes(1, 2, 2, 1)));
  seqfuse_recurrent_t model = nullptr;
  EXPECT_EQ(seqfuse_recurrent_load(&model, file.c_str(), nullptr), seqfuse_invalid_arguments);
  ExpectError([&] { RecurrentModel{file}; }, "load it with the nonlinearity");
}

class SentenceFolder : public testing::Test {
 protected:
  SentenceFolder() {
    folder.Write("config.json", TinyBert().config);
    folder.Write("model.safetensors", Safetensors(TinyBert().tensors));
    for (const auto& [name, text] : SentenceFiles()) folder.Write(name, text);
  }

  TemporaryFolder folder;
  const int64_t ids[6] = {1, 2, 3, 4, 5, 0};
};

TEST_F(SentenceFolder, IsFollowedFromC) {
  seqfuse_encoder_t model = nullptr;
  const seqfuse_token_batch_t batch = {2, 3, ids}, too_long = {1, 6, ids};
  std::vector<float> y(2 * 3);
  ASSERT_EQ(seqfuse_encoder_load(&model, folder.path().c_str(), nullptr), seqfuse_success);
  EXPECT_EQ(seqfuse_encoder_embed(model, &batch, y.data(), 1), seqfuse_unimplemented);
  seqfuse_encoder_destroy(model);

  const seqfuse_encoder_options_t options = {.prepared_text = 1};
  seqfuse_encoder_sizes_t sizes;
  ASSERT_EQ(seqfuse_encoder_load(&model, folder.path().c_str(), &options), seqfuse_success);
  ASSERT_EQ(seqfuse_encoder_sizes(model, &sizes), seqfuse_success);
  EXPECT_EQ((Shape{sizes.hidden_size, sizes.embedding_size, sizes.max_tokens}), (Shape{4, 3, 5}));
  EXPECT_NE(seqfuse_encoder_embed(model, &too_long, y.data(), 1), seqfuse_success);
  EXPECT_EQ(seqfuse_encoder_embed(model, &batch, y.data(), 1), seqfuse_success);
  seqfuse_encoder_destroy(model);

  const EncoderModel whole(folder.path(), {.pooling = Pooling::kMax, .normalize = true});
  const Array expected = whole.Embed({Tensor(ids, {2, 3})});
  for (int64_t i = 0; i < 6; ++i) EXPECT_EQ(y[i], expected.at<float>(i / 3, i % 3));
  const Array none = whole.Embed({Tensor(ids, {0})});
  EXPECT_EQ(none.shape, (Shape{0, 4}));
}

// Any exception but an Error fails the test.
TEST_F(SentenceFolder, GivesEmbeddingsOrAnErrorWhateverIsCutOrChanged) {
  int64_t worked = 0, refused = 0;
  const auto attempt = [&](const char* name, const std::string& text) {
    folder.Write(name, text);
    try {
      const Array y =
          EncoderModel(folder.path(), {.prepared_text = true}).Embed({Tensor(ids, {1})}, 1);
      worked += std::isfinite(y.at<float>(0, 0)) ? 1 : 0;
    } catch (const Error&) {
      ++refused;
    }
  };
  for (const auto& [name, text] : SentenceFiles()) {
    for (size_t at = 0; at < text.size(); ++at) {
      attempt(name, text.substr(0, at));
      if (text[at] != ':') continue;
      // The value's name goes to one of another type.
      for (const char* value : {"null", "true", "0", "-1", "2.5", "NaN", "\"\"", "[]", "[0]", "{}"})
        attempt(name, Concat(text.substr(0, at + 1), value, R"(,"unpad_inputs")", text.substr(at)));
    }
    folder.Write(name, text);
  }
  EXPECT_GT(worked, 0);
  EXPECT_GT(refused, worked);
}

}  // namespace
}  // namespace seqfuse::test
