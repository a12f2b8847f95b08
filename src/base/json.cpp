#include "base/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_tree.h"
#include "base/url.h"

namespace trainer {
namespace {

std::string_view hint_at(std::string_view before, char found) {
  const size_t last = before.find_last_not_of(" \t\r\n");
  const bool after_comma = last != std::string_view::npos && before[last] == ',';
  if (after_comma && (found == '}' || found == ']')) return " (JSON allows no comma after the last entry)";
  if (found == '\'' || found == '\xe2') return " (JSON needs plain double quotes)";
  return "";
}

}  // namespace

Json parse_json(std::string_view text, const std::string& origin) {
  text = without_byte_order_mark(text, origin);
  try {
    return at_place(origin, [&] { return json_tree(text, /*allow_comments=*/true); });
  } catch (const Json::parse_error& error) {
    const std::string_view before = text.substr(0, std::max<size_t>(error.byte, 1) - 1);
    const size_t column = before.size() - (before.rfind('\n') + 1) + 1;
    throw InputError("{}: line {}, column {}: {}{}", origin, std::ranges::count(before, '\n') + 1, column,
                     why_not_json(text, error.byte, error),
                     hint_at(before, before.size() < text.size() ? text[before.size()] : ' '));
  } catch (const Json::exception& error) {
    throw InputError("{}: {}", origin, plain_reason(error));
  }
}

Json read_json(const fs::path& path) { return parse_json(read_file(path), path.string()); }

std::string to_text(const Json& value, int indent) {
  return value.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

Json fit_to_show(Json value) {
  if (value.is_string()) return with_clean_urls(without_secrets(value.get<std::string>()));
  if (value.is_structured()) {
    for (Json& part : value) part = fit_to_show(std::move(part));
  }
  return value;
}

std::string quote(const Json& value) {
  constexpr size_t kLongest = 80;
  const std::string text = to_text(fit_to_show(value));
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

std::string plain_reason(const std::exception& error) {
  std::string_view reason = error.what();
  for (const std::string_view preamble_end : {"] ", " - "}) {
    if (const size_t at = reason.find(preamble_end); at != std::string_view::npos) {
      reason.remove_prefix(at + preamble_end.size());
    }
  }
  // What follows quotes the input, which may be long or not text at all.
  return std::string(reason.substr(0, reason.find("; last read")));
}

}  // namespace trainer
