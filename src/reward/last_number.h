// Numbers as models write them, in prose or in LaTeX: 42, -0.5, 1,234.5, 12{,}400, 6e-3, 3/4, \frac{1}{2}, 2 \times
// 10^3.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace trainer {

// The length of the group that `text` opens with, braces included; 0 if it opens with none, or that is never closed.
size_t group_length(std::string_view text);

// Text with what only styles a number written plainly: 12{,}400 and 12\,400 as 12,400, \dfrac as \frac, \cdot as
// \times, \approx as =, any minus as a hyphen, Unicode's fractions and superscripts in LaTeX, and without dollar signs,
// spacing and \text{}.
std::string plain_math(std::string_view text);

// What is in the last \boxed{}, if the text has a whole one.
std::optional<std::string_view> last_box(std::string_view text);
// The one number of that box, or else the last of the text. Nothing if there is none, if it is beyond the range of a
// double, or if it is only part of a value, as the 2 of \sqrt{2} is.
std::optional<double> final_number(std::string_view text);
// Nothing unless the text is one number, and space.
std::optional<double> only_number(std::string_view text);

}  // namespace trainer
