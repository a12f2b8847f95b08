// These run on the device that TEST_DEVICE names. tests/cli/test_sample.py compares with transformers.
#include "generate/generator.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "kernels/devices.h"
#include "model/families/families.h"
#include "model/model_instance.h"
#include "tests/support/catch.h"

namespace trainer {
namespace {

using Ids = std::vector<int32_t>;

constexpr int64_t kVocab = 37;
constexpr int64_t kContext = 12;

std::unique_ptr<Backend> open_test_device(int threads) {
  const char* device = std::getenv("TEST_DEVICE");
  return device != nullptr && std::string_view(device) == "cuda" ? open_gpu(0) : open_cpu(threads);
}

TransformerSpec tiny(const std::string& family) {
  Json config = Json::parse(family == "gpt2" ? R"({"n_layer": 2, "n_embd": 32, "n_head": 1, "n_positions": 12})"
                                             : R"({"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24,
                                                   "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
                                                   "max_position_embeddings": 12})");
  config.update({{"model_type", family}, {"vocab_size", kVocab}, {"tie_word_embeddings", false}});
  return parse_hf_config(config, family);
}

class TinyGenerator {
 public:
  TinyGenerator(const std::string& family, int64_t rows, int threads = 1, int64_t context = kContext)
      : spec_{tiny(family)},
        backend_(open_test_device(threads)),
        generator_(model_.transformer_layers(), {.rows = rows, .context = context}, *backend_, memory_) {
    // Large enough that every earlier token matters.
    model_.load([](Parameter parameter, int64_t first, std::span<float> values) {
      parameter.deviation = 0.3F;
      draw_initial_values(1, parameter, first, values);
    });
    generator_.prepare();
  }

  // The keys count up from `key`.
  std::vector<Ids> operator()(const std::vector<Ids>& prompts, const Generator::Options& options, uint64_t key = 0,
                              const Generator::OnToken& on_token = {}) {
    std::vector<Generator::Prompt> keyed;
    keyed.reserve(prompts.size());
    for (const Ids& ids : prompts) keyed.push_back({ids, key++});
    return generator_.generate(model_.weights(), keyed, options, on_token);
  }

  const MemoryPlan& plan() const { return memory_.plan(); }

