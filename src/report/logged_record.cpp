#include "report/logged_record.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_tree.h"

namespace trainer {
namespace {

// Fills a record straight from the parser's events, since a tree for each of a million lines would be slow.
class LoggedRecordBuilder final : public nlohmann::json_sax<Json> {
 public:
  LoggedRecordBuilder(LoggedRecord& record, std::string_view line) : record_(record), line_(line) {
    record_.numbers.clear();
    record_.texts.clear();
    record_.spans.clear();
  }

  bool start_object(size_t /*size*/) override {
    ++depth_;
    if (depth_ == kInSpans) in_spans_ = key_ == "spans";
    if (depth_ == kInOneSpan && in_spans_) record_.spans.push_back({.name = key_});
    return true;
  }
  bool end_object() override {
    if (depth_ == kInSpans) in_spans_ = false;
    return --depth_ >= 0;
  }
  bool start_array(size_t /*size*/) override { return check_place() && ++depth_ > 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool key(std::string& name) override {
    key_ = name;
    return true;
  }
  bool null() override { return add_number(std::nullopt); }
  bool number_integer(int64_t value) override { return add_number(static_cast<double>(value)); }
  bool number_unsigned(uint64_t value) override { return add_number(static_cast<double>(value)); }
  bool number_float(double value, const std::string& /*text*/) override { return add_number(value); }
  bool string(std::string& value) override {
    check_place();
    if (depth_ == kInRecord) record_.texts.push_back({key_, value});
    return true;
  }
  bool boolean(bool /*value*/) override { return check_place(); }
  bool binary(binary_t& /*value*/) override { return check_place(); }
  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& error) override {
    throw InputError("not JSON: {}", why_not_json(line_, position, error));
  }

 private:
  static constexpr int kInRecord = 1, kInSpans = 2, kInOneSpan = 3;

  bool add_number(std::optional<double> value) {
    if (!in_spans_ || depth_ != kInOneSpan) {
      check_place();
      if (depth_ == kInRecord) record_.numbers.push_back({key_, value});
    } else if (key_ == "mean") {
      record_.spans.back().mean = value.value_or(0);
    } else if (key_ == "max") {
      record_.spans.back().max = value.value_or(0);
    }
    return true;
  }

  // For any value but an object or a span's seconds.
  bool check_place() const {
    if (depth_ < kInRecord) throw InputError("expected one JSON object on each line");
    if (in_spans_) throw InputError("each of the spans must have the numbers mean and max");
    return true;
  }

  LoggedRecord& record_;
  std::string_view line_;
  std::string key_;
  int depth_ = 0;
  bool in_spans_ = false;
};

}  // namespace

void LoggedRecord::parse(std::string_view line) {
  LoggedRecordBuilder builder(*this, line);
  Json::sax_parse(line, &builder);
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
