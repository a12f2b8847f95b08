// A short cut for JSON as the trainer writes it: objects of numbers, nulls and ASCII strings, with no spaces or
// escapes. It is several times as fast as the JSON library, to which it leaves everything else, and all error messages.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <string_view>

namespace trainer {

template <class Listener>
class PlainJsonScanner {
 public:
  PlainJsonScanner(std::string_view text, Listener& listener) : rest_(text), listener_(listener) {}

  // False if the text is not one such object. The listener may have heard a part of it by then.
  bool scan() { return object(1) && rest_.empty(); }

 private:
  static constexpr int kDeepest = 8;

  bool object(int depth) {
    if (depth > kDeepest || !take("{")) return false;
    listener_.enter_object();
    do {
      const std::optional<std::string_view> key = string();
      if (!key || !take(":")) return false;
      listener_.hear_key(*key);
      if (!value(depth)) return false;
    } while (take(","));
    listener_.leave_object();
    return take("}");
  }

  bool value(int depth) {
    if (rest_.starts_with('{')) return object(depth + 1);
    if (rest_.starts_with('"')) {
      const std::optional<std::string_view> text = string();
      return text && listener_.hear_text(*text);
    }
    if (take("null")) return listener_.hear_number(std::nullopt);
    double number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    rest_.remove_prefix(end - rest_.data());
    return error == std::errc() && std::isfinite(number) && listener_.hear_number(number);
  }

  std::optional<std::string_view> string() {
    if (!take("\"")) return std::nullopt;
    const auto is_plain = [](unsigned char byte) { return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\'; };
    const std::string_view text(rest_.begin(), std::find_if_not(rest_.begin(), rest_.end(), is_plain));
    rest_.remove_prefix(text.size());
    return take("\"") ? std::optional(text) : std::nullopt;
  }

  bool take(std::string_view expected) {
    if (!rest_.starts_with(expected)) return false;
    rest_.remove_prefix(expected.size());
    return true;
  }

  std::string_view rest_;
  Listener& listener_;
};

}  // namespace trainer
