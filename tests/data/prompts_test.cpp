#include "data/prompts.h"

#include "tests/data/opening.h"
#include "tests/support/catch.h"

namespace trainer {
namespace {

using namespace test;

using Records = std::vector<std::string>;

Corpus prompts_in(const std::string& text, const std::string& keys = "") {
  const Folder folder;
  folder.write("a.jsonl", text);
  const auto check = [](const Json& record) {
    if (record.contains("bad")) throw InputError("it is bad");
    return RenderedPrompt{};
  };
  std::vector<std::string> notes;
  return open_prompts(options_from(R"({"train": "@a.jsonl", "seq_len": 8)" + keys + "}", folder, SampleKind::kPrompts),
                      /*for_training=*/true, check, std::nullopt, notes);
}

Records records_of(const Mixture& data) {
  Loader loader(data, std::nullopt);
  const Batch& batch = loader.load({0, 0, data.size()}, std::nullopt);
  Records records;
  for (int64_t i = 0; i < batch.size(); ++i) records.push_back(batch.record(i));
  return records;
}

}  // namespace

TEST_CASE("prompts keep their text, and may be held out") {
  const std::string plain = R"({"prompt": "a", "answer": 123456789012345678901234567890})";
  const std::string chat = R"({"prompt": [{"role": "user", "content": "b"}]})";
  const Corpus corpus = prompts_in("\xef\xbb\xbf" + plain + "\r\n\r\n" + chat);
  CHECK(records_of(corpus.train) == Records{plain, chat});
  CHECK(corpus.train.fingerprint() == prompts_in(plain + "\n" + chat + "\n").train.fingerprint());
  CHECK(corpus.train.fingerprint() != prompts_in(chat + "\n" + plain + "\n").train.fingerprint());

  const Corpus halves = prompts_in(plain + "\n" + chat, R"(, "eval": 0.5, "eval_split": "end")");
  CHECK(records_of(halves.train) == Records{plain});
  CHECK(records_of(halves.eval.at(0).samples) == Records{chat});
  CHECK_THAT(refusal_of([] { prompts_in("\n"); }), ContainsSubstring("holds no record"));
}

TEST_CASE("a bad prompt is refused by file and line") {
  const auto row = GENERATE(table<std::string, std::string>({
      {R"({"prompt": "a", "bad": 1})", "it is bad"},
      {R"({"question": "a"})", R"(a record needs a "prompt")"},
      {R"({"prompt": 3})", R"("prompt" must be text or a list)"},
      {R"({"prompt": ""})", R"("prompt" is empty)"},
      {R"({"prompt": []})", R"("prompt" is empty)"},
      {R"({"prompt": ["a"]})", R"(a message needs a "role")"},
      {R"({"prompt": "a", "prompt": "b"})", "the key prompt is given twice"},
      {R"({"prompt": "a"} // b)", "broken JSON"},
      {R"(["a"])", "each line must be one JSON object"},
  }));
  CHECK_THAT(refusal_of([&] { prompts_in("{\"prompt\": \"fine\"}\n\n" + std::get<0>(row)); }),
             ContainsSubstring("a.jsonl: line 3: " + std::get<1>(row)));
}

}  // namespace trainer
