// Numbers as models write them, in prose or in LaTeX: 42, -0.5, 1,234.5, 12{,}400, 6e-3, 3/4, \frac{1}{2}, 2 \times
// 10^3.
#pragma once

#include <optional>
#include <string_view>

namespace trainer {

// What is in the last \boxed{}, if the text has a whole one.
std::optional<std::string_view> last_box(std::string_view text);
// The one number of that box, or else the last of the text. Nothing if there is none, if it is beyond the range of a
// double, or if it is only part of a value, as the 2 of \sqrt{2} is.
std::optional<double> final_number(std::string_view text);
// Nothing unless the text is one number, and space.
std::optional<double> only_number(std::string_view text);

}  // namespace trainer
