// Hugging Face's config.json, as transformers 4 and 5 write it.
#pragma once

#include "base/json.h"
#include "model/architecture.h"

namespace trainer {

// A setting that affects the result is honoured or refused. Errors begin with `origin`.
Architecture parse_hf_config(const Json& config, const std::string& origin);

}  // namespace trainer
