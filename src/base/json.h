// The strict JSON reader. Files that look inside a value also include <nlohmann/json.hpp>.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/files.h"

namespace trainer {

using Json = nlohmann::ordered_json;

// Allows comments and a byte-order mark; refuses repeated keys and deep nesting. Errors give origin, line and column.
Json parse_json(std::string_view text, const std::string& origin);
Json read_json(const fs::path& path);

// Never throws: bytes that are not UTF-8, as a path may hold, are replaced. An indent below 0 gives one line.
std::string to_text(const Json& value, int indent = -1);
// Without the secrets of any URL in it.
Json fit_to_show(Json value);
// A value as an error message shows it: fit to show, and shortened if long.
std::string quote(const Json& value);
// What one of the JSON library's exceptions says, without its code and position.
std::string plain_reason(const std::exception& error);

}  // namespace trainer
