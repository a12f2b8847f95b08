#include "tokenize/detokenizer.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>
#include <vector>

#include "base/text.h"
#include "base/utf8.h"
#include "tokenize/added_tokens.h"
#include "tokenize/definition.h"
#include "tokenize/normalizer.h"
#include "tokenize/vocabulary.h"

namespace trainer {
namespace {

// Of a token such as <0x0A>.
std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace

// The "decoder" of a tokenizer.json, and the tokens.
struct Detokenizer::Rules {
  struct Token {
    std::string spelling;
    bool special = false;
  };

  explicit Rules(const Field& root) : joins_with_spaces(root["decoder"].is_null()) {
    read_tokens(root);
    read_steps(root["decoder"].steps("decoders"));
  }

  void read_tokens(const Field& root) {
    const Vocabulary model(root["model"]["vocab"]);
    const Vocabulary added = read_added_vocabulary(root["added_tokens"], model);
    tokens.resize(std::max(model.id_limit(), added.id_limit()));
    for (const auto& [spelling, id] : model) tokens[id] = Token{spelling};
    if (added.size() == 0) return;
    const Normalizer normalizer(root["normalizer"]);
    for (const Field& entry : root["added_tokens"].items()) {
      const std::string_view content = entry["content"].text();
      const bool special = entry["special"].flag();
      std::string storage;
      const std::string_view spelling =
          entry["normalized"].flag(!special) ? normalizer.apply(content, Preceded::kByNothing, storage) : content;
      // The library knows special tokens by their content, and so misses one that normalizing has changed.
      tokens[entry["id"].id()] = Token{std::string(spelling), special && spelling == content};
    }
  }

  void read_steps(const std::vector<Field>& steps) {
    auto next = steps.begin();
    const auto take = [&](std::string_view type) {
      return next != steps.end() && (*next)["type"].text() == type ? &*next++ : nullptr;
    };
    byte_level = take("ByteLevel") != nullptr;
    if (!byte_level) {
      if (const Field* replace = take("Replace")) {
        const Field pattern = (*replace)["pattern"]["String"];
        if (pattern.text().empty()) pattern.refuse("must not be empty");
        mark = pattern.text();
        space = first_space = (*replace)["content"].text();
      } else if (const Field* metaspace = take("Metaspace")) {
        const Field scheme = (*metaspace)["prepend_scheme"];
        mark = to_utf8((*metaspace)["replacement"].character());
        space = ' ';
        if (!scheme.is_null() && scheme.text() == "never") first_space = space;
      }
      byte_fallback = take("ByteFallback") != nullptr;
      if (const Field* strip = take("Fuse") != nullptr ? take("Strip") : nullptr) {
        if ((*strip)["stop"].id() != 0) (*strip)["stop"].refuse_unsupported("0");
        opening = to_utf8((*strip)["content"].character());
        most_stripped = (*strip)["start"].id();
      }
    }
    if (next != steps.end()) {
      (*next)["type"].refuse_unsupported(
          "ByteLevel alone, or in this order Replace or Metaspace, ByteFallback, and Fuse with or without Strip");
    }
  }

  const Token* find(int32_t id) const {
    if (id < 0 || id >= std::ssize(tokens)) return nullptr;
    const std::optional<Token>& token = tokens[id];
    return token ? &*token : nullptr;
  }

  std::vector<std::optional<Token>> tokens;  // by id
  bool joins_with_spaces;
  bool byte_level = false;
  bool byte_fallback = false;
  std::string mark;  // becomes `space`, but `first_space` in a text's first token
  std::string space;
  std::string first_space;
  std::string opening;  // a character that is stripped from the start of a text
  int32_t most_stripped = 0;
};

Detokenizer::Detokenizer(std::string_view tokenizer_json, const std::string& origin)
    : rules_(std::make_shared<const Rules>(Definition(tokenizer_json, origin).root())) {}

std::string Detokenizer::decode(std::span<const int32_t> ids, SpecialTokens specials) const {
  Stream stream(*this, specials);
  std::string text;
  for (const int32_t id : ids) text += stream.add(id);
  return text + stream.flush();
}

std::string Detokenizer::Stream::add(int32_t id) {
  const Rules& rules = *rules_;
  const Rules::Token* token = rules.find(id);
  if (token == nullptr || (token->special && specials_ == SpecialTokens::kSkip)) return {};
  const bool is_first = !std::exchange(has_token_, true);
  std::string text = token->spelling;
  if (rules.joins_with_spaces) return is_first ? text : " " + text;
  if (rules.byte_level) {
    held_ += bytes_spelt_by(text).value_or(text);
    return release(held_.size() - unfinished_utf8(held_));
  }
  if (!rules.mark.empty()) text = replace_all(text, rules.mark, is_first ? rules.first_space : rules.space);
  if (const std::optional<char> byte = rules.byte_fallback ? fallback_byte(text) : std::nullopt) {
    held_ += *byte;
    return {};
  }
  return without_opening(release(held_.size()) + text);
}

std::string Detokenizer::Stream::flush() { return without_opening(release(held_.size())); }

std::string Detokenizer::Stream::release(size_t bytes) {
  std::string text = held_.substr(0, bytes);
  held_.erase(0, bytes);
  if (!first_invalid_utf8(text)) return text;
  if (rules_->byte_level) return with_valid_utf8(text);
  // One wrong byte spoils a whole run of fallback tokens, which is why all of a run is held back.
  text.clear();
  for (size_t i = 0; i < bytes; ++i) text += kReplacementCharacter;
  return text;
}

std::string Detokenizer::Stream::without_opening(std::string text) {
  for (; !has_text_ && stripped_ < rules_->most_stripped && text.starts_with(rules_->opening); ++stripped_) {
    text.erase(0, rules_->opening.size());
  }
  has_text_ |= !text.empty();
  return text;
}

}  // namespace trainer
