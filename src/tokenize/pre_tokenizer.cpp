#include "tokenize/pre_tokenizer.h"

#include <cctype>
#include <string>

#include "base/error.h"
#include "base/utf8.h"

namespace trainer {
namespace {

constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3Words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
                                          R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                         R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
// These two part words by their case too.
constexpr std::string_view kPhi4Words =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kDigit = R"(\p{N})";
constexpr std::string_view kDigits = R"(\p{N}+)";

// The patterns for words match every character, and none of their alternatives can hold one of these pairs, so
// a match ends between the two. They never look behind, and look ahead only from whitespace, with which no pair
// begins, so neither side's matches depend on the other side.
constexpr std::string_view kEndOfWord = R"(\p{L}[^\p{L}]|\p{N}[^\p{N}]|\S )";
// For those whose words take marks and contractions along.
constexpr std::string_view kEndOfLongerWord = R"(\p{L}[^\p{L}\p{M}']|\p{N}[^\p{N}]|\S )";

struct KnownPattern {
  std::string_view expression;
  std::string_view boundary;
  bool splits_nowhere_else = false;
};

constexpr KnownPattern kKnownPatterns[] = {{kGpt2Words, kEndOfWord},
                                           {kLlama3Words, kEndOfWord},
                                           {kQwen2Words, kEndOfWord},
                                           {kPhi4Words, kEndOfLongerWord},
                                           {kTekkenWords, kEndOfLongerWord},
                                           {kDigit, kDigit, true},
                                           {kDigits, R"(\p{N}[^\p{N}]|[^\p{N}]\p{N})", true}};

}  // namespace

PreTokenizer::Splitter::Splitter(std::string_view expression) : pattern(expression) {
  for (const KnownPattern& known : kKnownPatterns) {
    if (known.expression != expression) continue;
    boundary.emplace(known.boundary);
    splits_nowhere_else = known.splits_nowhere_else;
  }
}

PreTokenizer::PreTokenizer(const Field& definition, const Normalizer& normalizer) {
  const std::vector<Field> steps = definition.steps("pretokenizers");
  for (const Field& step : steps) {
    const std::string type = step["type"].text();
    if (byte_level_) step.refuse("a step after ByteLevel is not supported");
    if (type == "Split") {
      add_split(step);
    } else if (type == "Digits") {
      splitters_.emplace_back(step["individual_digits"].flag() ? kDigit : kDigits);
    } else if (type == "ByteLevel") {
      add_byte_level(step);
    } else if (type == "Metaspace") {
      if (steps.size() > 1) step.refuse("Metaspace is not supported together with other steps");
      metaspace_ = read_metaspace(step, normalizer);
    } else {
      step["type"].refuse_unsupported("ByteLevel, Digits, Metaspace, Split and Sequence");
    }
  }
}

void PreTokenizer::add_split(const Field& step) {
  const Field behavior = step["behavior"];
  const bool drops_unmatched = behavior.text() == "Removed" && step["invert"].flag();
  const bool joins_previous = behavior.text() == "MergedWithPrevious" && !step["invert"].flag();
  if (behavior.text() != "Isolated" && !drops_unmatched && !joins_previous)
    behavior.refuse_unsupported("Isolated, MergedWithPrevious without invert, and Removed with invert");
  const Field regex = step["pattern"]["Regex"];
  if (regex.is_null()) {
    const Field string = step["pattern"]["String"];
    if (string.is_null()) step["pattern"].refuse_unsupported("a Regex or a String");
    const char32_t code = string.character();
    const bool needs_escape = code < 128 && std::ispunct(static_cast<int>(code)) != 0;
    // Where one character stands has nothing to do with the text around it.
    splitters_.emplace_back(std::string(needs_escape ? "\\" : "").append(to_utf8(code))).splits_nowhere_else = true;
  } else {
    const std::string& expression = regex.text();
    try {
      splitters_.emplace_back(expression);
    } catch (const InputError& error) {
      regex.refuse(error.what());
    }
  }
  splitters_.back().drops_unmatched = drops_unmatched;
  splitters_.back().joins_previous = joins_previous;
  // A known pattern's boundaries hold only if both ends of a match part words.
  if (joins_previous && !regex.is_null()) {
    splitters_.back().boundary.reset();
    splitters_.back().splits_nowhere_else = false;
  }
}

void PreTokenizer::add_byte_level(const Field& step) {
  byte_level_ = true;
  if (step["add_prefix_space"].flag()) step_that_adds_space_ = splitters_.size();
  if (step["use_regex"].flag(true)) splitters_.emplace_back(kGpt2Words);
}

PreTokenizer::Metaspace PreTokenizer::read_metaspace(const Field& step, const Normalizer& normalizer) {
  const Field given = step["prepend_scheme"];
  const std::string scheme = given.is_null() ? "always" : given.text();
  if (scheme != "always" && scheme != "first" && scheme != "never") given.refuse_unsupported("always, first and never");
  // The library would decide what is first by tracing normalized characters back to the original text.
  if (scheme == "first" && !normalizer.is_identity()) given.refuse("\"first\" is not supported with a normalizer");
  if (scheme != "never" && !step["add_prefix_space"].flag(true)) given.refuse("contradicts add_prefix_space");
  return {.space = {' ', step["replacement"].character()},
          .marks_start = scheme != "never",
          .marks_after_added_token = scheme == "always",
          .splits = step["split"].flag(true)};
}

void PreTokenizer::split(std::string_view text, Preceded preceded, const TakeWord& take) const {
  if (metaspace_) return split_at_spaces(*metaspace_, text, preceded, take);
  split_from(0, text, preceded == Preceded::kByCut, take);
}

void PreTokenizer::split_at_spaces(const Metaspace& metaspace, std::string_view text, Preceded preceded,
                                   const TakeWord& take) {
  const std::string mark = to_utf8(metaspace.space.to);
  std::string marked = metaspace.space.apply(text);
  const bool wants_mark = (preceded == Preceded::kByNothing && metaspace.marks_start) ||
                          (preceded == Preceded::kByAddedToken && metaspace.marks_after_added_token);
  if (wants_mark && !marked.starts_with(mark)) marked.insert(0, mark);
  for (std::string_view rest = marked; !rest.empty();) {
    const std::string_view word = metaspace.splits ? rest.substr(0, rest.find(mark, 1)) : rest;
    take(word);
    rest.remove_prefix(word.size());
  }
}

void PreTokenizer::split_from(size_t step, std::string_view text, bool continues_a_piece, const TakeWord& take) const {
  if (step == step_that_adds_space_ && !continues_a_piece && !text.starts_with(' ')) {
    return split_from(step, std::string(" ").append(text), false, take);
  }
  if (step == splitters_.size()) return take(text);
  const Splitter& splitter = splitters_[step];
  while (!text.empty()) {
    const std::string_view match = splitter.pattern.find(text).value_or(text.substr(text.size()));
    const std::string_view unmatched = text.substr(0, match.data() - text.data());
    if (splitter.joins_previous) {
      split_from(step + 1, text.substr(0, unmatched.size() + match.size()), false, take);
    } else {
      if (!unmatched.empty() && !splitter.drops_unmatched) split_from(step + 1, unmatched, false, take);
      if (!match.empty()) split_from(step + 1, match, false, take);
    }
    text.remove_prefix(unmatched.size() + match.size());
  }
}

PreTokenizer::Cut PreTokenizer::effect_of_cut(CutPoint point) const {
  if (metaspace_) {
    const bool starts_word = metaspace_->splits && image(point).right == metaspace_->space.to;
    return starts_word ? Cut::kChangesNone : Cut::kDividesOne;
  }
  // Only the first step is told that a piece follows a cut, so a later one might add a space too many.
  if (step_that_adds_space_.value_or(0) > 0) return Cut::kMayChangeAny;
  const std::string pair = to_utf8(point.left) + to_utf8(point.right);
  for (const Splitter& splitter : splitters_) {
    if (splitter.boundary && splitter.boundary->find(pair)) return Cut::kChangesNone;
    if (!splitter.splits_nowhere_else) return Cut::kMayChangeAny;
  }
  return Cut::kDividesOne;
}

CutPoint PreTokenizer::image(CutPoint point) const {
  return metaspace_ ? CutPoint{metaspace_->space.image(point.left), metaspace_->space.image(point.right)} : point;
}

}  // namespace trainer
