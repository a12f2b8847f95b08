#include "tokenize/chat/chat_format.h"

#include <algorithm>

#include "base/error.h"
#include "tokenize/unicode/characters.h"

namespace trainer {
namespace {

constexpr std::string_view kDates = "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n";
constexpr std::string_view kThoughtStart = "<think>";
constexpr std::string_view kThoughtEnd = "</think>";
constexpr size_t kLongestQuotedRole = 40;

bool is_newline(char32_t code) { return code == '\n'; }
// Python counts ASCII's four separators too.
bool is_python_space(char32_t code) { return is_whitespace(code) || (code >= 0x1c && code <= 0x1f); }

std::string_view without_outer(std::string_view text, CharacterClass is_dropped) {
  return without_leading(without_trailing(text, is_dropped), is_dropped);
}

std::string_view after_last(std::string_view text, std::string_view mark) {
  const size_t at = text.rfind(mark);
  return at == std::string_view::npos ? text : text.substr(at + mark.size());
}

void check(std::span<const Message> messages) {
  if (messages.empty()) throw InputError("a conversation needs at least one message");
  for (const Message& message : messages) {
    if (message.role != "system" && message.role != "user" && message.role != "assistant") {
      throw InputError(R"(the role "{:.{}}" is not supported; only "system", "user" and "assistant")", message.role,
                       kLongestQuotedRole);
    }
  }
}

bool is_question(const Message& message) {
  const std::string& text = message.content;
  return message.role == "user" && !(text.starts_with("<tool_response>") && text.ends_with("</tool_response>"));
}

std::string reply_with_thought(std::string_view content, bool answers_last_question, bool closes) {
  std::string_view thought;
  if (const size_t end = content.find(kThoughtEnd); end != std::string_view::npos) {
    thought = without_outer(after_last(content.substr(0, end), kThoughtStart), is_newline);
    content = without_leading(after_last(content, kThoughtEnd), is_newline);
  }
  if (!answers_last_question || (thought.empty() && !closes)) return std::string(content);
  return fmt::format("{}\n{}\n{}\n\n{}", kThoughtStart, thought, kThoughtEnd, without_leading(content, is_newline));
}

void arrange_thoughts(std::vector<Message>& turns) {
  const auto last_question = std::find_if(turns.rbegin(), turns.rend(), is_question);
  for (auto turn = turns.rbegin(); turn != turns.rend(); ++turn) {
    if (turn->role != "assistant") continue;
    const bool answers_last_question = last_question != turns.rend() && turn < last_question;
    turn->content = reply_with_thought(turn->content, answers_last_question, turn == turns.rbegin());
  }
}

std::string jinja_string(std::string_view text) {
  std::string result = "'";
  for (const char byte : text) result += byte == '\n' ? "\\n" : std::string{byte};
  return result + "'";
}

}  // namespace

std::string ChatMarkup::header(std::string_view role) const {
  return fmt::format("{}{}{}", turn_start, role, after_role);
}

std::string ChatMarkup::jinja() const {
  const auto output = [](const std::string& expression) { return "{{- " + expression + " -}}\n"; };
  std::string result = opening.empty() ? "" : output(jinja_string(opening));
  result += "{%- for turn in messages -%}\n";
  result += "  " + output(jinja_string(turn_start) + " ~ turn.role ~ " + jinja_string(after_role));
  result += "  " + output(trims_content ? "turn.content | trim" : "turn.content");
  result += "  " + output(jinja_string(std::string(turn_end).append(after_turn)));
  result += "{%- endfor -%}\n";
  return result + output(jinja_string(header("assistant")) + " if add_generation_prompt else ''");
}

RenderedChat ChatFormat::render(std::span<const Message> messages) const {
  check(messages);
  std::vector<Message> turns;
  if (messages[0].role != "system" && (default_system || dialect == ChatDialect::kDated)) {
    turns.push_back({"system", default_system.value_or("")});
  }
  for (const auto& [role, content] : messages) {
    turns.push_back({role, markup.trims_content ? std::string(without_outer(content, is_python_space)) : content});
  }
  if (dialect == ChatDialect::kDated) turns[0].content.insert(0, kDates);
  if (dialect == ChatDialect::kThinking) arrange_thoughts(turns);

  RenderedChat chat{.text = std::string(markup.opening)};
  for (const auto& [role, content] : turns) {
    const size_t start = chat.text.size();
    chat.text.append(markup.header(role)).append(content);
    if (role == "assistant") chat.replies.push_back({start, chat.text.size()});
    chat.text.append(markup.turn_end).append(markup.after_turn);
  }
  return chat;
}

}  // namespace trainer
