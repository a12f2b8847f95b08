// JSON that may hold anything, as a tree. The library's own parser takes time by the square of an object's keys, and
// builds trees so deep that copying or writing them overflows the stack.
#pragma once

#include "base/json.h"

namespace trainer {

// Throws the library's exceptions for what is not JSON, and InputError without a place for repeated keys and deep
// nesting.
Json json_tree(std::string_view text, bool allow_comments = false);
// Null for all that `json_tree` refuses.
Json json_or_null(std::string_view text);

// As `plain_reason`, but it names NaN and Infinity, which Python writes. `position` is the parser's, from 1.
std::string why_not_json(std::string_view text, size_t position, const std::exception& error);

}  // namespace trainer
