// Some of a data set's rows, chosen by number. The memory that this takes follows the numbers that are listed.
#pragma once

#include "data/dataset.h"

namespace trainer {

// In the order given, unless the rows come in shards, which are read one after another.
Dataset only_rows(const Dataset& rows, std::vector<int64_t> listed);
// In their own order.
Dataset without_rows(const Dataset& rows, std::vector<int64_t> listed);

}  // namespace trainer
