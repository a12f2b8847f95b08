#include "report/report.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "base/error.h"
#include "base/text.h"
#include "report/logged_record.h"

namespace trainer {
namespace {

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

void add_record(std::string_view line, const LoggedRecord& record, RunSummary& run) {
  const std::string_view event = record.text("event");
  if (event.empty()) throw InputError("the record has no event; is this a run's metrics.jsonl?");
  if (event == "sample" && record.number("step")) add_sample(line, step_of(record), run);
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
    record.parse(line);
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
               if (parse_unless_torn(text, !file.eof(), record)) add_record(text, record, run);
             });
  }
  if (file.bad()) fail_to_read(history);
  if (!file.eof())
    throw InputError("{}: line {} is longer than {}", history.string(), number, format_bytes(kLongestLine));
  if (run.launches.empty() && run.training.empty() && run.evaluation.empty()) {
    throw InputError("{} holds no records of a run", history.string());
  }
  // Under another name, it may be a copy from another run.
  if (history.filename() == kHistoryName) {
    add_settings(history.parent_path(), run);
    add_rollouts(history.parent_path(), run);
  }
  return run;
}

}  // namespace trainer
