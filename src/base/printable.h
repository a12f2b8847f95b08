#pragma once

#include <string>
#include <string_view>

namespace trainer {

// One line that cannot steer a terminal. Control characters other than a tab are spelt as in JSON, so a line of JSON
// keeps its meaning, and a byte that is no UTF-8 as \xff.
std::string printable(std::string_view text);

}  // namespace trainer
