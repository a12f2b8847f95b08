#include "reward/latex.h"

#include <algorithm>
#include <cctype>
#include <utility>
#include <vector>

namespace trainer {
namespace {

// Of two that start alike, the longer comes first.
constexpr std::pair<std::string_view, std::string_view> kSpellings[] = {
    {"{,}", ","},          {"{.}", "."},       {"\\! ", ""},          {"\\!", ""},
    {"\\$", ""},           {"$", ""},          {"\\%", "%"},          {"\\dfrac", "\\frac"},
    {"\\tfrac", "\\frac"}, {"\\cdots", "..."}, {"\\cdot", "\\times"}, {"\u00d7", "\\times"},
    {"\u00b7", "\\times"}, {"\u2212", "-"},    {"\u2013", "-"},       {"\u221a", "\\sqrt"},
    {"\u03c0", "\\pi"},    {"\\left", ""},     {"\\right", ""},       {"\u20ac", ""},
    {"\u00a3", ""}};
// Between digits, these group thousands.
constexpr std::string_view kThinSpaces[] = {"\\,", "\\;", "\\:", "\\ ", "~", "\u00a0", "\u2009", "\u202f"};
constexpr std::string_view kStyles[] = {"\\text{", "\\textbf{", "\\mathbf{", "\\mathrm{", "\\mbox{", "\\num{"};

bool is_digit(unsigned char c) { return std::isdigit(c) != 0; }

bool opens_with_three_digits(std::string_view text) {
  return std::ranges::find_if_not(text.substr(0, 4), is_digit) - text.begin() == 3;
}

}  // namespace

size_t group_length(std::string_view text) {
  if (!text.starts_with('{')) return 0;
  for (size_t at = 0, depth = 0; at < text.size(); ++at) {
    if (text[at] == '{') ++depth;
    if (text[at] == '}' && --depth == 0) return at + 1;
  }
  return 0;
}

std::string plain_math(std::string_view text) {
  std::string plain;
  std::vector<bool> is_style;  // of each group that is open
  while (!text.empty()) {
    const auto opens = [&](std::string_view start) { return text.starts_with(start); };
    if (const auto* spelling = std::ranges::find_if(kSpellings, opens, [](const auto& pair) { return pair.first; });
        spelling != std::end(kSpellings)) {
      text.remove_prefix(spelling->first.size());
      // A dollar sign may be all that stands between two numbers.
      const bool separates = spelling->first == "$" && !plain.empty() && is_digit(plain.back());
      plain += separates ? " " : spelling->second;
    } else if (const auto* space = std::ranges::find_if(kThinSpaces, opens); space != std::end(kThinSpaces)) {
      text.remove_prefix(space->size());
      const bool before_group = opens_with_three_digits(text) && !plain.empty();
      plain += before_group && is_digit(plain.back()) ? "," : before_group && plain.back() == ',' ? "" : " ";
    } else if (const auto* style = std::ranges::find_if(kStyles, opens); style != std::end(kStyles)) {
      text.remove_prefix(style->size());
      is_style.push_back(true);
    } else {
      const bool closes = opens("}") && !is_style.empty();
      if (!(closes && is_style.back())) plain += text.front();
      if (closes) is_style.pop_back();
      if (opens("{")) is_style.push_back(false);
      text.remove_prefix(1);
    }
  }
  return plain;
}

}  // namespace trainer
