// What a completion is worth: the `objective.reward` section of the config.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/options.h"

namespace trainer {

struct Attempt {
  std::string record;      // JSON text on one line, which has passed `RewardOptions::check`
  std::string completion;  // any bytes
};

class Reward {
 public:
  virtual ~Reward() = default;

  // A finite number for each attempt. After an Error the reward is of no further use.
  virtual std::vector<double> score(std::span<const Attempt> attempts) = 0;
};

struct RewardOptions {
  // Throws InputError if attempts at this record could not be scored. The caller adds the place.
  std::function<void(const Json& record)> check;
  // Only this starts a program, which then runs as long as the result lives. Throws InputError if it cannot.
  std::function<std::unique_ptr<Reward>()> start;
};

RewardOptions read_reward_options(Section reward);

}  // namespace trainer
