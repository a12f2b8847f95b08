#pragma once

#include "data/source.h"

namespace trainer {

struct TextFile {
  fs::path path;
  bool is_jsonl = false;  // each record's `text` is a document; else the whole file is one
};

// The documents' bytes as one stream of tokens, with the end token after each.
std::unique_ptr<Source> open_text(const std::vector<TextFile>& files, const Reading& reading);

}  // namespace trainer
