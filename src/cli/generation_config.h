#pragma once

#include "cli/commands.h"
#include "generate/generator.h"

namespace trainer {

// How to sample: by the command's options, and where those are silent by the generation_config.json of the first of
// the folders that has one. It leaves the stop tokens to the tokenizer, and notes the settings that are not applied.
Generator::Options choose_sampling(const SampleArguments& arguments, const std::vector<fs::path>& folders);

}  // namespace trainer
