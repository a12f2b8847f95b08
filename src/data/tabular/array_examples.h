#pragma once

#include "data/tabular/example_source.h"

namespace trainer {

// An IDX or .npy file of inputs, and another with a row for each of their labels.
std::unique_ptr<ExampleSource> open_array_examples(const fs::path& inputs, const std::optional<fs::path>& labels,
                                                   const ExampleRules& rules);

}  // namespace trainer
