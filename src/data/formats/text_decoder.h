#pragma once

#include <memory>
#include <string>

namespace trainer {

// The `data.encoding` that takes bytes as they are.
inline constexpr const char* kRawEncoding = "raw";

// Turns the bytes of a file into UTF-8, a block at a time.
class TextDecoder {
 public:
  // By one of iconv's names. Throws InputError if there is no such encoding.
  explicit TextDecoder(const std::string& encoding);

  // Appends their text, and holds back a character that is not yet whole. False at bytes that are not of the encoding.
  bool decode(std::string_view bytes, std::string& text);
  bool is_within_character() const { return !held_.empty(); }

 private:
  std::shared_ptr<void> converter_;
  std::string held_;
};

}  // namespace trainer
