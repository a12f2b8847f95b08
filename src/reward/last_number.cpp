#include "reward/last_number.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <string>

#include "base/text.h"

namespace trainer {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kTypographicMinus = "\xe2\x88\x92";

size_t digits_at(std::string_view text, size_t at) {
  return at >= text.size() ? 0 : std::min(text.find_first_not_of(kDigits, at), text.size()) - at;
}

// The digits after `mark`, if that is what stands at `at`.
size_t digits_after(std::string_view mark, std::string_view text, size_t at) {
  return text.substr(at).starts_with(mark) ? digits_at(text, at + mark.size()) : 0;
}

bool ends_in_operand(std::string_view text) {
  return !text.empty() && (std::isalnum(static_cast<unsigned char>(text.back())) != 0 || text.back() == ')');
}

struct Numeral {
  size_t begin = 0;  // with its sign
  size_t end = 0;
  std::optional<double> value;
};

size_t end_of_numeral(std::string_view text, size_t begin) {
  size_t end = begin + digits_at(text, begin);
  if (end > begin && end - begin <= 3) {
    while (digits_after(",", text, end) == 3) end += 4;
  }
  if (const size_t digits = digits_after(".", text, end)) end += 1 + digits;
  for (const std::string_view mark : {"e", "e-", "e+", "E", "E-", "E+"}) {
    if (const size_t digits = digits_after(mark, text, end)) return end + mark.size() + digits;
  }
  return end;
}

// `digit` is its first.
Numeral numeral_at(std::string_view text, size_t digit) {
  std::string_view before = text.substr(0, digit);
  // Not after a sentence or an ellipsis that lacks its space.
  if (before.ends_with('.') && !before.ends_with("..") && !ends_in_operand(before.substr(0, digit - 1)))
    before.remove_suffix(1);
  Numeral numeral{before.size(), end_of_numeral(text, before.size())};
  std::string plain(text.substr(numeral.begin, numeral.end - numeral.begin));
  std::erase(plain, ',');
  double value = 0;
  if (std::from_chars(plain.data(), plain.data() + plain.size(), value).ec != std::errc()) return numeral;
  if (before.ends_with('$')) before.remove_suffix(1);
  for (const std::string_view minus : {std::string_view("-"), kTypographicMinus}) {
    if (!before.ends_with(minus) || ends_in_operand(before.substr(0, before.size() - minus.size()))) continue;
    numeral.begin = before.size() - minus.size();
    value = -value;
  }
  numeral.value = value;
  return numeral;
}

// From the front, since only there is it clear where one number ends and the next begins.
Numeral last_numeral(std::string_view text) {
  Numeral last;
  for (size_t digit = 0; (digit = text.find_first_of(kDigits, last.end)) != std::string_view::npos;)
    last = numeral_at(text, digit);
  return last;
}

}  // namespace

std::optional<double> last_number(std::string_view text) { return last_numeral(text).value; }

std::optional<double> only_number(std::string_view text) {
  text = trimmed(text);
  const Numeral numeral = last_numeral(text);
  return numeral.begin == 0 && numeral.end == text.size() ? numeral.value : std::nullopt;
}

}  // namespace trainer
