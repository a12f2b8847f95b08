// The `optimizer` and `polyak` sections of the config.
#pragma once

#include <functional>

#include "base/options.h"
#include "kernels/operations.h"

namespace trainer {

// An optimizer that treats each element alone.
struct Method {
  std::vector<std::string> moments;  // PyTorch's names for its state, at most two
  // Fills in the rule and its constants for the `count`-th change of the weights, from 1.
  std::function<void(Update& update, int64_t count)> configure;
};

struct OptimizerOptions {
  Method method;
  double lr = 0;
  double weight_decay = 0;
  std::optional<double> clip_norm;
  bool skip_non_finite = false;
};

OptimizerOptions read_optimizer_options(Section optimizer);

struct PolyakOptions {
  double decay = 0;
  int64_t loss_every = 0;
};

PolyakOptions read_polyak_options(Section polyak);

}  // namespace trainer
