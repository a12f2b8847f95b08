#include "cli/command_record.h"

#include <nlohmann/json.hpp>

#include "base/json_tree.h"
#include "base/url.h"

namespace trainer {
namespace {

std::string public_assignment(const std::string& assignment) {
  const size_t start = assignment.find('=') + 1;
  const std::string key = assignment.substr(0, start), text = assignment.substr(start);
  const Json value = json_or_null(text);
  if (key.starts_with("objective") && (key + to_text(value)).find("command") != std::string::npos)
    return key + "(hidden)";
  if (value.is_null()) return key + with_clean_urls(without_secrets(text));
  const Json shown = fit_to_show(value);
  return shown == value ? assignment : key + to_text(shown);
}

}  // namespace

std::vector<std::string> public_command(std::vector<std::string> words) {
  constexpr std::string_view kJoined = "--set=";
  for (size_t i = 1; i < words.size(); ++i) {
    if (words[i - 1] == "--set") {
      words[i] = public_assignment(words[i]);
    } else if (words[i].starts_with(kJoined)) {
      words[i] = std::string(kJoined) + public_assignment(words[i].substr(kJoined.size()));
    } else {
      words[i] = without_secrets(words[i]);
    }
  }
  return words;
}

}  // namespace trainer
