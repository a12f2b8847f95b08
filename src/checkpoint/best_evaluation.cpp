#include "checkpoint/best_evaluation.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace trainer {

double better_direction(std::string_view metric) {
  return metric.starts_with("accuracy") || metric.starts_with("token_accuracy") || metric.starts_with("reward") ? 1
                                                                                                                : -1;
}

BestEvaluation::BestEvaluation(const Recipe& recipe) {
  const std::vector<EvalSet>& sets = recipe.corpus.eval;
  if (sets.empty()) return;
  set_ = sets.front().name;
  metric_ = recipe.evaluation_fields(sets.front()).front();
  bool is_wanted = recipe.config.checkpoint.best;
  for (const Json& algorithm : recipe.config.resolved->at("algorithms")) {
    if (algorithm["type"] != "early_stopping") continue;
    is_wanted = true;
    metric_ = algorithm["metric"];
    set_ = algorithm["name"].is_null() ? "" : algorithm["name"];
  }
  // After a change of metric or of samples, the old best means nothing.
  if (const auto set = std::ranges::find(sets, set_, &EvalSet::name); is_wanted && set != sets.end())
    key_ = fmt::format("best.{}.{}", metric_, set->samples.fingerprint());
}

bool BestEvaluation::is_beaten_by(int64_t step, std::span<const Evaluation> sets, Notebook& notebook) const {
  if (!is_kept()) return false;
  const Metrics& metrics = std::ranges::find(sets, set_, &Evaluation::name)->metrics;
  const double value = std::ranges::find(metrics, metric_, &Metric::name)->value.value_or(NAN);
  if (!std::isfinite(value)) return false;
  if (notebook.contains(key_) && better_direction(metric_) * (value - notebook[key_]) <= 0) return false;
  notebook[key_] = value;
  notebook[key_ + ".step"] = static_cast<double>(step);
  return true;
}

bool BestEvaluation::is_a_best(int64_t step, const Notebook& notebook) {
  return std::ranges::any_of(notebook, [&](const auto& entry) {
    return entry.first.starts_with("best.") && entry.first.ends_with(".step") &&
           entry.second == static_cast<double>(step);
  });
}

}  // namespace trainer
