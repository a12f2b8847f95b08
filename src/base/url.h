// A URL may hold a password or a signed query, and people upload checkpoints and paste errors.
#pragma once

#include <string>
#include <string_view>

namespace trainer {

bool is_url(std::string_view location);
// The location as it may be shown or saved: a URL loses its user, password and query.
std::string without_secrets(std::string_view location);
// The same for each URL within a text, such as an error message.
std::string with_clean_urls(std::string_view text);

// For a key or an option that names a folder on this machine. Throws InputError for a URL, which would otherwise become
// a folder with the password in its name.
std::string local_path(std::string_view key, const std::string& location);
// With the home folder in place of a `~` in front, as no shell does that within a config. `local_path` does it too.
std::string with_home(const std::string& location);

}  // namespace trainer
