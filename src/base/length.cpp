#include "base/length.h"

#include <charconv>
#include <cmath>
#include <string>
#include <utility>

#include "base/text.h"

namespace trainer {

std::optional<Length> Length::parse(std::string_view text) {
  using enum Unit;
  static constexpr std::pair<std::string_view, Unit> kUnits[] = {
      {"", kSteps},       {"step", kSteps},    {"steps", kSteps},   {"ba", kSteps},       {"ep", kEpochs},
      {"epoch", kEpochs}, {"epochs", kEpochs}, {"sp", kSamples},    {"sample", kSamples}, {"samples", kSamples},
      {"tok", kTokens},   {"token", kTokens},  {"tokens", kTokens}, {"dur", kDuration}};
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
