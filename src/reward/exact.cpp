#include <nlohmann/json.hpp>

#include "reward/binary_reward.h"
#include "reward/types.h"

namespace trainer {

RewardOptions read_exact_reward(Section& options) {
  return reward_for([field = read_answer_field(options)](const Json& record, const Attempt& attempt) {
    const Json& answer = answer_in(record, field);
    const auto is_in_answer = [&](std::string_view token, bool /*is_stop*/) {
      return answer.is_string() && answer.get_ref<const std::string&>().find(token) != std::string::npos;
    };
    return equals_answer(attempt.with_special_tokens(is_in_answer), answer);
  });
}

}  // namespace trainer
