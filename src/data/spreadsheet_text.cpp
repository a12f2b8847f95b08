#include "data/spreadsheet_text.h"

#include <iconv.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "tokenize/utf8.h"

namespace trainer {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

// A table opens with a mark or an ASCII character, and in UTF-16 half of that character is zero.
const char* wide_encoding_of(std::string_view bytes) {
  if (bytes.size() < 4) return nullptr;
  if (bytes.starts_with({"\xff\xfe\0\0", 4})) return "UTF-32LE";
  if (bytes.starts_with({"\0\0\xfe\xff", 4})) return "UTF-32BE";
  if (bytes.starts_with("\xff\xfe") || (bytes[0] != 0 && bytes[1] == 0 && bytes[3] == 0)) return "UTF-16LE";
  if (bytes.starts_with("\xfe\xff") || (bytes[0] == 0 && bytes[1] != 0 && bytes[2] == 0)) return "UTF-16BE";
  return nullptr;
}

std::string convert(std::string& bytes, const char* encoding) {
  iconv_t opened = ::iconv_open("UTF-8", encoding);
  if (opened == reinterpret_cast<iconv_t>(-1))
    throw InputError("this system cannot read {}; save it as UTF-8", encoding);
  const std::unique_ptr<void, decltype(&::iconv_close)> converter(opened, ::iconv_close);
  std::string text(3 * bytes.size(), '\0');  // the most that a byte becomes
  char* from = bytes.data();
  char* to = text.data();
  size_t left = bytes.size();
  size_t room = text.size();
  ::iconv(converter.get(), &from, &left, &to, &room);
  text.resize(text.size() - room);
  if (left > 0) {
    throw InputError("line {}: it is neither UTF-8 nor {}; save it as UTF-8", std::ranges::count(text, '\n') + 1,
                     encoding);
  }
  return text;
}

}  // namespace

std::string decode_spreadsheet_text(std::string bytes) {
  if (const char* wide = wide_encoding_of(bytes)) bytes = convert(bytes, wide);
  if (bytes.find('\0') != std::string::npos) {
    throw InputError("it is a binary file; examples may be CSV, IDX or .npy, also as .gz or .zst; or MDS");
  }
  const bool is_marked = bytes.starts_with(kByteOrderMark);
  while (bytes.starts_with(kByteOrderMark)) bytes.erase(0, kByteOrderMark.size());
  if (bytes.ends_with('\x1a')) bytes.pop_back();  // the end of a file, to DOS
  const auto bad = first_invalid_utf8(bytes);
  if (!bad) return bytes;
  if (is_marked) throw InputError("line {}: it is not UTF-8", std::count(bytes.data(), bytes.data() + *bad, '\n') + 1);
  return convert(bytes, "WINDOWS-1252");
}

}  // namespace trainer
