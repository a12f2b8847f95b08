// Some of a data set's rows, chosen by number. The memory that this takes follows the numbers that are listed.
#pragma once

#include "data/dataset.h"

namespace trainer {

// Keeps the listed rows, in the order given. Rows that come in shards are sorted, so that each shard is read once.
Dataset only_rows(const Dataset& rows, std::vector<int64_t> listed);
// Keeps all other rows, in their own order.
Dataset without_rows(const Dataset& rows, std::vector<int64_t> listed);

}  // namespace trainer
