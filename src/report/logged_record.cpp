#include "report/logged_record.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace trainer {
namespace {

// Fills a record straight from the parser's events, since a tree for each of a million lines would be slow.
class LoggedRecordParser final : public nlohmann::json_sax<Json> {
 public:
  explicit LoggedRecordParser(LoggedRecord& record) : record_(record) {}

  bool start_object(size_t /*size*/) override {
    ++depth_;
    if (depth_ == kInSpans) in_spans_ = key_ == "spans";
    if (depth_ == kInOneSpan && in_spans_) record_.spans.push_back({.name = key_});
    return true;
  }
  bool start_array(size_t /*size*/) override {
    require_record();
    if (in_spans_) refuse_span();
    return ++depth_ > 0;
  }
  bool end_object() override {
    if (depth_ == kInSpans) in_spans_ = false;
    return --depth_ >= 0;
  }
  bool end_array() override { return --depth_ >= 0; }
  bool key(std::string& name) override {
    key_ = name;
    return true;
  }

  bool null() override { return number(std::nullopt); }
  bool number_integer(int64_t value) override { return number(static_cast<double>(value)); }
  bool number_unsigned(uint64_t value) override { return number(static_cast<double>(value)); }
  bool number_float(double value, const std::string& /*text*/) override { return number(value); }
  bool string(std::string& value) override {
    require_record();
    if (in_spans_) refuse_span();
    if (depth_ == kInRecord) record_.texts.push_back({key_, value});
    return true;
  }
  bool boolean(bool /*value*/) override { return require_record(); }
  bool binary(binary_t& /*value*/) override { return require_record(); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    throw InputError("not JSON: {}", plain_reason(error));
  }

 private:
  static constexpr int kInRecord = 1, kInSpans = 2, kInOneSpan = 3;

  bool require_record() const {
    if (depth_ < kInRecord) throw InputError("expected one JSON object on each line");
    return true;
  }
  [[noreturn]] static void refuse_span() { throw InputError("each of the spans must have the numbers mean and max"); }

  bool number(std::optional<double> value) {
    require_record();
    if (depth_ == kInRecord) record_.numbers.push_back({key_, value});
    if (!in_spans_ || !value) return true;
    if (depth_ != kInOneSpan) refuse_span();
    if (key_ == "mean") record_.spans.back().mean = *value;
    if (key_ == "max") record_.spans.back().max = *value;
    return true;
  }

  LoggedRecord& record_;
  std::string key_;
  int depth_ = 0;
  bool in_spans_ = false;
};

}  // namespace

void LoggedRecord::parse(std::string_view line) {
  numbers.clear();
  texts.clear();
  spans.clear();
  LoggedRecordParser parser(*this);
  Json::sax_parse(line, &parser);
}

std::optional<double> LoggedRecord::number(std::string_view key) const {
  const auto found = std::ranges::find(numbers, key, &Number::key);
  return found == numbers.end() ? std::nullopt : found->value;
}

std::string_view LoggedRecord::text(std::string_view key) const {
  const auto found = std::ranges::find(texts, key, &Text::key);
  return found == texts.end() ? std::string_view() : found->value;
}

}  // namespace trainer
