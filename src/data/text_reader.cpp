#include "data/text_reader.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace trainer {

TextReader::TextReader(const fs::path& path) : name_(path.string()), file_(path) {
  fill(4);
  text_ = std::string(without_byte_order_mark(text_, name_));
}

void TextReader::fill(size_t size) {
  constexpr size_t kSmallestRead = 4096;
  while (!ended_ && text_.size() < size) {
    // By doubling, so that a small file costs little.
    const size_t held = text_.size();
    text_.resize(held + std::max(kSmallestRead, std::min(held, size - held)));
    const size_t count = file_.read(std::span(text_).subspan(held));
    text_.resize(held + count);
    ended_ = count == 0;
  }
}

void TextReader::widen(std::string_view what) {
  if (text_.size() >= kLongest) {
    throw InputError("{}: line {}: {} is longer than {}", name_, line_, what, format_bytes(kLongest));
  }
  fill(std::min(2 * text_.size() + 1, kLongest));
}

void TextReader::advance(size_t bytes) {
  line_ += std::ranges::count(text().substr(0, bytes), '\n');
  text_.erase(0, bytes);
}

std::string TextReader::take_lines(size_t size) {
  size_t last = 0;
  fill(size);
  while ((last = text_.find('\n', size - 1)) == std::string::npos && !ended_) widen("a line");
  std::string lines = text_.substr(0, last == std::string::npos ? last : last + 1);
  advance(lines.size());
  return lines;
}

std::optional<TextReader::Line> TextReader::take_line() {
  while (!ended_ || !text_.empty()) {
    const int64_t number = line_;
    std::string text = take_lines(1);
    if (!trimmed(text).empty()) return Line{std::move(text), number};
  }
  return std::nullopt;
}

}  // namespace trainer
