#pragma once

#include "data/tabular/example_source.h"

namespace trainer {

// A table with an example in each row. All of it is read at once, and held as float32.
std::unique_ptr<ExampleSource> open_csv_examples(const fs::path& path, const ExampleRules& rules,
                                                 std::span<const ColumnRoles> known, std::vector<std::string>& notes);

}  // namespace trainer
