// Text and conversations to ids. What decides them is settled in tokenizer_setup.cpp.
#include "tokenize/tokenizer.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"
#include "base/utf8.h"
#include "kernels/operations.h"
#include "tokenize/chat/chat.h"
#include "tokenize/encoder.h"

namespace trainer {
namespace {

constexpr const char* kNoChatTemplate =
    R"(messages need a chat template, and there is none; set data.chat_template to "chatml", "llama3" or a Jinja file)";

}  // namespace

std::string Tokenizer::fingerprint() const {
  Hasher hasher;
  for (const auto& [name, text] : files_) hasher.add(name).add(std::ssize(text)).add(text);
  hasher.add(static_cast<int64_t>(chat_options_.train_on)).add(chat_options_.arguments).add(chat_options_.date);
  return hasher.add(end_token_.value_or(-1)).add(chat_ ? 1 : 0).digest();
}

void Tokenizer::encode(std::string_view text, size_t begin, size_t end, std::vector<int32_t>& ids) const {
  if (encoder_) return encoder_->encode(text, begin, end, ids);
  const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
  ids.insert(ids.end(), bytes + begin, bytes + end);
}

size_t Tokenizer::next_cut(std::string_view text, size_t from) const {
  return encoder_ ? encoder_->next_cut(text, from) : std::min(from, text.size());
}

std::optional<size_t> Tokenizer::first_unreadable(std::string_view text) const {
  return encoder_ ? first_invalid_utf8(text) : std::nullopt;
}

void Tokenizer::begin_document(std::vector<int32_t>& ids) const {
  if (encoder_) ids.insert(ids.end(), encoder_->prefix().begin(), encoder_->prefix().end());
}

void Tokenizer::end_document(std::vector<int32_t>& ids, size_t text_start) const {
  const auto append = [&](int32_t id) {
    if (id != end_token_ || ids.size() == text_start || ids.back() != id) ids.push_back(id);
  };
  if (encoder_) std::ranges::for_each(encoder_->suffix(), append);
  append(*end_token_);
}

void Tokenizer::require_within(int64_t vocab, std::span<const int32_t> ids) const {
  if (vocab_ <= vocab) return;
  const auto beyond = std::ranges::find_if(ids, [&](int32_t id) { return id >= vocab; });
  if (beyond == ids.end()) return;
  if (const auto text = encoder_ ? encoder_->added_token(*beyond) : std::nullopt) {
    throw InputError("the token {} has the id {}, and the model's vocabulary is only {}; name it in model.add_tokens",
                     quote(*text), *beyond, vocab);
  }
  throw InputError("it has the id {}: the tokenizer has a vocabulary of {}, and the model's is only {}", *beyond,
                   *vocab_, vocab);
}

const std::string& Tokenizer::readable_text(const Conversation& pair, size_t index) const {
  const auto& text = pair.messages[index]["content"].get_ref<const std::string&>();
  if (first_unreadable(text)) throw InputError("it is not UTF-8");
  return text;
}

std::vector<LabelledIds> Tokenizer::encode_conversation(const Conversation& conversation) const {
  if (!takes_template(conversation)) return {encode_plain_pair(conversation)};
  if (!conversation.is_pair) return chat_->encode(conversation);
  // The template ends the answer itself.
  const std::string& completion = readable_text(conversation, 1);
  for (const std::string& mark : end_marks_) {
    if (!completion.ends_with(mark)) continue;
    Conversation shorter = conversation;
    shorter.messages[1]["content"] = completion.substr(0, completion.size() - mark.size());
    return chat_->encode(shorter);
  }
  return chat_->encode(conversation);
}

// As one text, since a completion on its own would be the start of one, to which some tokenizers add a space.
LabelledIds Tokenizer::encode_plain_pair(const Conversation& pair) const {
  const std::string& prompt = readable_text(pair, 0);
  std::vector<int32_t> ids = encode_plain(prompt + readable_text(pair, 1));
  const std::vector<int32_t> alone = encode_plain(prompt);
  const auto prompt_ids = std::ranges::mismatch(ids, alone).in1 - ids.begin();

  const std::span completion = std::span(ids).subspan(prompt_ids);
  const std::vector<int32_t> turn_ends = chat_ ? chat_->turn_ends() : std::vector<int32_t>();
  const bool is_ended = (!completion.empty() && completion.back() == end_token_) ||
                        (!turn_ends.empty() && std::ranges::count(completion, turn_ends.front()) > 0);
  if (!is_ended) ids.push_back(turn_ends.empty() ? *end_token_ : turn_ends.front());
  std::vector<int32_t> labels = ids;
  if (chat_options_.train_on != TrainOn::kAll) std::fill_n(labels.begin(), prompt_ids, kNoTarget);
  return {std::move(ids), std::move(labels)};
}

bool Tokenizer::takes_template(const Conversation& conversation) const {
  if (conversation.is_pair)
    return chat_ && !conversation.is_one_text && !chat_->has_marks(readable_text(conversation, 0));
  if (!chat_) throw InputError(kNoChatTemplate);
  return true;
}

std::vector<int32_t> Tokenizer::encode_prompt(const Conversation& conversation) const {
  if (takes_template(conversation)) return chat_->encode_prompt(conversation);
  return encode_plain(readable_text(conversation, 0));
}

std::vector<int32_t> Tokenizer::encode_plain(std::string_view text) const {
  std::vector<int32_t> opening, ids;
  begin_document(opening);
  encode(text, 0, text.size(), ids);
  // Text that a template has written may have the start token already.
  const bool has_opening = chat_ && std::ranges::mismatch(opening, ids).in1 == opening.end();
  if (!has_opening) ids.insert(ids.begin(), opening.begin(), opening.end());
  return ids;
}

std::vector<int32_t> Tokenizer::encode_prompt(std::string_view text) const {
  std::vector<int32_t> ids;
  begin_document(ids);
  encode(text, 0, text.size(), ids);
  if (encoder_) ids.insert(ids.end(), encoder_->suffix().begin(), encoder_->suffix().end());
  return ids;
}

}  // namespace trainer
