#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_tree.h"
#include "base/metric.h"
#include "base/text.h"
#include "report/report.h"

namespace trainer {
namespace {

// One line of metrics.jsonl. Lists, and objects other than `spans`, are left out.
struct LoggedRecord {
  struct Text {
    std::string key;
    std::string value;
  };
  struct SpanSeconds {
    std::string name;
    double mean = 0;
    double max = 0;
  };

  Metrics numbers;
  std::vector<Text> texts;
  std::vector<SpanSeconds> spans;

  std::optional<double> number(std::string_view key) const {
    const auto found = std::ranges::find(numbers, key, &Metric::name);
    return found == numbers.end() ? std::nullopt : found->value;
  }

  // Empty if it is absent.
  std::string_view text(std::string_view key) const {
    const auto found = std::ranges::find(texts, key, &Text::key);
    return found == texts.end() ? std::string_view() : found->value;
  }
};

// Fills a record straight from the parser's events, since a tree for each of a million lines would be slow. It
// replaces the contents but keeps their memory, and throws InputError unless the line is one JSON object.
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

int64_t step_of(const LoggedRecord& record) {
  constexpr double kLargestExact = 0x1p53;
  const double step = record.number("step").value_or(-1);
  if (step < 0 || step > kLargestExact || step != std::floor(step)) {
    throw InputError("this {} record needs a whole number as its step", record.text("event"));
  }
  return static_cast<int64_t>(step);
}

// Counts that are neither worth a curve nor offered as an axis.
bool is_bookkeeping(std::string_view key) {
  return key == "step" || key == "updates" || key == "targets" || key == "epoch" || key == "name";
}

void add_numbers(const LoggedRecord& record, int64_t step, RunSummary::SeriesByField& fields) {
  for (const auto& [key, text] : record.texts) {
    if (key == "loss" || fields.contains(key)) throw InputError("{} is text, but must be a number or null", key);
  }
  for (const auto& [key, value] : record.numbers) {
    if (is_bookkeeping(key)) continue;
    Series& series = fields[key];
    if (!series.bins().empty() && step < series.bins().back().last_step) {
      throw InputError("step {} comes after step {}; a file holds one run, in order", step,
                       series.bins().back().last_step);
    }
    series.add(step, value);
  }
}

void add_spans(const LoggedRecord& record, int64_t step, RunSummary& run) {
  if (record.spans.empty()) return;
  double unclaimed = record.number("step_s").value_or(0);
  for (const auto& [name, mean, max] : record.spans) {
    RunSummary::SpanTimes& times = run.spans[name];
    times.mean.add(step, mean);
    times.slowest_sum += max;
    times.within_step = name != "evaluation" && name != "checkpoint";
    if (times.within_step) unclaimed -= mean;
  }
  run.spans["other"].mean.add(step, std::max(0.0, unclaimed));
}

void add_record(const LoggedRecord& record, RunSummary& run) {
  const std::string_view event = record.text("event");
  if (event.empty()) throw InputError("the record has no event; is this a run's metrics.jsonl?");
  if (event != "start" && event != "step" && event != "eval" && event != "end") return;

  const int64_t step = step_of(record);
  run.last_step = std::max(run.last_step, step);
  run.end_reason = event == "end" ? record.text("reason") : "";
  if (event == "start") {
    run.launches.push_back({.step = step,
                            .device = std::string(record.text("device")),
                            .precision = std::string(record.text("precision")),
                            .world_size = record.number("world_size"),
                            .parameters = record.number("parameters"),
                            .total_steps = record.number("total_steps")});
  } else if (event == "step") {
    add_numbers(record, step, run.training);
    add_spans(record, step, run);
  } else if (event == "eval") {
    add_numbers(record, step, run.evaluation[std::string(record.text("name"))]);
  }
}

// False for a last line that the run is still writing, or was killed in.
bool parse_unless_torn(std::string_view line, bool has_newline, LoggedRecord& record) {
  try {
    LoggedRecordBuilder builder(record, line);
    Json::sax_parse(line, &builder);
    return true;
  } catch (const InputError&) {
    if (has_newline) throw;
    return false;
  }
}

}  // namespace

RunSummary summarise_run(const fs::path& history, std::string name) {
  // Not mapped, because a run that resumes meanwhile makes the file shorter.
  std::ifstream file(history, std::ios::binary);
  if (!file) fail_to_read(history);

  RunSummary run{.name = std::move(name)};
  LoggedRecord record;
  constexpr int64_t kLongestLine = 16 << 20;
  std::string buffer(kLongestLine + 1, '\0');
  int64_t number = 1;
  for (; file.getline(buffer.data(), std::ssize(buffer)); ++number) {
    const std::string_view line(buffer.data(), file.gcount() - (file.eof() ? 0 : 1));
    const std::string_view text = trimmed(number == 1 ? without_byte_order_mark(line, history.string()) : line);
    if (text.empty()) continue;
    at_place([&] { return fmt::format("{}: line {}", history.string(), number); },
             [&] {
               if (parse_unless_torn(text, !file.eof(), record)) add_record(record, run);
             });
  }
  if (file.bad()) fail_to_read(history);
  if (!file.eof())
    throw InputError("{}: line {} is longer than {}", history.string(), number, format_bytes(kLongestLine));
  if (run.launches.empty() && run.training.empty() && run.evaluation.empty()) {
    throw InputError("{} holds no records of a run", history.string());
  }
  return run;
}

}  // namespace trainer
