// Finds the rows of a table that sum up others.
#include <algorithm>
#include <cctype>
#include <cmath>

#include "base/text.h"
#include "data/tabular/csv_layout.h"
#include "data/tabular/number_text.h"

namespace trainer {
namespace {

enum class Name : uint8_t { kNone, kAverage, kStatistic, kPartialTotal, kTotal };

// With the word that makes it so.
std::pair<Name, std::string> name_of(const CsvReader& row) {
  constexpr std::string_view kTotals[] = {"total", "totals", "grand total", "subtotal", "sum",
                                          "summe", "gesamt", "totale",      "totaal"};
  constexpr std::string_view kAverages[] = {"average", "avg", "mean"};
  constexpr std::string_view kStatistics[] = {"median", "min", "minimum", "max", "maximum", "count", "std", "stdev"};
  for (std::string_view cell : row.cells()) {
    if (cell.empty() || std::isalpha(static_cast<unsigned char>(cell.front())) == 0) continue;
    const std::string text = lower_case(cell.substr(0, cell.size() - (cell.ends_with(':') ? 1 : 0)));
    if (std::ranges::count(kTotals, text) > 0) return {Name::kTotal, text};
    if (std::ranges::count(kAverages, text) > 0) return {Name::kAverage, text};
    if (std::ranges::count(kStatistics, text) > 0) return {Name::kStatistic, text};
    if (text.ends_with(" total") || text.starts_with("total ")) return {Name::kPartialTotal, text};
  }
  return {Name::kNone, ""};
}

// Whether the rows from `next` on, below one with `word`, are a few that are named as summaries. A name that comes
// twice is that of a class.
bool only_summaries_follow(const CsvReader& next, const std::string& word) {
  constexpr size_t kMostAtFoot = 10;
  if (name_of(next).first == Name::kNone) return false;
  std::set<std::string> words{"", word};
  for (CsvReader row = next; words.size() <= kMostAtFoot && words.insert(name_of(row).second).second;) {
    if (!row.next()) return true;
  }
  return false;
}

// A few columns of a table, added up over some of its rows.
class Sums {
 public:
  Sums(std::vector<size_t> columns, char decimal_mark)
      : columns_(std::move(columns)), decimal_mark_(decimal_mark), sums_(columns_.size()), terms_(columns_.size()) {}

  int64_t rows() const { return rows_; }

  void add(const CsvReader& row) {
    ++rows_;
    for (size_t i = 0; i < columns_.size(); ++i) {
      const double value = parse_finite(row.cell(columns_[i]), decimal_mark_).value_or(0);
      sums_[i] += value;
      terms_[i] += value != 0 ? 1 : 0;
    }
  }

  // The share of a row's numbers that are these sums over `divisor`, as far as their digits go; a whole number may be
  // off by `whole_rounding`. It is 0 unless one of them has two terms.
  double share_matched(const CsvReader& row, double divisor = 1, double whole_rounding = 0) const {
    int numbers = 0, matched = 0;
    bool is_telling = false;
    for (size_t i = 0; i < columns_.size(); ++i) {
      const std::string_view cell = row.cell(columns_[i]);
      const std::optional<double> value = parse_finite(cell, decimal_mark_);
      if (!value) continue;
      ++numbers;
      const size_t mark = cell.find(decimal_mark_);
      const double rounding = mark == std::string_view::npos
                                  ? whole_rounding
                                  : std::pow(10.0, -static_cast<double>(cell.size() - mark - 1)) / 2;
      if (std::abs(*value - sums_[i] / divisor) > rounding + 1e-9 * std::abs(*value)) continue;
      ++matched;
      is_telling |= terms_[i] >= 2 && *value != 0;
    }
    return is_telling ? static_cast<double>(matched) / numbers : 0;
  }

 private:
  std::vector<size_t> columns_;
  char decimal_mark_;
  std::vector<double> sums_;
  std::vector<int64_t> terms_;  // that are not zero
  int64_t rows_ = 0;
};

// `group` has the rows since the last summary.
bool is_what_its_name_says(const CsvReader& row, Name name, bool is_at_foot, const Sums& all, const Sums& group) {
  if (name == Name::kStatistic) return false;
  // Within a table, whole numbers are too often near the average by chance.
  if (name == Name::kAverage) return all.share_matched(row, static_cast<double>(all.rows()), is_at_foot ? 0.5 : 0) == 1;
  return std::max(all.share_matched(row), group.share_matched(row)) >= 0.5 || (name == Name::kTotal && is_at_foot);
}

}  // namespace

std::set<int64_t> find_totals(CsvReader reader, const std::vector<DataColumn>& columns, char decimal_mark) {
  // The first and the last few tell, and a wide table is not parsed twice.
  constexpr size_t kAtEachEnd = 8;
  constexpr int64_t kFewestWithoutName = 4;  // 1, 2, 3, 6 may well be examples
  std::vector<size_t> watched;
  for (size_t i = 0; i < columns.size(); ++i) {
    if (i < kAtEachEnd || i + kAtEachEnd >= columns.size()) watched.push_back(columns[i].index);
  }
  const Sums none(watched, decimal_mark);
  Sums all = none, group = none;
  std::set<int64_t> lines;
  std::set<Name> names_of_examples;  // a class may be called "average"
  std::optional<CsvReader> on_top;
  bool has_ended = false;  // the examples have, with the first summary at the foot

  for (bool is_last = false; !is_last;) {
    const CsvReader row = reader;
    is_last = !reader.next();
    const auto [name, word] = name_of(row);
    const bool is_named = name != Name::kNone && !names_of_examples.contains(name);
    if (is_named && name == Name::kTotal && all.rows() == 0 && !on_top) {
      on_top = row;
      continue;
    }
    const bool is_at_foot = is_last || only_summaries_follow(reader, word);
    has_ended = is_at_foot && (has_ended || (all.rows() >= kFewestWithoutName && all.share_matched(row) == 1));
    if (has_ended || (is_named && all.rows() > 0 && is_what_its_name_says(row, name, is_at_foot, all, group))) {
      has_ended = is_at_foot;
      lines.insert(row.line());
      group = none;
      continue;
    }
    names_of_examples.insert(name);
    all.add(row);
    group.add(row);
  }
  if (on_top && all.share_matched(*on_top) >= 0.5) lines.insert(on_top->line());
  return lines;
}

}  // namespace trainer
