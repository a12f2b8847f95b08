// A stretch of a run as the config gives it. config/timeline.h turns it into steps.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace trainer {

struct Length {
  enum class Unit : uint8_t { kSteps, kEpochs, kSamples, kTokens, kDuration };

  double amount = 0;
  Unit unit = Unit::kSteps;

  // "500", "3ep", "1e9 tokens", "0.05dur". Only epochs and fractions of the duration may be fractional.
  static std::optional<Length> parse(std::string_view text);
  // A regular expression that all such texts match.
  static std::string pattern();
};

}  // namespace trainer
