#include "base/text.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/length.h"
#include "tests/support/catch.h"
#include "tests/support/folder.h"

namespace trainer {

TEST_CASE("lengths are read in any spelling") {
  using enum Length::Unit;
  const auto is = [](const char* text, double amount, Length::Unit unit) {
    const auto length = Length::parse(text);
    return length && length->amount == amount && length->unit == unit;
  };
  CHECK(is("500", 500, kSteps));
  CHECK(is("500 BA", 500, kSteps));
  CHECK(is("3ep", 3, kEpochs));
  CHECK(is("1.5 Epochs", 1.5, kEpochs));
  CHECK(is("20000sp", 20000, kSamples));
  CHECK(is("1e9tok", 1e9, kTokens));
  CHECK(is("0.05dur", 0.05, kDuration));
  for (const char* bad : {"", "ep", "-1", "1.5", "3 fortnights", "nan", "inf tok", "1e30tok", "1,000"}) {
    CHECK_FALSE(Length::parse(bad));
  }
}

TEST_CASE("times and numbers are read and written for people") {
  CHECK(parse_seconds("3h50m") == 13800);
  CHECK(parse_seconds("1D 0.5h") == 88200);
  CHECK(parse_seconds("90") == 90);
  for (const char* bad : {"", "h", "3h50", "3:50", "-1s", "5ms"}) CHECK_FALSE(parse_seconds(bad));
  CHECK(format_seconds(13800) == "3h50m");
  CHECK(with_commas(-1234567) == "-1,234,567");
  CHECK(counted(2, "micro-batch") == "2 micro-batches");
  CHECK(format_bytes(3 << 29) == "1.5 GiB");
}

TEST_CASE("broken JSON is refused with its place") {
  const auto refusal = [](const std::string& text) {
    const test::Folder folder;
    return test::refusal_of([&] { read_json(folder.write("a.json", text)); });
  };
  CHECK(refusal("\xef\xbb\xbf// a comment\r\n{/* another */}").empty());
  CHECK_THAT(refusal("{\n  \"a\": 1,\n}"),
             ContainsSubstring("a.json: line 3, column 1") && ContainsSubstring("no comma"));
  CHECK_THAT(refusal("{'a': 1}"), ContainsSubstring("line 1, column 2") && ContainsSubstring("double quotes"));
  CHECK_THAT(refusal(R"({"a": {"b": 1, "b": 2}})"), ContainsSubstring("a.b is given twice"));
  CHECK_THAT(refusal(std::string(100000, '[')), ContainsSubstring("nested"));
  CHECK_THAT(refusal("\xff\xfe{"), ContainsSubstring("UTF-16"));
  CHECK_THAT(refusal(""), ContainsSubstring("line 1"));
}

}  // namespace trainer
