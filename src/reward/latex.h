#pragma once

#include <string>
#include <string_view>

namespace trainer {

// The length of the group that `text` opens with, braces included; 0 if it opens with none, or that is never closed.
size_t group_length(std::string_view text);

// Text with what only styles a number written plainly: 12{,}400 and 12\,400 as 12,400, \dfrac as \frac, \cdot as
// \times, \approx as =, any minus as a hyphen, Unicode's fractions and superscripts in LaTeX, and without dollar signs,
// spacing and \text{}.
std::string plain_math(std::string_view text);

}  // namespace trainer
