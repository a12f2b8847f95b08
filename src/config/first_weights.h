// The weights that a checkpoint's run started from, against which DPO scores the checkpoint.
#pragma once

#include "config/recipe.h"

namespace trainer {

// For the model that a recipe evaluates, whose own weights, or its adapter's base's, are `base`. A model that is no
// checkpoint is its own start. Throws InputError if the weights are gone or have changed.
ParameterSource weights_before_training(const Recipe& recipe, const ParameterSource& base);

}  // namespace trainer
