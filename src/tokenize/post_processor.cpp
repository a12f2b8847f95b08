#include "tokenize/post_processor.h"

#include <optional>

namespace trainer {
namespace {

constexpr size_t kMostItems = 64;

Affixes read_template(const Field& step, int64_t vocab) {
  Affixes affixes;
  int sequences = 0;
  for (const Field& item : step["single"].items(kMostItems)) {
    if (const Field sequence = item["Sequence"]; !sequence.is_null()) {
      if (sequence["id"].text() != "A") sequence["id"].refuse_unsupported("\"A\"");
      ++sequences;
      continue;
    }
    for (const Field& id : step["special_tokens"][item["SpecialToken"]["id"].text()]["ids"].items(kMostItems)) {
      if (id.id() >= vocab) id.refuse("is outside the vocabulary");
      (sequences == 0 ? affixes.prefix : affixes.suffix).push_back(id.id());
    }
  }
  if (sequences != 1) step["single"].refuse("must hold the sequence exactly once");
  return affixes;
}

}  // namespace

Affixes read_post_processor(const Field& definition, int64_t vocab) {
  std::optional<Affixes> affixes;
  for (const Field& step : definition.steps("processors")) {
    const std::string type = step["type"].text();
    if (type == "ByteLevel") continue;  // it changes only offsets
    if (type != "TemplateProcessing") step["type"].refuse_unsupported("ByteLevel, TemplateProcessing and Sequence");
    if (affixes) step.refuse("a second TemplateProcessing is not supported");
    affixes = read_template(step, vocab);
  }
  return affixes.value_or(Affixes{});
}

}  // namespace trainer
