// The means of GRPO's reward and of each named part of it, over the completions that have one.
#pragma once

#include "objectives/rollouts.h"

namespace trainer {

class RewardStatistics {
 public:
  explicit RewardStatistics(std::span<const RewardOptions> rewards);

  // As records call the means: "reward", and then those of the named rewards.
  const std::vector<std::string>& fields() const { return fields_; }
  // Of all the sums that it keeps on the host.
  std::vector<std::string> names() const;

  // `suffix` is "_polyak" for a completion by the average, and else empty.
  void add(const Rollout& rollout, const std::string& suffix, Statistics& statistics) const;
  Metrics means(const Totals& totals, bool with_polyak) const;
  // Of the reward, with n - 1.
  static std::optional<double> deviation(const Totals& totals);

 private:
  std::vector<std::string> fields_;
};

}  // namespace trainer
