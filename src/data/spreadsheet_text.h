#pragma once

#include <string>

namespace trainer {

// A file's bytes as UTF-8 without a byte-order mark, from any encoding that spreadsheets save text in: UTF-8, UTF-16,
// and else Windows-1252. Errors name no file.
std::string decode_spreadsheet_text(std::string bytes);

}  // namespace trainer
