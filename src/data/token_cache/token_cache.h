// Text and records are tokenized once, into a file that later launches, and the other ranks of this one, only map.
#pragma once

#include "data/token_cache/input.h"

namespace trainer {

struct TokenCache {
  // The inputs are all text, which becomes one stream, or all rows. Waits if another process is already at it.
  std::unique_ptr<TokenSource> open(std::span<const Input> inputs, const ReadContext& context) const;

  fs::path folder;
  const Tokenizer& tokenizer;
};

}  // namespace trainer
