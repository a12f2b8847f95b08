#include "tokenize/chat/jinja_outline.h"

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <vector>

#include "base/hash.h"

namespace trainer {
namespace {

constexpr std::string_view kSystemStart = "<|im_start|>system\n";
constexpr std::string_view kSystemEnd = "<|im_end|>\n";

struct Lexeme {
  // The numbers are part of every fingerprint: never change one.
  enum class Kind : uint8_t { kText = 1, kCode = 2, kString = 3, kDefaultTurn = 4, kDefaultPrompt = 5 };

  Kind kind;
  std::string text = {};
};

bool is_in_name(unsigned char byte) { return std::isalnum(byte) != 0 || byte == '_'; }

class Lexer {
 public:
  explicit Lexer(std::string_view jinja) : rest_(jinja) {}

  std::optional<std::vector<Lexeme>> read() && {
    while (!rest_.empty()) {
      if (!(rest_.starts_with("{{") ? tag("}}") : rest_.starts_with("{%") ? tag("%}") : text())) return std::nullopt;
    }
    return std::move(lexemes_);
  }

 private:
  // A comment counts as text, and is taken whole because it may hold what looks like a tag.
  bool text() {
    const size_t size = rest_.starts_with("{#") ? rest_.find("#}") : std::min(rest_.find('{', 1), rest_.size());
    if (size == std::string_view::npos) return false;
    take(Lexeme::Kind::kText, size);
    return true;
  }

  bool tag(std::string_view closing) {
    take(Lexeme::Kind::kCode, 2);
    while (!rest_.starts_with(closing)) {
      if (rest_.empty()) return false;
      if (rest_[0] == ' ' || rest_[0] == '\t' || rest_[0] == '\n') {
        rest_.remove_prefix(1);
      } else if (rest_[0] == '"' || rest_[0] == '\'') {
        if (!string()) return false;
      } else {
        take(Lexeme::Kind::kCode, std::max<size_t>(std::ranges::find_if_not(rest_, is_in_name) - rest_.begin(), 1));
      }
    }
    take(Lexeme::Kind::kCode, 2);
    return true;
  }

  bool string() {
    constexpr std::string_view kEscapes = R"(nt\'")";
    constexpr std::string_view kMeanings = "\n\t\\'\"";
    std::string value;
    for (size_t i = 1; i < rest_.size(); ++i) {
      if (rest_[i] == rest_[0]) {
        lexemes_.push_back({Lexeme::Kind::kString, std::move(value)});
        rest_.remove_prefix(i + 1);
        return true;
      }
      if (rest_[i] != '\\') {
        value += rest_[i];
        continue;
      }
      const size_t escape = ++i < rest_.size() ? kEscapes.find(rest_[i]) : std::string_view::npos;
      if (escape == std::string_view::npos) return false;
      value += kMeanings[escape];
    }
    return false;
  }

  void take(Lexeme::Kind kind, size_t size) {
    lexemes_.push_back({kind, std::string(rest_.substr(0, size))});
    rest_.remove_prefix(size);
  }

  std::string_view rest_;
  std::vector<Lexeme> lexemes_;
};

// Jinja reads every kind of line ending as a newline, and drops the last.
std::string with_plain_newlines(std::string_view jinja) {
  std::string result;
  for (size_t i = 0; i < jinja.size(); ++i) {
    if (!jinja.substr(i).starts_with("\r\n")) result += jinja[i] == '\r' ? '\n' : jinja[i];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

// Fine-tuned models often change the default system prompt and nothing else.
std::optional<std::string> take_out_default_system(std::vector<Lexeme>& lexemes) {
  const auto turn = std::ranges::find_if(lexemes, [](const Lexeme& lexeme) {
    return lexeme.kind == Lexeme::Kind::kString && lexeme.text.starts_with(kSystemStart) &&
           lexeme.text.ends_with(kSystemEnd);
  });
  if (turn == lexemes.end()) return std::nullopt;
  std::string prompt =
      turn->text.substr(kSystemStart.size(), turn->text.size() - kSystemStart.size() - kSystemEnd.size());
  *turn = {Lexeme::Kind::kDefaultTurn};
  for (Lexeme& lexeme : lexemes) {
    if (lexeme.kind == Lexeme::Kind::kString && lexeme.text == prompt) lexeme = {Lexeme::Kind::kDefaultPrompt};
  }
  return prompt;
}

}  // namespace

std::optional<JinjaOutline> outline_of(std::string_view jinja) {
  std::optional<std::vector<Lexeme>> lexemes = Lexer(with_plain_newlines(jinja)).read();
  if (!lexemes) return std::nullopt;
  std::optional<std::string> default_system = take_out_default_system(*lexemes);
  Hasher hasher;
  for (const Lexeme& lexeme : *lexemes) {
    hasher.add(static_cast<int64_t>(lexeme.kind)).add(std::ssize(lexeme.text)).add(lexeme.text);
  }
  return JinjaOutline{hasher.digest(), std::move(default_system)};
}

}  // namespace trainer
