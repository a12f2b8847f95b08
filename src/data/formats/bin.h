#pragma once

#include "data/source.h"

namespace trainer {

// A stream of token ids in a .bin file: Megatron's if an .idx lies beside it, llm.c's if it has that header, and else
// nanoGPT's, which is nothing but 16-bit ids.
std::unique_ptr<TokenSource> open_bin(const fs::path& path, const ReadContext& context);

// The file beside `path` that has this extension instead, in either letter case; empty if there is none.
fs::path sibling_with(const fs::path& path, std::string extension);

}  // namespace trainer
