#pragma once

#include <optional>
#include <string_view>

namespace trainer {

// The finite number that is all of `text`, in decimal or scientific notation, if it is one.
std::optional<double> parse_finite(std::string_view text, char decimal_mark = '.');

}  // namespace trainer
