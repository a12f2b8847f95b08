#pragma once

#include <set>

#include "data/formats/csv.h"
#include "data/tabular/columns.h"

namespace trainer {

// The lines, from the reader's row on, that sum up other rows and so are no examples: totals, subtotals and averages.
// Such a row is known by its name together with its numbers in these columns, or at the end by either alone.
std::set<int64_t> find_totals(CsvReader reader, const std::vector<DataColumn>& columns, char decimal_mark);

}  // namespace trainer
