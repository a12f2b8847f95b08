#include "reward/reward.h"

#include "reward/types.h"

namespace trainer {
namespace {

struct RewardType {
  std::string_view name;
  RewardOptions (*read)(Section&);
};

constexpr RewardType kRewards[] = {{"exact", read_exact_reward},
                                   {"numeric", read_numeric_reward},
                                   {"regex", read_regex_reward},
                                   {"program", read_program_reward}};

}  // namespace

RewardOptions read_reward_options(Section reward) {
  return reward.type(kRewards, "", "How a completion is scored.").read(reward);
}

}  // namespace trainer
