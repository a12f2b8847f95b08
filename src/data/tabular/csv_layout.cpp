#include "data/tabular/csv_layout.h"

#include <algorithm>

#include "base/error.h"
#include "data/tabular/number_text.h"

namespace trainer {
namespace {

bool is_number(std::string_view cell) { return parse_finite(cell) || parse_finite(cell, ','); }
bool is_meant_as_number(std::string_view cell) { return is_number(cell) || is_missing_number(cell); }

// As 1,234 and -12.345 might, but not 0.123.
bool may_group_thousands(std::string_view number, char mark) {
  if (number.starts_with('-') || number.starts_with('+')) number.remove_prefix(1);
  const size_t at = number.find(mark);
  return at >= 1 && at <= 3 && number[0] != '0' && number.size() == at + 4 &&
         number.find_first_of("eE") == std::string_view::npos;
}

// A title is a cell of text alone in its row, above a table of several columns.
void skip_titles(CsvReader& reader, std::vector<std::string>& notes) {
  const auto is_alone = [](const CsvReader& row) {
    return std::ranges::count_if(row.cells(), [](std::string_view cell) { return !cell.empty(); }) == 1 &&
           !is_meant_as_number(row.cells().back());
  };
  CsvReader below = reader;
  while (is_alone(below) && below.next()) {
  }
  // A header may name only one column.
  if (below.line() == reader.line() || below.cells().size() <= reader.cells().size()) return;
  notes.push_back(fmt::format("skipped the title above line {}", below.line()));
  reader = below;
}

bool is_header(const CsvReader& row) {
  size_t counting = 0;
  for (const std::string_view cell : row.cells()) {
    if (!is_meant_as_number(cell)) continue;
    if (cell != std::to_string(counting++)) return false;
  }
  // So pandas names columns that have no names.
  if (counting >= 3) {
    throw InputError("line {} counts 0, 1, 2, so it may be a header or an example; set data.header", row.line());
  }
  return counting == 0;
}

}  // namespace

std::vector<DataColumn> find_csv_columns(CsvReader& reader, std::optional<bool> has_header,
                                         std::vector<std::string>& notes) {
  if (!reader.next()) throw InputError("it is empty");
  skip_titles(reader, notes);
  const bool is_named = has_header ? *has_header : is_header(reader);
  CsvReader second = reader;
  if (!second.next() && is_named) throw InputError("it has a header, and no example");
  std::vector<DataColumn> columns;
  for (size_t i = 0; i < reader.cells().size(); ++i) {
    if (!reader.cell(i).empty() || !second.cell(i).empty())
      columns.push_back({i, std::string(is_named ? reader.cell(i) : "")});
  }
  if (is_named) reader = second;
  return columns;
}

char find_decimal_mark(CsvReader reader, const std::vector<DataColumn>& columns) {
  std::string doubt;
  char doubtful_mark = '.';
  std::set<size_t> with_doubtful, with_whole;  // columns
  do {
    for (const DataColumn& column : columns) {
      const std::string_view cell = reader.cell(column.index);
      const auto mark = std::ranges::find_if(cell, [](char c) { return c == '.' || c == ','; });
      if (mark == cell.end()) {
        if (cell.size() == 3 && reader.separator() == ';') with_whole.insert(column.index);
        continue;
      }
      if (!parse_finite(cell, *mark)) continue;
      if (!may_group_thousands(cell, *mark)) return *mark;
      with_doubtful.insert(column.index);
      if (!doubt.empty()) continue;
      doubt = fmt::format("line {}, {}: {}", reader.line(), column.describe(), cell);
      doubtful_mark = *mark;
    }
  } while (reader.next());
  // Spreadsheets separate with semicolons where the comma is the decimal mark. But 987 beside 1,234 looks like
  // thousands.
  const bool is_usual = doubtful_mark == (reader.separator() == ';' ? ',' : '.');
  const bool is_mixed = std::ranges::any_of(with_doubtful, [&](size_t column) { return with_whole.contains(column); });
  if (doubt.empty() || (is_usual && !is_mixed)) return doubtful_mark;
  throw InputError("{} may have decimals or thousands; save numbers with decimal points and ungrouped, between commas",
                   doubt);
}

bool is_missing_number(std::string_view cell) {
  // By letter case too: "Na" is a fine name for a column.
  constexpr std::string_view kWords[] = {"?",    "-",    "NA",  "N/A",  "n/a", "#N/A", "NaN",     "nan",
                                         "NULL", "null", "inf", "-inf", "Inf", "-Inf", "#DIV/0!", "#VALUE!"};
  return std::ranges::count(kWords, cell) > 0;
}

}  // namespace trainer
