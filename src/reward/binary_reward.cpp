#include "reward/binary_reward.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "reward/last_number.h"

namespace trainer {
namespace {

class BinaryReward final : public Reward {
 public:
  explicit BinaryReward(Grader is_right) : is_right_(std::move(is_right)) {}

  std::vector<double> score(std::span<const Attempt> attempts) override {
    std::vector<double> scores;
    for (const Attempt& attempt : attempts) {
      scores.push_back(is_right_(parse_json(attempt.record, "the record"), attempt) ? 1 : 0);
    }
    return scores;
  }

 private:
  Grader is_right_;
};

}  // namespace

RewardOptions reward_for(const Grader& is_right) {
  return {.check = [=](const Json& record) { is_right(record, {}); },
          .start = [=] { return std::make_unique<BinaryReward>(is_right); }};
}

std::string read_answer_field(Section& options) {
  return options.get<std::string>("field", "answer", "The field of a record that holds the right answer.");
}

const Json& answer_in(const Json& record, const std::string& field) {
  const auto answer = record.find(field);
  if (answer == record.end()) throw InputError("it has no {}, which objective.reward.field names", quote(field));
  if (answer->is_number() || (answer->is_string() && !trimmed(answer->get_ref<const std::string&>()).empty()))
    return *answer;
  throw InputError("{} must be a number, or text with something in it, not {}", quote(field), quote(*answer));
}

bool equals_answer(std::string_view text, const Json& answer) {
  if (answer.is_string()) return trimmed(text) == trimmed(answer.get_ref<const std::string&>());
  // Data frames write 17 as 17.0.
  return answer.is_number_float() ? only_number(text) == answer.get<double>() : trimmed(text) == to_text(answer);
}

}  // namespace trainer
