#include "reward/last_number.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <string>

#include "base/text.h"

namespace trainer {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kFraction = "\\frac";
constexpr std::string_view kSlashes[] = {"/", " / ", "/ ", " /"};
// These follow a number as an exponent would, and leave its value alone.
constexpr std::string_view kRaisedMarks[] = {"^\\circ", "^{\\circ}", "^{st}", "^{nd}", "^{rd}",
                                             "^{th}",   "^st",       "^nd",   "^rd",   "^th"};

// Reads a number off the front of plain_math's text. The value is NaN where that is no plain number after all.
class NumberReader {
 public:
  explicit NumberReader(std::string_view text) : rest_(text) {}

  std::string_view rest() const { return rest_; }
  bool at_number() const { return digits_after("") > 0 || digits_after(".") > 0 || rest_.starts_with(kFraction); }

  // The text must be at one.
  double take_number() {
    double value = take(kFraction) ? take_fraction() : take_power();
    if (take_slash()) {
      value /= take_power();
    } else if (value == std::floor(value)) {
      value += take_fraction_of_mixed_number();
    }
    if (NumberReader ahead = *this;
        ahead.take_after_space("\\times") || ahead.take_after_space("x") || ahead.take_after_space("*")) {
      if (ahead.take_after_space("10^")) {
        *this = ahead;
        value *= std::pow(10, take_argument(/*is_exponent=*/true));
      }
    }
    return take_after_space("\\pi") ? NAN : value;
  }

  // After \frac, \sqrt, ^ or _: a group, or else one digit. People write an exponent of several without braces.
  double take_argument(bool is_exponent) {
    take(" ");
    if (const size_t length = group_length(rest_)) {
      const std::string_view inside = trimmed(rest_.substr(1, length - 2));
      rest_.remove_prefix(length);
      return inside.find('{') == std::string_view::npos ? value_of(inside) : NAN;
    }
    const size_t sign = is_exponent && digits_after("-") > 0 ? 1 : 0;
    const size_t digits = digits_after(rest_.substr(0, sign));
    return take_characters(sign + (is_exponent ? digits : std::min<size_t>(digits, 1)));
  }

  // NaN unless all of the text is one number, with or without a sign.
  static double value_of(std::string_view text) {
    NumberReader reader(text);
    const double sign = reader.take("- ") || reader.take("-") ? -1 : 1;
    if (!reader.at_number()) return NAN;
    const double value = reader.take_number();
    return reader.rest_.empty() ? sign * value : NAN;
  }

