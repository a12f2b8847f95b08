// Conversations as ids and labels. There is no Jinja engine: a template is either known or refused.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tokenize/chat/chat_format.h"
#include "tokenize/encoder.h"

namespace trainer {

// Immutable, and usable from many threads at once. It keeps its own copy of the encoder.
class ChatTemplate {
 public:
  // The tokenizer must have the marks of the format as tokens.
  ChatTemplate(ChatFormat format, std::string jinja, Encoder encoder);
  // "chatml" or "llama3": the plain forms.
  static ChatTemplate named(std::string_view name, const Encoder& encoder);
  static ChatTemplate recognise(std::string_view jinja, const Encoder& encoder, const std::string& origin);

  // A template that renders the same, to be saved with a model.
  std::string jinja() const { return jinja_; }
  // Appends the ids that `apply_chat_template` gives, and as many labels, unshifted: the id on the assistant's content
  // and on the token that ends it, and -100 elsewhere. A token that spans header and content counts as content.
  void encode(std::span<const Message> messages, std::vector<int32_t>& ids, std::vector<int32_t>& labels) const;
  // The ids that `apply_chat_template` gives with `add_generation_prompt`: they end where the assistant is to speak.
  std::vector<int32_t> encode_prompt(std::span<const Message> messages) const;
  // Whether text is written in this template already.
  bool has_marks(std::string_view text) const { return text.find(format_.markup.turn_start) != std::string_view::npos; }
  int32_t turn_end() const { return turn_end_; }

 private:
  int32_t id_of_mark(std::string_view mark) const;
  size_t header_length(std::span<const int32_t> reply) const;

  ChatFormat format_;
  std::string jinja_;
  Encoder encoder_;
  int32_t turn_start_;
  int32_t turn_end_;
  // A header's last newlines may be split differently when text follows them.
  std::vector<int32_t> header_alone_;
  std::vector<int32_t> header_before_text_;
};

}  // namespace trainer
