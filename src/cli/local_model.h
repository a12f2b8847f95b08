// For the commands that run a model in one process, without a config.
#pragma once

#include "model/model_instance.h"

namespace trainer {

// The folder of a model, an adapter, a run's latest checkpoint or a name on the hub.
fs::path find_local_model(const std::string& given);
// `device` is "auto", "cpu" or "cuda".
std::unique_ptr<Backend> open_device(const std::string& device);
// Throws InputError for values that are not finite, which would otherwise only show as nonsense.
void load_finite_weights(ModelInstance& model, const ParameterSource& files, const fs::path& folder);

}  // namespace trainer
