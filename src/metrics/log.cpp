#include "metrics/log.h"

#include <fmt/chrono.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/printable.h"
#include "base/progress.h"

namespace trainer {
namespace {

Json number_or_null(std::optional<double> value) { return value && std::isfinite(*value) ? Json(*value) : Json(); }

void add_metrics(const Metrics& metrics, Json& record) {
  for (const Metric& metric : metrics) record[metric.name] = number_or_null(metric.value);
}

void add_launch(const LaunchRecord& launch, Json& record) {
  std::error_code gone;
  record.update({{"time", fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)))},
                 {"version", launch.version},
                 {"build", launch.build},
                 {"command", launch.command},
                 {"working_folder", fs::current_path(gone).string()},
                 {"allowed_changes", launch.allowed_changes},
                 {"changed_keys", launch.changed_keys}});
  if (launch.branch) record["branch"] = *launch.branch;
}

Json end_record(int64_t step, std::string_view reason) {
  return {{"event", "end"}, {"step", step}, {"reason", reason}};
}

}  // namespace

Log::Log(const Settings& settings)
    : settings_(settings),
      table_({settings.polyak, settings.peak_tokens_per_s.has_value(), settings.hash, settings.examples},
             is_terminal(STDOUT_FILENO)) {}

bool Log::keep_history(const fs::path& output, int64_t resumed_step, bool tensorboard) {
  if (settings_.silent) return false;
  const fs::path path = output / History::kFileName;
  history_.emplace(path, resumed_step);
  if (tensorboard) tensorboard_.emplace(output / "tensorboard", path);
  return history_->has_evaluation();
}

template <class Write>
void Log::or_remember(const Write& write) {
  try {
    write();
  } catch (const std::runtime_error&) {
    if (!failure_) failure_ = std::current_exception();
  }
}

void Log::sync(const fs::path& output) {
  const std::lock_guard lock(mutex_);
  if (history_) or_remember([&] { history_->sync(output / History::kFileName); });
}

// Whoever closes the output of a run that has a history, as `head` does, has lost nothing.
void Log::require_written() const {
  if (failure_) std::rethrow_exception(failure_);
  const std::error_code& error = console_.error();
  const bool was_closed =
      error == std::errc::broken_pipe || error == std::errc::bad_file_descriptor || error == std::errc::io_error;
  if (error && !(history_ && was_closed)) throw Error("cannot write to standard output: {}", error.message());
}

void Log::introduce(const std::string& text) {
  if (!settings_.silent && !settings_.json) console_.print(text);
}

Json LayoutRecord::to_json() const {
  return {{"micro", micro}, {"recompute", recompute}, {"shard", shard}, {"offload", offload}};
}

void Log::start(const StartRecord& record) {
  Json fields = {{"event", "start"},        {"world_size", record.world_size}, {"replicas", record.replicas},
                 {"device", record.device}, {"precision", record.precision},   {"parameters", record.parameters}};
  fields["trained_parameters"] = record.trained_parameters;
  if (record.total_steps) fields["total_steps"] = *record.total_steps;
  fields["step"] = record.step;
  fields["layout"] = record.layout.to_json();
  if (record.launch) add_launch(*record.launch, fields);
  emit(fields);
}

void Log::step(const Clock& clock, const Totals& totals, const StepFacts& facts) {
  if (settings_.silent) return;
  Json fields = {
      {"event", "step"}, {"step", clock.step}, {"updates", clock.updates}, {"samples", clock.counts.samples}};
  if (!settings_.examples) fields["tokens"] = clock.counts.tokens;
  fields["targets"] = clock.counts.targets;
  fields["epoch"] = facts.epoch;
  add_metrics(facts.metrics, fields);
  if (!fields.contains("lr")) fields["lr"] = facts.lr;  // an optimizer may choose its own
  if (facts.has_gradient) fields["grad_norm"] = number_or_null(totals.gradient_norms().back());
  const double tokens_per_s = static_cast<double>(totals.counts().tokens) / facts.seconds;
  fields["step_s"] = facts.seconds;
  fields[settings_.examples ? "samples_per_s" : "tokens_per_s"] = tokens_per_s;
  if (settings_.peak_tokens_per_s) fields["mfu"] = tokens_per_s / *settings_.peak_tokens_per_s;
  if (clock.skipped > 0) fields["skipped"] = clock.skipped;
  if (settings_.hash) fields["weights_hash"] = fmt::format("{:016x}", totals.weights_hash());
  fields["spans"] = facts.times.fields();
  emit(fields);
}

void Log::eval(int64_t step, const Evaluation& evaluation) {
  Json fields = {{"event", "eval"}, {"step", step}};
  if (!model_.empty()) fields["model"] = model_;
  if (!evaluation.name.empty()) fields["name"] = evaluation.name;
  add_metrics(evaluation.metrics, fields);
  fields["samples"] = evaluation.counts.samples;
  fields["targets"] = evaluation.counts.targets;
  emit(fields);
}

void Log::sample(int64_t step, const Json& prompt, const std::string& text, bool is_reply) {
  Json fields = {{"event", "sample"}, {"step", step}, {"prompt", prompt}, {"text", text}};
  if (is_reply) fields["reply"] = true;
  emit(fields);
}

void Log::checkpoint(int64_t step, const fs::path& path) {
  emit({{"event", "checkpoint"}, {"step", step}, {"path", path.string()}});
}

void Log::milestone(int64_t step, const fs::path& path) {
  emit({{"event", "milestone"}, {"step", step}, {"path", path.string()}});
}

void Log::end(int64_t step, std::string_view reason, const RankTimings& times) {
  Json fields = end_record(step, reason);
  if (times.seconds() > 0) fields.update({{"seconds", times.seconds()}, {"spans", times.fields()}});
  if (const auto rank = times.straggler()) fields["straggler"] = *rank;
  if (const auto rank = times.starved()) fields["starved"] = *rank;
  emit(fields);
}

void Log::fail() noexcept {
  // The main thread may be stuck in a write to a full pipe.
  const std::unique_lock lock(mutex_, std::chrono::seconds(1));
  try {
    if (lock && running_) write(end_record(last_step_, "error"));
  } catch (const std::exception&) {
    // The disk may be what failed, and that error is already on its way.
  }
}

void Log::emit(const Json& record) {
  if (settings_.silent) return;
  const std::lock_guard lock(mutex_);
  write(record);
}

void Log::write(const Json& record) {
  running_ = record["event"] != "end";
  last_step_ = std::max(last_step_.load(), record["step"].get<int64_t>());
  const std::string line = to_text(record);
  if (history_) or_remember([&] { history_->append(line + "\n"); });
  if (tensorboard_) or_remember([&] { tensorboard_->add(record); });
  console_.print(settings_.json ? printable(line) + "\n" : table_.render(record));
}

}  // namespace trainer
