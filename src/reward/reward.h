// What a completion is worth: the `objective.reward` section of the config.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/options.h"

namespace trainer {

// Whether a special token, such as <think>, stays in the text of a completion. `is_stop` is for the one that ended it.
using KeepsToken = std::function<bool(std::string_view token, bool is_stop)>;

struct Attempt {
  std::string with_special_tokens(const KeepsToken& keeps) const { return decode ? decode(keeps) : completion; }

  std::string record;      // JSON text on one line, which has passed `RewardOptions::check`
  std::string completion;  // any bytes, without special tokens
  std::function<std::string(const KeepsToken&)> decode = {};  // absent if there were none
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
// The keys of the type "program".
RewardOptions read_program_reward(Section& options);

}  // namespace trainer
