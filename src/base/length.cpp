#include "base/length.h"

#include <charconv>
#include <cmath>
#include <string>
#include <utility>

#include "base/text.h"

namespace trainer {
namespace {

using enum Length::Unit;

constexpr std::pair<std::string_view, Length::Unit> kUnits[] = {
    {"", kSteps},       {"step", kSteps},    {"steps", kSteps},   {"ba", kSteps},       {"ep", kEpochs},
    {"epoch", kEpochs}, {"epochs", kEpochs}, {"sp", kSamples},    {"sample", kSamples}, {"samples", kSamples},
    {"tok", kTokens},   {"token", kTokens},  {"tokens", kTokens}, {"dur", kDuration}};

}  // namespace

std::string Length::pattern() {
  std::vector<std::string> words;
  for (const auto& [name, unit] : kUnits) {
    std::string& word = words.emplace_back();
    // JSON Schema has no flag that ignores the case.
    for (const char letter : name) word += {'[', letter, static_cast<char>(letter - 'a' + 'A'), ']'};
  }
  return R"(^\s*[0-9.]+([eE][-+]?[0-9]+)?\s*()" + joined(words, "|") + R"()\s*$)";
}

std::optional<Length> Length::parse(std::string_view text) {
  constexpr double kLargest = 0x1p53;  // up to here a double holds every whole number

  text = trimmed(text);
  double amount = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), amount);
  if (error != std::errc() || !(amount >= 0 && amount <= kLargest)) return std::nullopt;
  const std::string word = lower_case(trimmed(text.substr(end - text.data())));
  for (const auto& [name, unit] : kUnits) {
    if (name == word && (unit == kEpochs || unit == kDuration || amount == std::floor(amount))) {
      return Length{amount, unit};
    }
  }
  return std::nullopt;
}

}  // namespace trainer
