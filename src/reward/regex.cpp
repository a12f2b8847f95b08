#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>

#include "base/error.h"
#include "reward/binary_reward.h"
#include "reward/types.h"

namespace trainer {
namespace {

std::string pcre2_reason(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// PCRE2's own dialect, on text that need not be valid UTF-8, as a model's is not always.
class UserRegex {
 public:
  UserRegex(const std::string& pattern, const Section& options) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                              PCRE2_UTF | PCRE2_MATCH_INVALID_UTF, &error, &offset, nullptr),
                pcre2_code_free);
    if (!code_) options.refuse("pattern", fmt::format("{}, after {} bytes", pcre2_reason(error), offset));
  }

  // Of the first match: the first group that took part in it, or else all of it.
  std::optional<std::string_view> find(std::string_view text) const {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
        pcre2_match_data_create_from_pattern(code_.get(), nullptr), pcre2_match_data_free);
    if (!match) throw std::bad_alloc();
    const int groups =
        pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0, 0, match.get(), nullptr);
    if (groups == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (groups < 0) throw Error("objective.reward.pattern fails on a completion: {}", pcre2_reason(groups));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
    if (groups > 1) {
      for (bounds += 2; bounds[0] == PCRE2_UNSET;) bounds += 2;
    }
    return text.substr(bounds[0], bounds[1] - bounds[0]);
  }

 private:
  std::shared_ptr<pcre2_code> code_;
};

// A token counts as named by its word too, as <think> is in `</?think>`. That does not go for the stop token, which
// would stand between the answer and a `$`, nor for a word as short as the s of </s>.
bool names_token(std::string pattern, std::string_view token, bool is_stop) {
  std::erase(pattern, '\\');
  if (pattern.find(token) != std::string::npos) return true;
  constexpr std::string_view kBrackets = "<>[]|/";
  const std::string_view word = token.substr(0, token.find_last_not_of(kBrackets) + 1);
  const size_t first = word.find_first_not_of(kBrackets);
  return !is_stop && word.size() >= 3 && first <= word.size() - 3 &&
         pattern.find(word.substr(first)) != std::string::npos;
}

}  // namespace

RewardOptions read_regex_reward(Section& options) {
  const auto pattern =
      options.required<std::string>("pattern", "A PCRE2 expression that a right completion has a match of.");
  const UserRegex regex(pattern, options);
  const auto field = options.nullable<std::string>(
      "field", "A field of the record that the match, or its first group, must also equal.");
  return reward_for([=](const Json& record, const Attempt& attempt) {
    const std::string completion = attempt.with_special_tokens(
        [&](std::string_view token, bool is_stop) { return names_token(pattern, token, is_stop); });
    const std::optional<std::string_view> found = regex.find(completion);
    if (!field) return found.has_value();
    const Json& answer = answer_in(record, *field);
    return found && equals_answer(*found, answer);
  });
}

}  // namespace trainer
