// Numbers as they stand in prose: 42, -0.5, .5, 1,234.5 and 6e-3.
#pragma once

#include <optional>
#include <string_view>

namespace trainer {

// A hyphen after a letter, a digit or a closing bracket is no sign. Nothing if there is no number, or if the last is
// beyond the range of a double.
std::optional<double> last_number(std::string_view text);
// Nothing unless the text is one number, and space.
std::optional<double> only_number(std::string_view text);

}  // namespace trainer