  bool take(std::string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

 private:
  bool take_after_space(std::string_view start) { return take(start) || take(std::string(1, ' ').append(start)); }

  // Only if digits follow it.
  bool take_slash() {
    return std::ranges::any_of(kSlashes,
                               [&](std::string_view slash) { return digits_after(slash) > 0 && take(slash); });
  }

  // 0 if there is none.
  double take_fraction_of_mixed_number() {
    if (take_after_space(kFraction)) return take_fraction();
    const size_t digits = digits_after(" ");
    if (digits == 0 || digits_after("/", 1 + digits) == 0) return 0;
    take(" ");
    const double numerator = take_decimal();
    take("/");
    return numerator / take_power();
  }

  // How many digits follow `mark` at an offset, if that is what stands there.
  size_t digits_after(std::string_view mark, size_t offset = 0) const {
    const std::string_view text = rest_.substr(offset);
    return text.starts_with(mark) ? std::min(text.find_first_not_of(kDigits, mark.size()), text.size()) - mark.size()
                                  : 0;
  }

  double take_characters(size_t count) {
    std::string numeral(rest_.substr(0, count));
    rest_.remove_prefix(count);
    std::erase(numeral, ',');
    double value = NAN;
    std::from_chars(numeral.data(), numeral.data() + numeral.size(), value);
    return value;
  }

  double take_decimal() {
    size_t end = digits_after("");
    if (end >= 1 && end <= 3) {
      while (digits_after(",", end) == 3) end += 4;
    }
    if (const size_t digits = digits_after(".", end)) end += 1 + digits;
    for (const std::string_view mark : {"e", "e-", "e+", "E", "E-", "E+"}) {
      if (const size_t digits = digits_after(mark, end)) return take_characters(end + mark.size() + digits);
    }
    return take_characters(end);
  }

  double take_power() {
    const double base = take_decimal();
    const bool is_marked = std::ranges::any_of(kRaisedMarks, [&](std::string_view mark) { return take(mark); });
    if (is_marked || !take("^")) return base;
    const double exponent = take_argument(/*is_exponent=*/true);
    return std::isnan(exponent) ? exponent : std::pow(base, exponent);
  }

  double take_fraction() {
    const double numerator = take_argument(/*is_exponent=*/false);
    return numerator / take_argument(/*is_exponent=*/false);
  }

  std::string_view rest_;
};

bool ends_in_operand(std::string_view text) {
  return !text.empty() &&
         (std::isalnum(static_cast<unsigned char>(text.back())) != 0 || text.back() == ')' || text.back() == '}');
}

bool is_letter(unsigned char c) { return std::isalpha(c) != 0; }

bool ends_in_command(std::string_view text) {
  while (!text.empty() && is_letter(text.back())) text.remove_suffix(1);
  return text.ends_with('\\');
}

// Rather than in a minus that subtracts. One with a space after it may also be a dash, or an item of a list.
bool ends_in_sign(std::string_view text) {
  if (text.ends_with('-')) {
    text.remove_suffix(1);
    return !ends_in_operand(text) || ends_in_command(text);
  }
  if (!text.ends_with("- ")) return false;
  text = trimmed(text.substr(0, text.size() - 2));
  return text.empty() || std::string_view("=<>([{").find(text.back()) != std::string_view::npos ||
         ends_in_command(text);
}

// From the front, since only there is it clear where one number ends and the next begins.
double last_value(std::string_view text) {
  double last = NAN;
  for (NumberReader reader(text); !reader.rest().empty();) {
    const std::string_view before = text.substr(0, text.size() - reader.rest().size());
    // As after a sentence or an ellipsis that lacks its space.
    const bool is_full_stop = reader.rest().starts_with('.') && (before.ends_with('.') || ends_in_operand(before));
    if (reader.at_number() && !is_full_stop) {
      last = (ends_in_sign(before) ? -1 : 1) * reader.take_number();
      // The denominator of what is no number, as in \pi/2, or the base of a power, as in (-2)^3.
      if (before.ends_with('/') || before.ends_with("/ ") || reader.rest().starts_with(")^")) last = NAN;
    } else if (reader.take("\\sqrt") || reader.take("\\overline")) {
      reader.take("(");
      reader.take_argument(/*is_exponent=*/true);
      last = NAN;
    } else if (ends_in_operand(before) && (reader.take("^") || reader.take("_"))) {
      reader.take_argument(/*is_exponent=*/true);  // of a unit or a name, as in cm^2
    } else {
      reader.take(reader.rest().substr(0, 1));
    }
  }
  return last;
}

// Words may be in any script, but Unicode's mathematical signs, which start with this byte, are none.
bool is_in_words(char c) {
  constexpr unsigned char kStartOfSigns = 0xe2;
  const auto byte = static_cast<unsigned char>(c);
  return is_letter(byte) || std::isspace(byte) != 0 || (byte >= 0x80 && byte != kStartOfSigns) || c == ':' || c == '(';
}

// Whether what follows a number leaves its value alone, as " km/h" and " cm^2" do, and "x", "!" and "+1" do not.
bool is_unit(std::string_view text) {
  constexpr std::string_view kVariables = "abinxyz",
                             kSigns[] = {"%", ".", ",", ")", "/", "\\mu", "\\Omega", "\\degree"};
  const std::string_view name = trimmed(text.substr(text.starts_with('/') ? 1 : 0));
  if (!name.empty() && kVariables.find(name[0]) != std::string_view::npos && (name.size() == 1 || !is_letter(name[1])))
    return false;
  for (NumberReader reader(text); !reader.rest().empty();) {
    const std::string_view next = reader.rest().substr(0, 1);
    const auto take = [&](std::string_view sign) { return reader.take(sign); };
    if (is_in_words(next[0])) {
      reader.take(next);
      if (is_letter(next[0]) && reader.take("^")) reader.take_argument(/*is_exponent=*/true);
    } else if (std::ranges::none_of(kSigns, take) && std::ranges::none_of(kRaisedMarks, take)) {
      return false;
    }
  }
  return true;
}

// All of a box is the answer, so it must be one number, with no more than `x =`, words and units around it.
double value_of_box(std::string_view text) {
  if (const size_t equals = text.find('='); equals != std::string_view::npos) {
    const std::string_view name = text.substr(0, equals);
    if (!std::isnan(last_value(name)) || name.find_first_of("<>!") != std::string_view::npos) return NAN;
    text.remove_prefix(equals + 1);
  }
  NumberReader reader(text.substr(std::ranges::find_if_not(text, is_in_words) - text.begin()));
  const bool has_minus = reader.take("- ") || reader.take("-");
  if (has_minus && !ends_in_sign(text.substr(0, text.size() - reader.rest().size()))) return NAN;
  if (text.starts_with('+') || text.starts_with(" +")) reader.take("+");
  if (!reader.at_number()) return NAN;
  const double value = (has_minus ? -1 : 1) * reader.take_number();
  return is_unit(reader.rest()) ? value : NAN;
}

std::optional<double> if_finite(double value) { return std::isfinite(value) ? std::optional(value) : std::nullopt; }

}  // namespace

std::optional<std::string_view> last_box(std::string_view text) {
  constexpr std::string_view kBox = "\\boxed";
  const size_t at = text.rfind(kBox);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view group = trimmed(text.substr(at + kBox.size()));
  const size_t length = group_length(group);
  return length > 0 ? std::optional(group.substr(1, length - 2)) : std::nullopt;
}

std::optional<double> final_number(std::string_view text) {
  const std::optional<std::string_view> box = last_box(text);
  return if_finite(box ? value_of_box(plain_math(*box)) : last_value(plain_math(text)));
}

std::optional<double> only_number(std::string_view text) {
  return if_finite(NumberReader::value_of(trimmed(plain_math(text))));
}

}  // namespace trainer
