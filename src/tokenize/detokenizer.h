// Turns ids into the text that Hugging Face's `tokenizers` library gives them, by a tokenizer.json.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace trainer {

enum class SpecialTokens : uint8_t { kSkip, kKeep };

// Immutable, cheap to copy, and usable from many threads at once. Its text is always UTF-8: bytes that are not become
// U+FFFD. An id without a token gives no text, since a model's vocabulary may be larger than its tokenizer's.
class Detokenizer {
 public:
  class Stream;

  // Whatever is malformed or unsupported is an InputError that names the origin and the key.
  Detokenizer(std::string_view tokenizer_json, const std::string& origin);

  std::string decode(std::span<const int32_t> ids, SpecialTokens specials) const;

 private:
  struct Rules;
  std::shared_ptr<const Rules> rules_;
};

// Decodes an id at a time. It holds back what later ids could change, so each piece is whole characters, and the pieces
// together are what `decode` gives.
class Detokenizer::Stream {
 public:
  Stream(const Detokenizer& detokenizer, SpecialTokens specials) : rules_(detokenizer.rules_), specials_(specials) {}

  std::string add(int32_t id);
  // What was held back. More ids may follow.
  std::string flush();

 private:
  std::string release(size_t bytes);
  std::string without_opening(std::string text);

  std::shared_ptr<const Rules> rules_;
  SpecialTokens specials_;
  std::string held_;
  bool has_token_ = false;
  bool has_text_ = false;
  int32_t stripped_ = 0;
};

}  // namespace trainer
