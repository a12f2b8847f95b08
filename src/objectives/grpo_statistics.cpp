#include "objectives/grpo_statistics.h"

#include <algorithm>
#include <cmath>

namespace trainer {
namespace {

constexpr const char* kSquares = "squared rewards";

std::string count_name(const std::string& field) { return "completions with " + field; }

int64_t count_of(const Totals& totals, const std::string& field) {
  return std::llround(*totals.mean(count_name(field), 1));
}

}  // namespace

RewardStatistics::RewardStatistics(std::span<const RewardOptions> rewards) : fields_{"reward"} {
  for (const RewardOptions& reward : rewards) {
    if (!reward.name.empty()) fields_.push_back("reward_" + reward.name);
  }
}

std::vector<std::string> RewardStatistics::names() const {
  std::vector<std::string> names = {kSquares};
  for (const std::string& field : fields_)
    names.insert(names.end(), {field, count_name(field), field + "_polyak", count_name(field + "_polyak")});
  return names;
}

void RewardStatistics::add(const Rollout& rollout, const std::string& suffix, Statistics& statistics) const {
  // Either all rewards have a name, or there is only one.
  for (size_t i = 0; i < fields_.size(); ++i) {
    const std::optional<double> value = i == 0 ? rollout.reward : rollout.scores[i - 1];
    if (!value) continue;
    statistics.add(fields_[i] + suffix, static_cast<float>(*value));
    statistics.add(count_name(fields_[i] + suffix), 1);
  }
  if (!rollout.reward || !suffix.empty()) return;
  // Two floats hold the square of one exactly, so a small deviation from a large mean is not lost.
  const auto reward = static_cast<float>(*rollout.reward);
  const float square = reward * reward;
  statistics.add(kSquares, square);
  statistics.add(kSquares, std::fma(reward, reward, -square));
}

Metrics RewardStatistics::means(const Totals& totals, bool with_polyak) const {
  Metrics metrics;
  const auto add_mean = [&](const std::string& field) {
    metrics.push_back({field, totals.mean(field, count_of(totals, field))});
  };
  for (const std::string& field : fields_) {
    add_mean(field);
    if (with_polyak) add_mean(field + "_polyak");
  }
  return metrics;
}

std::optional<double> RewardStatistics::deviation(const Totals& totals) {
  const int64_t count = count_of(totals, "reward");
  if (count < 2) return std::nullopt;
  const double mean = *totals.mean("reward", count);
  const double variance = *totals.mean(kSquares, count) - mean * mean;
  return std::sqrt(std::max(variance, 0.0) * static_cast<double>(count) / static_cast<double>(count - 1));
}

}  // namespace trainer
