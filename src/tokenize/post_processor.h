// The "post_processor" of a tokenizer.json, as far as it concerns the ids of a single sequence.
#pragma once

#include <cstdint>
#include <vector>

#include "tokenize/definition.h"

namespace trainer {

struct Affixes {
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
};

Affixes read_post_processor(const Field& definition, int64_t vocab);

}  // namespace trainer
