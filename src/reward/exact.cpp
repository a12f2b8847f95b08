#include "reward/types.h"
#include "reward/verdict.h"

namespace trainer {

RewardOptions read_exact_reward(Section& options) {
  return reward_for([field = read_answer_field(options)](const Json& record, std::string_view completion) {
    return equals_answer(completion, answer_in(record, field));
  });
}

}  // namespace trainer
