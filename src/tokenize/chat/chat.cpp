#include "tokenize/chat/chat.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "kernels/operations.h"
#include "tokenize/chat/jinja_outline.h"

namespace trainer {
namespace {

constexpr size_t kLongestTemplate = 1 << 20;
constexpr std::string_view kAdvice = R"(set data.chat_template to "chatml" or "llama3")";

struct PublishedTemplate {
  std::string_view fingerprint;
  ChatMarkup markup;
  ChatDialect dialect = ChatDialect::kPlain;
};

// Before adding one, compare it with `apply_chat_template`. Llama 3.2's is left out because it prints today's date.
constexpr PublishedTemplate kPublishedTemplates[] = {
    {"fe5658086f6bc169", kChatMl},                             // plain ChatML
    {"4e8265767fbae1bf", kChatMl},                             // the same, with a default for add_generation_prompt
    {"d4c0913de5a2fbcc", kChatMl},                             // Qwen2 and SmolLM2
    {"4e97ce35d99f8fc0", kChatMl},                             // Qwen2.5
    {"faf2d907a8eca51b", kChatMl},                             // Qwen3 Instruct 2507
    {"3b69293ba7ef8fe6", kChatMl, ChatDialect::kThinking},     // Qwen3 as first published
    {"e595c139539e5530", kChatMl, ChatDialect::kThinking},     // Qwen3 as revised
    {"9671359fd795ed1b", kLlama3Markup},                       // Llama 3
    {"ebfa0c4e23ff6cd4", kLlama3Markup, ChatDialect::kDated},  // Llama 3.1
};

std::optional<ChatFormat> format_of(const JinjaOutline& outline) {
  for (const ChatMarkup& markup : {kChatMl, kLlama3Markup}) {
    if (outline_of(markup.jinja())->fingerprint == outline.fingerprint) return ChatFormat{markup};
  }
  for (const auto& [fingerprint, markup, dialect] : kPublishedTemplates) {
    if (fingerprint == outline.fingerprint) return ChatFormat{markup, dialect, outline.default_system};
  }
  return std::nullopt;
}

// Pairs the places of a mark in a text with those of its token in the ids. A message may quote the mark, too.
class MarkPositions {
 public:
  MarkPositions(std::string_view text, std::string_view mark, std::span<const int32_t> ids, int32_t id) {
    for (size_t at = text.find(mark); at != std::string_view::npos; at = text.find(mark, at + 1))
      offsets_.push_back(at);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] == id) indices_.push_back(i);
    }
    if (offsets_.size() != indices_.size()) throw InputError("the tokenizer does not keep every {} as one token", mark);
  }

  size_t index_of(size_t offset) const {
    return indices_[std::ranges::lower_bound(offsets_, offset) - offsets_.begin()];
  }

 private:
  std::vector<size_t> offsets_;
  std::vector<size_t> indices_;
};

}  // namespace

ChatTemplate::ChatTemplate(ChatFormat format, std::string jinja, Encoder encoder)
    : format_(std::move(format)),
      jinja_(std::move(jinja)),
      encoder_(std::move(encoder)),
      turn_start_(id_of_mark(format_.markup.turn_start)),
      turn_end_(id_of_mark(format_.markup.turn_end)) {
  for (const std::string_view mark : {format_.markup.opening, trimmed(format_.markup.after_role)}) {
    if (!mark.empty()) id_of_mark(mark);
  }
  const std::string header = format_.markup.header("assistant");
  encoder_.encode(header, header_alone_);
  encoder_.encode(header + "x", header_before_text_);
  header_before_text_.pop_back();
}

ChatTemplate ChatTemplate::named(std::string_view name, const Encoder& encoder) {
  if (name != "chatml" && name != "llama3") throw InputError("there is no chat template \"{}\"; {}", name, kAdvice);
  const ChatMarkup& markup = name == "chatml" ? kChatMl : kLlama3Markup;
  return {{markup}, markup.jinja(), encoder};
}

ChatTemplate ChatTemplate::recognise(std::string_view jinja, const Encoder& encoder, const std::string& origin) {
  const std::optional<JinjaOutline> outline = jinja.size() <= kLongestTemplate ? outline_of(jinja) : std::nullopt;
  std::optional<ChatFormat> format = outline ? format_of(*outline) : std::nullopt;
  if (!format)
    throw InputError("{}: this chat template is not one that can be reproduced exactly; {}", origin, kAdvice);
  return at_place(origin, [&] { return ChatTemplate(std::move(*format), std::string(jinja), encoder); });
}

void ChatTemplate::encode(std::span<const Message> messages, std::vector<int32_t>& ids,
                          std::vector<int32_t>& labels) const {
  const RenderedChat chat = format_.render(messages);
  std::vector<int32_t> own_ids;
  encoder_.encode(chat.text, own_ids);
  const MarkPositions starts(chat.text, format_.markup.turn_start, own_ids, turn_start_);
  const MarkPositions ends(chat.text, format_.markup.turn_end, own_ids, turn_end_);

  const size_t first_label = labels.size();
  ids.insert(ids.end(), own_ids.begin(), own_ids.end());
  labels.resize(first_label + own_ids.size(), kNoTarget);
  for (const RenderedChat::Reply& reply : chat.replies) {
    const size_t start = starts.index_of(reply.turn_start);
    const size_t end = ends.index_of(reply.turn_end);
    for (size_t i = start + header_length(std::span(own_ids).subspan(start)); i <= end; ++i)
      labels[first_label + i] = own_ids[i];
  }
}

std::vector<int32_t> ChatTemplate::encode_prompt(std::span<const Message> messages) const {
  std::vector<int32_t> ids;
  encoder_.encode(format_.render(messages).text + format_.markup.header("assistant"), ids);
  return ids;
}

int32_t ChatTemplate::id_of_mark(std::string_view mark) const {
  std::vector<int32_t> ids;
  encoder_.encode(mark, ids);
  if (ids.size() != 1 || ids[0] != encoder_.id_of(mark)) {
    throw InputError("the chat template needs the token {}, which the tokenizer does not have", mark);
  }
  return ids[0];
}

size_t ChatTemplate::header_length(std::span<const int32_t> reply) const {
  const auto shared_with = [&](const std::vector<int32_t>& header) -> size_t {
    return std::ranges::mismatch(header, reply).in1 - header.begin();
  };
  return std::max(shared_with(header_alone_), shared_with(header_before_text_));
}

}  // namespace trainer
