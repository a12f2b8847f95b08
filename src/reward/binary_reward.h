// What the rewards share that call a completion right, 1, or wrong, 0.
#pragma once

#include "reward/reward.h"

namespace trainer {

// It must read all that it needs of the record, and throw InputError if that is amiss, whatever the completion is.
using Grader = std::function<bool(const Json& record, const Attempt& attempt)>;

RewardOptions reward_for(const Grader& is_right);

// Declares the key `field`.
std::string read_answer_field(Section& options);
// A record's field, which must be text that is not blank, or a number.
const Json& answer_in(const Json& record, const std::string& field);
// Apart from space around either. A number with a fraction or an exponent may be written in any way.
bool equals_answer(std::string_view text, const Json& answer);

}  // namespace trainer
