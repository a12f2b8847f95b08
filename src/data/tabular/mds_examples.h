#pragma once

#include "data/tabular/example_source.h"

namespace trainer {

class MdsReader;

// An MDS data set, not empty, whose columns are arrays and scalars. They are read from its shards as they are needed.
std::unique_ptr<ExampleSource> open_mds_examples(std::shared_ptr<const MdsReader> mds, const ExampleRules& rules,
                                                 std::span<const ColumnRoles> known, std::vector<std::string>& notes);

}  // namespace trainer
