// Takes the styling off numbers in LaTeX and Unicode.
#include <algorithm>
#include <cctype>
#include <utility>
#include <vector>

#include "reward/last_number.h"

namespace trainer {
namespace {

using Spelling = std::pair<std::string_view, std::string_view>;

// Of two that start alike, the longer comes first.
constexpr Spelling kSpellings[] = {
    {"{,}", ","},          {"{.}", "."},          {"\\! ", ""},       {"\\!", ""},
    {"\\$", ""},           {"$- ", " -"},         {"$", ""},          {"\\%", "%"},
    {"\\dfrac", "\\frac"}, {"\\tfrac", "\\frac"}, {"\\cdots", "..."}, {"\\cdot", "\\times"},
    {"\u00d7", "\\times"}, {"\u00b7", "\\times"}, {"\u2212", "-"},    {"\u2013", "-"},
    {"\u221a", "\\sqrt"},  {"\u03c0", "\\pi"},    {"\\left", ""},     {"\\right", ""},
    {"\u20ac", ""},        {"\u00a3", ""},        {"\u00a5", ""},     {"\u20b9", ""},
    {"\u00b1", "\\pm"},    {"\u2248", "="},       {"\\approx", "="},  {"\\displaystyle", ""},
    {"\\quad", " "},       {"\u2044", "/"}};
// Each with its numerator and denominator.
constexpr Spelling kFractions[] = {{"\u00bd", "12"}, {"\u2153", "13"}, {"\u2154", "23"}, {"\u00bc", "14"},
                                   {"\u00be", "34"}, {"\u2155", "15"}, {"\u2156", "25"}, {"\u2157", "35"},
                                   {"\u2158", "45"}, {"\u2159", "16"}, {"\u215a", "56"}, {"\u215b", "18"},
                                   {"\u215c", "38"}, {"\u215d", "58"}, {"\u215e", "78"}};
constexpr std::string_view kSuperscripts[] = {"\u2070", "\u00b9", "\u00b2", "\u00b3", "\u2074", "\u2075",
                                              "\u2076", "\u2077", "\u2078", "\u2079", "\u207b"};
constexpr std::string_view kSuperscriptMeanings = "0123456789-";
// Between digits, these group thousands.
constexpr std::string_view kThinSpaces[] = {"\\,", "\\;", "\\:", "\\ ", "~", "\u00a0", "\u2009", "\u202f"};
constexpr std::string_view kStyles[] = {"\\text{", "\\textbf{", "\\mathbf{", "\\mathrm{", "\\mbox{", "\\num{"};

bool is_digit(unsigned char c) { return std::isdigit(c) != 0; }

bool opens_with_three_digits(std::string_view text) {
  return std::ranges::find_if_not(text.substr(0, 4), is_digit) - text.begin() == 3;
}

// Takes those that `text` opens with, and returns them as ordinary characters.
std::string take_superscripts(std::string_view& text) {
  std::string plain;
  while (true) {
    const auto* found =
        std::ranges::find_if(kSuperscripts, [&](std::string_view one) { return text.starts_with(one); });
    if (found == std::end(kSuperscripts)) return plain;
    plain += kSuperscriptMeanings[found - kSuperscripts];
    text.remove_prefix(found->size());
  }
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
    if (const auto* spelling = std::ranges::find_if(kSpellings, opens, &Spelling::first);
        spelling != std::end(kSpellings)) {
      text.remove_prefix(spelling->first.size());
      // A dollar sign may be all that stands between two numbers.
      const bool separates = spelling->first == "$" && !plain.empty() && is_digit(plain.back());
      plain += separates ? " " : spelling->second;
    } else if (const auto* part = std::ranges::find_if(kFractions, opens, &Spelling::first);
               part != std::end(kFractions)) {
      text.remove_prefix(part->first.size());
      plain.append("\\frac").append(part->second);
    } else if (const auto* space = std::ranges::find_if(kThinSpaces, opens); space != std::end(kThinSpaces)) {
      text.remove_prefix(space->size());
      const bool before_group = opens_with_three_digits(text) && !plain.empty();
      plain += before_group && is_digit(plain.back()) ? "," : before_group && plain.back() == ',' ? "" : " ";
    } else if (const auto* style = std::ranges::find_if(kStyles, opens); style != std::end(kStyles)) {
      text.remove_prefix(style->size());
      is_style.push_back(true);
    } else if (const std::string exponent = take_superscripts(text); !exponent.empty()) {
      plain += "^{" + exponent + "}";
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
