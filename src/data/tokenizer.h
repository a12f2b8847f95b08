// Which tokenizer a run has, and the files that carry it into a checkpoint.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "base/files.h"

namespace trainer {

// `bytes` has the 256 byte values and this end token.
inline constexpr int32_t kEndOfBytes = 256;
inline constexpr int64_t kBytesVocab = 257;

struct Tokenizer {
  bool is_bytes = false;
  std::map<std::string, std::string> files;  // by name, as transformers reads them; none if there is no tokenizer
};

// `option` is data.tokenizer. Text can be read with `bytes` alone, so a model's own is refused if `reads_text`.
Tokenizer choose_tokenizer(const std::string& option, const std::optional<fs::path>& model_folder, bool reads_text);

}  // namespace trainer
