#include "base/url.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "base/error.h"

namespace trainer {
namespace {

constexpr std::string_view kAfterScheme = "://";

bool is_alphanumeric(unsigned char c) { return std::isalnum(c) != 0; }

}  // namespace

bool is_url(std::string_view location) {
  const size_t end = location.find(kAfterScheme);
  return end != std::string_view::npos && end > 0 && std::ranges::all_of(location.substr(0, end), is_alphanumeric);
}

std::string without_secrets(std::string_view location) {
  if (!is_url(location)) return std::string(location);
  const size_t host = location.find(kAfterScheme) + kAfterScheme.size();
  std::string_view rest = location.substr(host);
  // A password may hold a slash or a question mark that should have been encoded: after a colon, trust neither.
  const std::string_view authority = rest.substr(0, rest.find_first_of("/?#"));
  const size_t colon = authority.rfind(':');
  const bool is_broken = colon != std::string_view::npos && authority.find('@') == std::string_view::npos &&
                         authority.find_first_not_of("0123456789]", colon + 1) != std::string_view::npos;
  // Its start may also pass for a port or a host, so there an @ in the path is taken for its end.
  const std::string_view searched =
      colon == std::string_view::npos ? authority : rest.substr(0, rest.find_first_of("?#"));
  rest.remove_prefix((is_broken ? rest : searched).rfind('@') + 1);
  return fmt::format("{}{}", location.substr(0, host), rest.substr(0, rest.find_first_of("?#")));
}

std::string with_clean_urls(std::string_view text) {
  std::string clean;
  for (size_t mark = 0; (mark = text.find(kAfterScheme, 1)) != std::string_view::npos;) {
    std::string_view url = text.substr(0, text.find_first_of(" \t\n\"", mark)).substr(mark - 1);
    url = url.substr(0, url.find_last_not_of(",;:.") + 1);  // that punctuation is the sentence's
    clean.append(text.substr(0, mark - 1)).append(without_secrets(url));
    text.remove_prefix(mark - 1 + url.size());
  }
  return clean.append(text);
}

std::string local_path(std::string_view key, const std::string& location) {
  if (is_url(location)) throw InputError("{}: {} is a URL, and this must be on a disk", key, without_secrets(location));
  return with_home(location);
}

std::string with_home(const std::string& location) {
  if (location != "~" && !location.starts_with("~/")) return location;
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') throw InputError("{}: HOME is not set, so write the path out", location);
  return home + location.substr(1);
}

}  // namespace trainer
