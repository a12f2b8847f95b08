#include "tokenize/added_tokens.h"

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"
#include "tokenize/unicode/characters.h"

namespace trainer {
namespace {

constexpr size_t kMostTokens = 1 << 17;
// Bounds the work at each byte of a text.
constexpr size_t kLongestToken = 256;

std::vector<Field> entries_of(const Field& definition) {
  return definition.is_null() ? std::vector<Field>{} : definition.items(kMostTokens);
}

bool touches_a_word(std::string_view before, std::string_view after) {
  return is_word_character(last_character(before).code) || is_word_character(first_character(after).code);
}

}  // namespace

Vocabulary read_added_vocabulary(const Field& definition, const Vocabulary& model) {
  Vocabulary added;
  std::set<int32_t> taken;
  int32_t next_id = model.size();
  for (const Field& entry : entries_of(definition)) {
    const std::string text = entry["content"].text();
    if (text.empty() || text.size() > kLongestToken) {
      entry["content"].refuse(fmt::format("must have from 1 to {} bytes", kLongestToken));
    }
    // The library numbers the tokens itself, so a file that says otherwise has two meanings.
    const std::optional<int32_t> in_model = model.find(text);
    const int32_t id = in_model ? *in_model : next_id++;
    if (added.find(text) || !taken.insert(id).second) entry.refuse("another added token has the same content or id");
    if (entry["id"].id() != id)
      entry["id"].refuse(fmt::format("must be {}, going by the vocabulary and the tokens before it", id));
    added.add(text, id);
  }
  return added;
}

AddedTokens::AddedTokens(const Field& definition, Stage stage, const Normalizer& normalizer) {
  const bool normalized = stage == Stage::kNormalized;
  for (const Field& entry : entries_of(definition)) {
    if (entry["normalized"].flag(!entry["special"].flag()) != normalized) continue;
    std::string storage;
    const std::string_view content = entry["content"].text();
    tokens_.push_back(
        {.text = std::string(normalized ? normalizer.apply(content, Preceded::kByNothing, storage) : content),
         .id = entry["id"].id(),
         .single_word = entry["single_word"].flag(),
         .takes_space_before = entry["lstrip"].flag(),
         .takes_space_after = entry["rstrip"].flag()});
    note_cut_points(tokens_.back());
  }
  std::ranges::sort(tokens_, {}, &Token::text);
  if (std::ranges::adjacent_find(tokens_, {}, &Token::text) != tokens_.end()) {
    definition.refuse("two tokens are the same once normalized");
  }
  // The library would find such a token in whitespace that the other has taken, and encode some text twice.
  const auto starts_with_space = [](const Token& token) { return is_whitespace(first_character(token.text).code); };
  if (std::ranges::any_of(tokens_, &Token::takes_space_after) && std::ranges::any_of(tokens_, starts_with_space)) {
    definition.refuse("rstrip is not supported together with a token that starts with whitespace");
  }
}

void AddedTokens::note_cut_points(const Token& token) {
  first_bytes_.set(static_cast<uint8_t>(token.text[0]));
  any_takes_space_ |= token.takes_space_before || token.takes_space_after;
  Character left = first_character(token.text);
  if (token.single_word) single_word_starts_.insert(left.code);
  for (std::string_view rest = std::string_view(token.text).substr(left.size); !rest.empty();) {
    const Character right = first_character(rest);
    inner_pairs_.emplace(left.code, right.code);
    rest.remove_prefix(right.size);
    left = right;
  }
  last_characters_.insert(left.code);
}

const AddedTokens::Token* AddedTokens::longest_at_start(std::string_view text) const {
  const Token* longest = nullptr;
  auto first = tokens_.begin();
  auto last = tokens_.end();
  // The range holds the tokens that go on beyond the first `length` bytes of the text.
  for (size_t length = 0; length < text.size() && first != last; ++length) {
    const auto byte = static_cast<uint8_t>(text[length]);
    const auto byte_of = [&](const Token& token) { return static_cast<uint8_t>(token.text[length]); };
    first = std::ranges::lower_bound(first, last, byte, {}, byte_of);
    last = std::ranges::upper_bound(first, last, byte, {}, byte_of);
    if (first != last && first->text.size() == length + 1) longest = &*first++;
  }
  return longest;
}

void AddedTokens::split(std::string_view text, Preceded preceded, std::vector<int32_t>& ids,
                        const TakePiece& take) const {
  size_t piece_start = 0;
  for (size_t at = tokens_.empty() ? text.size() : 0; at < text.size();) {
    const Token* token = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_at_start(text.substr(at)) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    const size_t start = std::exchange(at, at + token->text.size());
    if (token->single_word && touches_a_word(text.substr(0, start), text.substr(at))) continue;

    std::string_view piece = text.substr(piece_start, start - piece_start);
    if (token->takes_space_before) piece = without_trailing(piece, is_whitespace);
    if (token->takes_space_after) at = text.size() - without_leading(text.substr(at), is_whitespace).size();
    if (!piece.empty()) take(piece, preceded);
    ids.push_back(token->id);
    preceded = Preceded::kByAddedToken;
    piece_start = at;
  }
  if (piece_start < text.size()) take(text.substr(piece_start), preceded);
}

bool AddedTokens::may_cut(CutPoint point) const {
  return !inner_pairs_.contains({point.left, point.right}) && !last_characters_.contains(point.left) &&
         !single_word_starts_.contains(point.right) && !(any_takes_space_ && is_whitespace(point.left));
}

}  // namespace trainer
