// Small helpers for reading and writing text meant for people.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace trainer {

std::string lower_case(std::string_view text);
std::string_view trimmed(std::string_view text);
std::vector<std::string> split(std::string_view text, char separator);
std::string joined(const std::vector<std::string>& parts, std::string_view separator = ", ");
// `from` must not be empty.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// The candidate that `word` is most likely a slip for, if any is close.
std::optional<std::string> nearest_word(std::string_view word, const std::vector<std::string>& candidates);

std::string with_commas(int64_t number);                     // 1,234,567
std::string counted(int64_t number, std::string_view noun);  // 1 step; 2,000 steps
std::string format_bytes(int64_t bytes);                     // 1.5 GiB
std::string format_seconds(double seconds);                  // 3h05m

// Reads "3h50m", "90s", "1d12h" or a plain number of seconds.
std::optional<double> parse_seconds(std::string_view text);

}  // namespace trainer
