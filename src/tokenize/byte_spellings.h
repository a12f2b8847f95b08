// A byte-level vocabulary spells a printable byte as that code point, and the others as the code points from 256 on.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace trainer {

const std::string& spelling_of_byte(uint8_t byte);
// Nothing if one of the token's characters stands for no byte.
std::optional<std::string> bytes_spelt_by(std::string_view token);

}  // namespace trainer
