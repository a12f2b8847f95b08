#include "tokenize/bpe.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"

namespace trainer {
namespace {

const Field& checked(const Field& model) {
  // The oldest files name no type.
  if (!model["type"].is_null() && model["type"].text() != "BPE") model["type"].refuse_unsupported("BPE");
  if (!model["dropout"].is_null() && model["dropout"].number() != 0) model["dropout"].refuse_unsupported("null");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].is_null() && !model[affix].text().empty()) model[affix].refuse_unsupported("null");
  }
  return model;
}

}  // namespace

Bpe::Bpe(const Field& definition, bool byte_level)
    : vocabulary_(checked(definition)["vocab"]),
      merges_(definition["merges"], vocabulary_),
      byte_level_(byte_level),
      ignore_merges_(definition["ignore_merges"].flag()),
      fuse_unknown_(definition["fuse_unk"].flag()) {
  const bool falls_back = definition["byte_fallback"].flag();
  for (int byte = 0; byte < 256; ++byte) {
    lone_bytes_[byte] = vocabulary_.find(byte_level ? spelling_of_byte(byte) : std::string{static_cast<char>(byte)});
    if (falls_back) fallbacks_[byte] = vocabulary_.find(fmt::format("<0x{:02X}>", byte));
    if (!lone_bytes_[byte] && (byte_level || !fallbacks_[byte])) knows_every_character_ = false;
  }
  if (const Field unknown = definition["unk_token"]; !unknown.is_null()) {
    unknown_ = vocabulary_.find(unknown.text());
    if (!unknown_ && !knows_every_character_) unknown.refuse("must be in the vocabulary");
  }
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (const std::optional<int32_t> whole = ignore_merges_ ? find_whole(word) : std::nullopt)
    return ids.push_back(*whole);
  const size_t start = ids.size();
  append_unmerged(word, ids);
  ids.resize(start + merges_.apply(std::span(ids).subspan(start)));
}

bool Bpe::may_cut(CutPoint point) const {
  // One side might be a token as it stands; and unknown characters fuse, or vanish and let their neighbours meet.
  if (ignore_merges_ || !knows_every_character_) return false;
  std::vector<int32_t> ids;
  append_unmerged(to_utf8(point.left), ids);
  const size_t right = ids.size();
  append_unmerged(to_utf8(point.right), ids);
  return !merges_.may_join(ids[right - 1], ids[right]);
}

std::optional<int32_t> Bpe::find_whole(std::string_view word) const {
  if (!byte_level_) return vocabulary_.find(word);
  std::string spelling;
  for (const uint8_t byte : word) spelling += spelling_of_byte(byte);
  return vocabulary_.find(spelling);
}

void Bpe::append_unmerged(std::string_view word, std::vector<int32_t>& ids) const {
  // As in the library, the unknown token waits for the next known character, even past one that falls back to bytes.
  bool unknown_waits = false;
  const auto stop_waiting = [&] {
    if (std::exchange(unknown_waits, false) && unknown_) ids.push_back(*unknown_);
  };
  while (!word.empty()) {
    const auto lead = static_cast<uint8_t>(word[0]);
    const std::string_view unit = word.substr(0, byte_level_ ? 1 : first_character(word).size);
    word.remove_prefix(unit.size());
    if (const std::optional<int32_t> id = unit.size() == 1 ? lone_bytes_[lead] : vocabulary_.find(unit)) {
      stop_waiting();
      ids.push_back(*id);
    } else if (!append_fallback(byte_level_ ? spelling_of_byte(lead) : unit, ids)) {
      if (!fuse_unknown_) stop_waiting();
      unknown_waits = true;
    }
  }
  stop_waiting();
}

bool Bpe::append_fallback(std::string_view character, std::vector<int32_t>& ids) const {
  if (!std::ranges::all_of(character, [&](uint8_t byte) { return fallbacks_[byte].has_value(); })) return false;
  for (const uint8_t byte : character) ids.push_back(*fallbacks_[byte]);
  return true;
}

}  // namespace trainer
