// The types of reward. Each reads its own keys.
#pragma once

#include "reward/reward.h"

namespace trainer {

RewardOptions read_exact_reward(Section& options);
RewardOptions read_numeric_reward(Section& options);
RewardOptions read_regex_reward(Section& options);
RewardOptions read_program_reward(Section& options);

}  // namespace trainer
