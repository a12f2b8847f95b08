// The user's own program, which gets a line of JSON for each attempt and answers each with a line.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_tree.h"
#include "base/process/wait.h"
#include "base/text.h"
#include "reward/child_process.h"
#include "reward/command.h"
#include "reward/reward.h"

namespace trainer {
namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::duration<double>;
using Scores = std::vector<std::optional<double>>;

constexpr size_t kLongestAnswer = 1 << 20;
constexpr auto kLongestWait = 100ms;

std::string request_lines(std::span<const Attempt> attempts) {
  std::string lines;
  for (const Attempt& attempt : attempts) {
    const std::string raw =
        attempt.with_special_tokens([](std::string_view /*token*/, bool /*is_stop*/) { return true; });
    lines +=
        fmt::format(R"({{"record":{},"completion":{},"raw_completion":{},"truncated":{},"group":{},"group_size":{}}})",
                    attempt.record, to_text(attempt.completion), to_text(raw), attempt.is_truncated, attempt.group,
                    attempt.group_size);
    lines += '\n';
  }
  return lines;
}

class ProgramReward final : public Reward {
 public:
  ProgramReward(const std::vector<std::string>& command, Seconds timeout)
      : name_(quote(joined(public_words(command), " "))), timeout_(timeout), child_(command) {}

  // Writing and reading go on together: with either alone, both pipes would fill.
  Scores score(std::span<const Attempt> attempts) override {
    std::string_view nothing;
    child_.exchange(nothing, heard_, 0ms);
    refuse_surplus();

    const std::string requests = request_lines(attempts);
    std::string_view unsent = requests;
    Scores scores;
    Wait wait("the reward program " + name_);
    for (Seconds silence{}; scores.size() < attempts.size();) {
      wait.go_on();
      const size_t known = scores.size();
      const auto began = std::chrono::steady_clock::now();
      listen(unsent);
      take_answers(attempts.size(), scores);
      // A long gap is a time when this process was suspended, or starved, and no fault of the program's.
      silence = scores.size() > known
                    ? 0s
                    : silence + std::min<Seconds>(std::chrono::steady_clock::now() - began, 2 * kLongestWait);
      if (silence > timeout_) {
        fail(fmt::format(
            "gave no answer in {} s; it must flush each line, and objective.reward.timeout can give it longer",
            timeout_.count()));
      }
    }
    if (!unsent.empty()) fail("answered requests that it had not read");
    refuse_surplus();
    return scores;
  }

 private:
  void listen(std::string_view& unsent) {
    // Asked first, so that all it said before it ended is heard. Its own children may keep the pipe open.
    const bool has_ended = child_.ending(0ms).has_value();
    const size_t held = heard_.size();
    const bool is_open = child_.exchange(unsent, heard_, kLongestWait);
    if (heard_.size() > held || (is_open && !has_ended)) return;
    fail(child_.ending(1s).value_or("closed its output") + " before it had answered");
  }

  // The parser refuses numbers that are not finite.
  std::optional<double> reward_in(std::string_view line) const {
    const Json answer = json_or_null(line);
    const Json& reward = answer.contains("reward") ? answer["reward"] : answer;
    if (reward.is_number()) return reward.get<double>();
    if (reward.is_null() && (answer.is_object() || trimmed(line) == "null")) return std::nullopt;
    fail(fmt::format(
        R"(answered {}, which is neither a finite number nor null, alone or as {{"reward": ...}}; other output belongs on standard error)",
        quote(line)));
  }

  void take_answers(size_t wanted, Scores& scores) {
    std::string_view rest = heard_;
    for (size_t end = 0; scores.size() < wanted && (end = rest.find('\n')) != std::string_view::npos;) {
      scores.push_back(reward_in(rest.substr(0, end)));
      rest.remove_prefix(end + 1);
    }
    heard_.erase(0, heard_.size() - rest.size());
    if (heard_.size() > kLongestAnswer) fail(fmt::format("wrote a line of more than {}", format_bytes(kLongestAnswer)));
  }

  // One line too many would give each later attempt the reward of another.
  void refuse_surplus() const {
    if (!heard_.empty())
      fail(fmt::format("wrote {}, which answers no request; other output belongs on standard error", quote(heard_)));
  }

  [[noreturn]] void fail(std::string_view what) const { throw Error("the reward program {} {}", name_, what); }

  std::string name_;
  Seconds timeout_;
  ChildProcess child_;
  std::string heard_;  // and not yet understood
};

std::vector<std::string> read_command(Section& options) {
  const Json command = options.any("command", "", R"({"type": "array", "items": {"type": "string"}, "minItems": 1})",
                                   "The program and its arguments, as a list. No shell reads them.");
  if (command.is_null()) return {};  // if it is missing, the config's reader says so later
  const auto is_argument = [](const Json& part) {
    return part.is_string() && part.get_ref<const std::string&>().find('\0') == std::string::npos;
  };
  if (!command.is_array() || command.empty() || !std::all_of(command.begin(), command.end(), is_argument)) {
    options.refuse("command", R"(must be a list of strings, such as ["python3", "reward.py"])");
  }
  auto words = command.get<std::vector<std::string>>();
  if (is_concealed(words))
    options.refuse("command", "its arguments were not saved, since one may be a key; give it again with --set");
  options.show_as("command", concealed(words));
  return words;
}

}  // namespace

RewardOptions read_program_reward(Section& options) {
  const std::vector<std::string> command = read_command(options);
  const Seconds timeout(
      options.get("timeout", 60.0, "The most seconds that the program may take for one answer.", kPositive));
  return {.check = [](const Json& /*record*/) {},
          .start =
              [=] {
                return at_place(
                    fmt::format("objective.reward.command: cannot start {}", joined(public_words(command), " ")), [&] {
                      if (command.empty()) throw InputError("it is null");
                      return std::make_unique<ProgramReward>(command, timeout);
                    });
              }};
}

}  // namespace trainer
