// What a completion is worth: the `objective.reward` section of the config.
#pragma once

#include <functional>
#include <memory>
#include <optional>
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
  int64_t group = 0;                                          // its prompt's number in the step or the evaluation set
  int64_t group_size = 1;                                     // that prompt's attempts, which follow one another
  bool is_truncated = false;
};

class Reward {
 public:
  virtual ~Reward() = default;

  // For each attempt a finite number, or nothing if the reward does not apply to it. After an Error the reward is of no
  // further use.
  virtual std::vector<std::optional<double>> score(std::span<const Attempt> attempts) = 0;
};

struct RewardOptions {
  // Throws InputError if attempts at this record could not be scored. The caller adds the place.
  std::function<void(const Json& record)> check;
  // Only this starts a program, which then runs as long as the result lives. Throws InputError if it cannot.
  std::function<std::unique_ptr<Reward>()> start;
  std::string name = {};  // empty for a lone reward that was given none
  double weight = 1;
};

RewardOptions read_reward_options(Section reward);
// `objective.reward`, which is one such section or a list of them.
std::vector<RewardOptions> read_rewards(Section& objective);
// The keys of the type "program".
RewardOptions read_program_reward(Section& options);

}  // namespace trainer