 private:
  ModelSpec spec_;
  std::unique_ptr<Backend> backend_;
  Memory memory_ = Memory::on(*backend_);
  ModelInstance model_{spec_, {}, *backend_, memory_};
  Generator generator_;
};

const std::vector<Ids> kPrompts = {{5, 1, 9}, {36}, {7, 7, 0, 2, 30, 4, 11}, {8, 3}, {8, 3}, {8, 3}, {8, 3, 1}};

TEST_CASE("a batch of unequal prompts gives what each gives alone", "[generate]") {
  const std::string family = GENERATE("gpt2", "llama", "qwen2", "qwen3");
  CAPTURE(family);
  TinyGenerator generate(family, std::ssize(kPrompts));
  const Generator::Options options{.max_new_tokens = 5, .stop_tokens = {3, 10, 17, 24, 31}};
  const std::vector<Ids> together = generate(kPrompts, options);
  for (size_t i = 0; i < kPrompts.size(); ++i) CHECK(generate({kPrompts[i]}, options, i)[0] == together[i]);
  CHECK(std::set(together.begin() + 3, together.begin() + 6).size() > 1);
  // With fewer rows, prompts take over those that others leave.
  CHECK(TinyGenerator(family, 3)(kPrompts, options) == together);
}

TEST_CASE("the cache gives what reading everything again gives", "[generate]") {
  const std::string family = GENERATE("gpt2", "llama", "qwen2", "qwen3");
  CAPTURE(family);
  TinyGenerator generate(family, 1);
  Ids text = {5, 1, 9};
  const Ids completion = generate({text}, {.max_new_tokens = 8})[0];
  REQUIRE(completion.size() == 8);
  for (const int32_t id : completion) {
    CHECK(generate({text}, {.max_new_tokens = 1})[0] == Ids{id});
    text.push_back(id);
  }
}

// A GPU draws 16 ids at a time, in rows that are rounded up to 4 here. Each id must be what a call for it alone draws.
TEST_CASE("long completions that end one after another", "[generate]") {
  constexpr int64_t kLongContext = 70;
  TinyGenerator generate("qwen3", 5, 1, kLongContext);
  const std::vector<Ids> prompts = {
      Ids(kLongContext - 8, 2), {5, 1, 9}, Ids(kLongContext - 20, 4), {36}, Ids(kLongContext, 1)};
  const std::vector<Ids> together = generate(prompts, {.max_new_tokens = 36});
  const std::vector<size_t> lengths = {9, 36, 21, 36, 1};
  for (size_t row = 0; row < prompts.size(); ++row) {
    REQUIRE(together[row].size() == lengths[row]);
    for (size_t at = lengths[row] - 1; at < lengths[row]; at -= 9) {
      Ids text = prompts[row];
      text.insert(text.end(), together[row].begin(), together[row].begin() + static_cast<std::ptrdiff_t>(at));
      CHECK(generate({text}, {.max_new_tokens = 1}, row)[0] == Ids{together[row][at]});
    }
  }
}

TEST_CASE("prompts that take several passes, on any number of threads", "[generate][cpu]") {
  std::vector<Ids> prompts(400);
  for (size_t i = 0; i < prompts.size(); ++i) {
    for (size_t at = 0; at < 6 + i % 6; ++at) prompts[i].push_back(static_cast<int32_t>(random_bits(i, at) % kVocab));
  }
  const Generator::Options options{.sampling = {.temperature = 0.9F, .top_k = 20, .top_p = 0.9F}, .max_new_tokens = 3};
  TinyGenerator generate("qwen3", std::ssize(prompts));
  const std::vector<Ids> together = generate(prompts, options);
  for (size_t i = 0; i < prompts.size(); i += 19) CHECK(generate({prompts[i]}, options, i)[0] == together[i]);
  CHECK(TinyGenerator("qwen3", std::ssize(prompts), 3)(prompts, options) == together);
}

TEST_CASE("a completion ends at a stop token, its limit or the context", "[generate]") {
  TinyGenerator generate("gpt2", 3);
  const std::vector<Ids> prompts = {{4}, Ids(kContext - 2, 6), Ids(kContext, 6)};
  std::vector<Ids> announced(prompts.size()), ended(prompts.size());
  const std::vector<Ids> unstopped =
      generate(prompts, {.max_new_tokens = 6}, 0, [&](size_t prompt, int32_t id, bool is_last) {
        announced[prompt].push_back(id);
        if (is_last) ended[prompt] = announced[prompt];
      });
  CHECK(announced == unstopped);
  CHECK(ended == unstopped);
  REQUIRE(unstopped[0].size() == 6);
  CHECK(unstopped[1].size() == 3);
  CHECK(unstopped[2].size() == 1);

  const int32_t stop = unstopped[0][2];
  CHECK(generate(prompts, {.max_new_tokens = 6, .stop_tokens = {stop}})[0] ==
        Ids(unstopped[0].begin(), std::ranges::find(unstopped[0], stop) + 1));
  CHECK(generate(prompts, {.max_new_tokens = 0}) == std::vector<Ids>(3));
  CHECK(generate({}, {.max_new_tokens = 6}).empty());
}

TEST_CASE("prompts that cannot be read are refused", "[generate]") {
  TinyGenerator generate("llama", 1);
  for (const Ids& prompt : {Ids{}, Ids{kVocab}, Ids{-1}, Ids(kContext + 1)}) {
    CHECK_THROWS_AS(generate({prompt}, {.max_new_tokens = 1}), InputError);
  }
}

TEST_CASE("a generator's memory can be counted without taking it", "[generate]") {
  const ModelSpec spec{tiny("qwen3")};
  const std::unique_ptr<Backend> backend = open_test_device(1);
  Memory counted = Memory::counting(*backend);
  const ModelInstance model(spec, {}, *backend, counted);
  const Generator generator(model.transformer_layers(), {.rows = 5, .context = kContext}, *backend, counted);
  CHECK(counted.plan().bytes == TinyGenerator("qwen3", 5).plan().bytes);
}

}  // namespace
}  // namespace trainer
