// transformers 5 holds a block's experts as two tensors, `gate_up_proj` and `down_proj`. It saves them as the published
// files have them, a tensor for each module of each expert, unless it is told `save_original_format=False`.
#pragma once

#include "model/parameters.h"
#include "model/safetensors.h"

namespace trainer {

// Replaces any such tensor by its parts, under the names that the table has for them.
void unstack_experts(std::map<std::string, SavedTensor>& tensors, const ParameterTable& table);

}  // namespace trainer
