// Finds ids that another tokenizer has made.
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "data/formats/source_files.h"

namespace trainer {
namespace {

struct Token {
  std::string text;
  bool is_added = false;

  // Versions of one model give these other names, and no data has them.
  bool is_spare() const {
    return is_added && (text.find("reserved") != std::string::npos || text.find("unused") != std::string::npos);
  }
};

// By id. Not by our own tokenizer, which refuses kinds that a run on ids only carries along.
std::map<int64_t, Token> tokens_of(const std::string& definition) {
  std::map<int64_t, Token> tokens;
  try {
    // Not `Json`, whose objects are searched key by key.
    const nlohmann::json parsed = nlohmann::json::parse(definition);
    for (const auto& entry : parsed.at("model").at("vocab").items()) {
      const bool is_unigram = entry.value().is_array();  // a list of each token and its score
      const int64_t id = is_unigram ? std::ssize(tokens) : entry.value().get<int64_t>();
      tokens[id] = {is_unigram ? entry.value().at(0).get<std::string>() : entry.key()};
    }
    if (!parsed.contains("added_tokens")) return tokens;
    for (const auto& added : parsed["added_tokens"]) tokens[added.at("id")] = {added.at("content"), /*is_added=*/true};
  } catch (const nlohmann::json::exception&) {
    tokens.clear();
  }
  return tokens;
}

}  // namespace

std::optional<std::string> find_misreading(const std::string& written, const std::string& read,
                                           VocabularyGrowth growth) {
  if (written == read) return std::nullopt;
  const std::map<int64_t, Token> first = tokens_of(written), second = tokens_of(read);
  if (first.empty() || second.empty()) return std::nullopt;
  for (const auto& [id, token] : first) {
    const auto other = second.find(id);
    if (token.is_spare() || (other != second.end() && (other->second.text == token.text || other->second.is_spare())))
      continue;
    return fmt::format("the id {} is {} to the one, and {} to the other", id, quote(token.text),
                       other == second.end() ? "nothing" : quote(other->second.text));
  }
  for (const auto& [id, token] : second) {
    if (growth == VocabularyGrowth::kAny || token.is_added || first.contains(id)) continue;
    return fmt::format("the id {} is nothing to the one, and {} to the other", id, quote(token.text));
  }
  return std::nullopt;
}

void refuse_well_known_ids(const Dataset& rows, const std::string& definition) {
  // Each stands between documents, and no id of plain text is higher.
  constexpr struct {
    std::string_view owner;
    int32_t id;
    std::string_view token;
  } kDelimiters[] = {{"GPT-2", 50256, "<|endoftext|>"}, {"Llama 3", 128000, "<|begin_of_text|>"}};
  constexpr int64_t kIdsToSee = 1 << 16;

  int32_t highest = 0;
  for (int64_t index = 0, seen = 0; index < rows.size() && seen < kIdsToSee; ++index) {
    const std::vector<int32_t> ids = rows.read(index).ids;
    for (const int32_t id : ids) highest = std::max(highest, id);
    seen += std::ssize(ids) + 1;
  }
  for (const auto& [owner, id, token] : kDelimiters) {
    if (highest != id) continue;
    std::map<int64_t, Token> tokens = tokens_of(definition);
    if (tokens.empty() || tokens[id].text == token) continue;
    throw InputError(
        "its ids are {}'s, the highest being its {} ({}), and this run has another tokenizer; tokenize the text again",
        owner, token, id);
  }
}

}  // namespace trainer
