// The ways of writing a conversation as one text.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace trainer {

struct Message {
  std::string role;
  std::string content;
};

// A conversation is `opening` and then, for each turn: `turn_start`, the role, `after_role`, the content, `turn_end`
// and `after_turn`.
struct ChatMarkup {
  std::string_view opening = {};
  std::string_view turn_start;
  std::string_view after_role;
  std::string_view turn_end;
  std::string_view after_turn = {};
  bool trims_content = false;

  std::string header(std::string_view role) const;
  // A template that renders this markup, with no dialect and no default system prompt.
  std::string jinja() const;
};

inline constexpr ChatMarkup kChatMl{
    .turn_start = "<|im_start|>", .after_role = "\n", .turn_end = "<|im_end|>", .after_turn = "\n"};
inline constexpr ChatMarkup kLlama3Markup{.opening = "<|begin_of_text|>",
                                          .turn_start = "<|start_header_id|>",
                                          .after_role = "<|end_header_id|>\n\n",
                                          .turn_end = "<|eot_id|>",
                                          .trims_content = true};

// What a model's template does to the messages before it marks them up.
enum class ChatDialect : uint8_t {
  kPlain,
  kThinking,  // Qwen3: only replies to the last question keep their reasoning, and a closing reply always has some
  kDated,     // Llama 3.1: there is always a system turn, and it begins with two fixed dates
};

struct RenderedChat {
  // Offsets of the marks around one of the assistant's turns.
  struct Reply {
    size_t turn_start;
    size_t turn_end;
  };

  std::string text;
  std::vector<Reply> replies = {};
};

struct ChatFormat {
  ChatMarkup markup;
  ChatDialect dialect = ChatDialect::kPlain;
  std::optional<std::string> default_system = {};

  // Refuses an empty conversation, and roles other than system, user and assistant.
  RenderedChat render(std::span<const Message> messages) const;
};

}  // namespace trainer
