#include "data/jsonl.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace trainer {
namespace {

// Fills a record straight from the parser's events, which is several times faster than building a tree.
class RecordParser final : public nlohmann::json_sax<Json> {
 public:
  JsonlRecord record;
  std::string problem;

  bool start_object(size_t /*size*/) override { return (depth_ == 0 || other_value()) && ++depth_ > 0; }
  bool start_array(size_t /*size*/) override {
    if (depth_ == 1 && list_ != nullptr) {
      list_->emplace();
    } else if (!other_value()) {
      return false;
    }
    return ++depth_ > 0;
  }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }

  bool key(std::string& name) override {
    if (depth_ != 1) return true;
    key_ = name;
    list_ = name == "input_ids"        ? &record.input_ids
            : name == "labels"         ? &record.labels
            : name == "attention_mask" ? &record.attention_mask
                                       : nullptr;
    const bool repeated = list_ != nullptr ? list_->has_value() : name == "text" && record.text;
    return !repeated || fail(fmt::format("\"{}\" is given twice", name));
  }

  bool number_integer(int64_t value) override {
    if (depth_ != 2 || list_ == nullptr) return other_value();
    (*list_)->push_back(value);
    return true;
  }
  bool number_unsigned(uint64_t value) override {
    return value <= INT64_MAX ? number_integer(static_cast<int64_t>(value)) : other_value();
  }
  // Data frames write whole numbers as 17.0.
  bool number_float(double value, const std::string& /*text*/) override {
    const bool whole = value == std::floor(value) && std::abs(value) <= 0x1p53;
    return whole ? number_integer(static_cast<int64_t>(value)) : other_value();
  }
  bool string(std::string& value) override {
    if (depth_ != 1 || key_ != "text") return other_value();
    record.text = std::move(value);
    return true;
  }
  bool null() override { return depth_ == 1 || other_value(); }
  bool boolean(bool value) override {
    return list_ == &record.attention_mask ? number_integer(value ? 1 : 0) : other_value();
  }
  bool binary(Json::binary_t& /*value*/) override { return other_value(); }

  bool parse_error(size_t column, const std::string& /*token*/, const nlohmann::detail::exception& error) override {
    return fail(fmt::format("broken JSON at column {}: {}", column, plain_reason(error)));
  }

 private:
  // A value that no field takes: fine inside a field that is passed over, and wrong anywhere else.
  bool other_value() {
    if (depth_ == 0) return fail("each line must be one JSON object, {...}");
    return list_ == nullptr || fail(fmt::format("\"{}\" must be a list of whole numbers", key_));
  }

  bool fail(std::string why) {
    problem = std::move(why);
    return false;
  }

  int64_t depth_ = 0;
  std::string key_;
  std::optional<std::vector<int64_t>>* list_ = nullptr;
};

}  // namespace

JsonlFile::JsonlFile(const fs::path& path)
    : name_(path.string()), file_(path), text_(without_byte_order_mark(file_.bytes(), name_)) {}

std::optional<int64_t> JsonlFile::skip_blanks(int64_t offset) const {
  const size_t found = text_.find_first_not_of(" \t\r\n", offset);
  if (found == std::string_view::npos) return std::nullopt;
  return found;
}

std::string_view JsonlFile::line(int64_t offset) const {
  const std::string_view rest = text_.substr(offset);
  return rest.substr(0, rest.find('\n'));
}

JsonlRecord JsonlFile::read(int64_t offset) const {
  const std::string_view text = line(offset);
  // The parser would take a zero byte for the end of the line, and so lose whatever follows it.
  if (text.find('\0') != std::string_view::npos) refuse(offset, "it holds a zero byte; save the file as UTF-8");
  RecordParser parser;
  if (!Json::sax_parse(text, &parser)) refuse(offset, parser.problem);
  return std::move(parser.record);
}

void JsonlFile::refuse(int64_t offset, std::string_view why) const {
  throw InputError("{}: line {}: {}", name_, std::ranges::count(text_.substr(0, offset), '\n') + 1, why);
}

}  // namespace trainer
