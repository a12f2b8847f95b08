#pragma once

#include "data/source.h"

namespace trainer {

// A NumPy array of token ids: one dimension is a stream, two are rows.
std::unique_ptr<Source> open_npy(const fs::path& path, const Reading& reading);

}  // namespace trainer
