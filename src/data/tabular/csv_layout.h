// What a table does not say about itself: which rows are examples, and how it writes numbers. Errors name no file.
#pragma once

#include <set>

#include "data/formats/csv.h"
#include "data/tabular/columns.h"

namespace trainer {

// Moves a new reader past any title and header, to the first example. Columns with nothing in them are left out.
std::vector<DataColumn> find_csv_columns(CsvReader& reader, std::optional<bool> has_header,
                                         std::vector<std::string>& notes);

// Returns a point or a comma, judging by the cells of these columns from the reader's row on.
char find_decimal_mark(CsvReader reader, const std::vector<DataColumn>& columns);

// Whether a cell is one of the words that stand for a number that is missing or not finite.
bool is_missing_number(std::string_view cell);

// The lines, from the reader's row on, that sum up other rows and so are no examples: totals, subtotals and averages.
// Such a row is known by its name together with its numbers in these columns, or at the end by either alone.
std::set<int64_t> find_totals(CsvReader reader, const std::vector<DataColumn>& columns, char decimal_mark);

}  // namespace trainer
