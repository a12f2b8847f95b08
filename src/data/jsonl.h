// Files of one JSON object a line.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace trainer {

// The fields that training reads. Any others are passed over.
struct JsonlRecord {
  std::optional<std::string> text;
  std::optional<std::vector<int64_t>> input_ids;
  std::optional<std::vector<int64_t>> labels;
  std::optional<std::vector<int64_t>> attention_mask;
};

// A record is known by the byte at which it starts. Blank lines, CRLF and a byte-order mark make no difference.
class JsonlFile {
 public:
  explicit JsonlFile(const fs::path& path);

  std::string_view bytes() const { return text_; }
  std::optional<int64_t> first() const { return skip_blanks(0); }
  std::optional<int64_t> next(int64_t offset) const { return skip_blanks(offset + std::ssize(line(offset))); }
  JsonlRecord read(int64_t offset) const;
  // Throws an error that gives the file and the line.
  [[noreturn]] void refuse(int64_t offset, std::string_view why) const;

 private:
  std::optional<int64_t> skip_blanks(int64_t offset) const;
  std::string_view line(int64_t offset) const;

  std::string name_;
  MappedFile file_;
  std::string_view text_;
};

}  // namespace trainer
