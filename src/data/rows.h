#pragma once

#include "data/source.h"

namespace trainer {

// JSONL whose records have `input_ids`, and may have `labels` and `attention_mask`. Every record is checked at once.
std::unique_ptr<Source> open_rows(const fs::path& path, const Reading& reading);

}  // namespace trainer
