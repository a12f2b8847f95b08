#pragma once

#include "kernels/backend.h"
#include "model/architecture.h"

namespace trainer {

struct Misfit {
  std::string key;  // of a new model's config
  std::string why;
};

// What keeps a device's kernels from running the model, if anything does.
std::optional<Misfit> find_misfit(const Architecture& model, const DeviceInfo& device);

}  // namespace trainer
