#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "reward/binary_reward.h"
#include "reward/last_number.h"
#include "reward/types.h"

namespace trainer {
namespace {

// Not just the last number of any text, which may be no answer at all.
double expected_number(const Json& record, const std::string& field) {
  constexpr std::string_view kFinalMark = "####";  // GSM8K puts it between the working and the result
  const Json& answer = answer_in(record, field);
  if (answer.is_number()) return answer.get<double>();
  std::string_view text = answer.get_ref<const std::string&>();
  if (const size_t mark = text.rfind(kFinalMark); mark != std::string_view::npos)
    text.remove_prefix(mark + kFinalMark.size());
  if (const auto number = only_number(last_box(text).value_or(text))) return *number;
  throw InputError("{} must be a number, or have one in \\boxed{{}} or after {}, not {}", quote(field), kFinalMark,
                   quote(answer));
}

}  // namespace

RewardOptions read_numeric_reward(Section& options) {
  const std::string field = read_answer_field(options);
  const double tolerance =
      options.get("tolerance", 1e-6, "The most by which a right number may differ from the answer.", kNotNegative);
  return reward_for([=](const Json& record, const Attempt& attempt) {
    const double expected = expected_number(record, field);
    const std::optional<double> given = final_number(attempt.completion);
    return given && std::abs(*given - expected) <= tolerance;
  });
}

}  // namespace trainer
