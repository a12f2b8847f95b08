// Ids of another tokenizer pass every check of their range, and mean other words to the model.
#pragma once

#include <optional>
#include <string>

#include "data/dataset.h"

namespace trainer {

// Whether a second tokenizer may have learnt more tokens than a first, or only have had special ones added.
enum class VocabularyGrowth : uint8_t { kAny, kAddedTokensOnly };

// How the ids of one tokenizer.json would be misread by another, if they would. Text that is none has no ids.
std::optional<std::string> find_misreading(const std::string& written, const std::string& read,
                                           VocabularyGrowth growth);

// Files of ids do not say whose they are, but the two most published kinds show it. Throws InputError if the first of
// these rows are GPT-2's or Llama 3's, and the tokenizer.json is another.
void refuse_well_known_ids(const Dataset& rows, const std::string& definition);

}  // namespace trainer
