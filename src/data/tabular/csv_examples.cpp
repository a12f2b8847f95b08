// Examples in a CSV file.
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/progress.h"
#include "data/formats/text_reader.h"
#include "data/tabular/csv_layout.h"
#include "data/tabular/example_source.h"
#include "data/tabular/number_text.h"
#include "storage/numbers.h"

namespace trainer {
namespace {

class CsvExamples final : public ExampleSource {
 public:
  CsvExamples(const fs::path& path, const ExampleRules& rules, std::span<const ColumnRoles> known,
              std::vector<std::string>& notes)
      : ExampleSource(rules), name_(path.string()) {
    TextReader reader(path, rules.encoding);
    reader.fill(SIZE_MAX);
    at_place(name_, [&] { read_table(reader.text(), known, notes); });
  }

  int64_t size() const override { return std::ssize(lines_); }
  ColumnRoles columns() const override { return roles_; }

  std::set<std::string> class_names() const override {
    std::set<std::string> names;
    for (const Label& label : labels_) {
      if (const auto* name = std::get_if<std::string>(&label)) names.insert(*name);
    }
    return names;
  }

 private:
  void read_table(std::string_view text, std::span<const ColumnRoles> known, std::vector<std::string>& notes) {
    if (text.find('\0') != std::string_view::npos) {
      throw InputError("it is a binary file; examples may be CSV, IDX or .npy, also as .gz or .zst; or MDS; {}",
                       kEncodingAdvice);
    }
    if (text.ends_with('\x1a')) text.remove_suffix(1);  // the end of a file, to DOS
    CsvReader reader(text);
    std::vector<std::string> remarks;
    const std::vector<DataColumn> columns = find_csv_columns(reader, rules().options.header, remarks);
    for (const DataColumn& column : columns) {
      is_column_.resize(column.index + 1);
      is_column_.back() = true;
    }
    roles_ = ColumnRoles(
        columns, rules().options,
        {rules().shape.inputs, rules().label_is_class() ? 1 : rules().shape.outputs, known, !rules().is_for_predicting},
        notes);
    rules().require_inputs(std::ssize(roles_.inputs), roles_.advice());
    std::vector<DataColumn> used = roles_.inputs;
    used.insert(used.end(), roles_.labels.begin(), roles_.labels.end());
    decimal_mark_ = find_decimal_mark(reader, used);
    const std::set<int64_t> totals = find_totals(reader, used, decimal_mark_);
    if (!totals.empty()) {
      remarks.push_back(fmt::format("skipped the totals in line {}", fmt::join(totals, ", line ")));
    }
    for (const std::string& remark : remarks) notes.push_back(fmt::format("{}: {}", name_, remark));

    ProgressReport progress("reading " + name_, std::ssize(text));
    do {
      if (!totals.contains(reader.line())) read_row(reader);
      progress.reach(static_cast<int64_t>(text.size() - reader.bytes_left()));
    } while (reader.next());
  }

  void read_row(const CsvReader& row) {
    for (size_t i = 0; i < row.cells().size(); ++i) {
      if (row.cell(i).empty() || (i < is_column_.size() && is_column_[i])) continue;
      refuse(row, {i}, fmt::format("{} is in a column that the first row does not have", quote(row.cell(i))));
    }
    for (const DataColumn& column : roles_.inputs) {
      const double value = number_in(row, column);
      at_place([&] { return place_of(row, column); },
               [&] {
                 rules().add_inputs({&value, 1}, /*are_bytes=*/false, inputs_);
               });
    }
    if (!roles_.labels.empty()) labels_.push_back(label_in(row));
    lines_.push_back(row.line());
  }

  Label label_in(const CsvReader& row) const {
    const DataColumn& first = roles_.labels.front();
    if (roles_.labels.size() == 1 && may_be_name(row.cell(first.index))) return class_name(row.cell(first.index));
    std::vector<double> numbers;
    numbers.reserve(roles_.labels.size());
    for (const DataColumn& column : roles_.labels) numbers.push_back(number_in(row, column));
    if (rules().options.classes.empty() && !labels_.empty() && std::holds_alternative<std::string>(labels_.front())) {
      refuse(row, first,
             fmt::format(
                 "the label is a number, and that of line {} a name; if both are classes, list them in data.classes",
                 lines_.front()));
    }
    return numbers;
  }

  // Unless the classes are listed, text among numbers is taken for a slip, and "NA" for a gap.
  bool may_be_name(std::string_view cell) const {
    if (!rules().label_is_class() || cell.empty() || parse_finite(cell, decimal_mark_)) return false;
    if (!rules().options.classes.empty()) return true;
    return !is_missing_number(cell) && (labels_.empty() || std::holds_alternative<std::string>(labels_.front()));
  }

  double number_in(const CsvReader& row, const DataColumn& column) const {
    const std::string_view cell = row.cell(column.index);
    if (const auto number = parse_finite(cell, decimal_mark_)) return *number;
    if (cell.empty()) refuse(row, column, "the cell is empty");
    std::string advice;
    if (cell.find_first_of(".,") != std::string_view::npos &&
        cell.find_first_not_of("+-0123456789.,' ") == std::string_view::npos) {
      advice = fmt::format("; this file's decimal mark is '{}', and thousands may not be grouped", decimal_mark_);
    } else if (lines_.empty() && roles_.names().empty()) {
      advice = "; if this line is a header, set data.header";
    } else if (lines_.empty() && !is_missing_number(cell)) {
      advice = "; data.label_column or data.ignore_columns can name this column";
    }
    refuse(row, column, fmt::format("{} is not a finite number{}", quote(row.cell(column.index)), advice));
  }

  static std::string place_of(const CsvReader& row, const DataColumn& column) {
    return fmt::format("line {}, {}", row.line(), column.describe());
  }

  [[noreturn]] static void refuse(const CsvReader& row, const DataColumn& column, std::string_view why) {
    throw InputError("{}: {}", place_of(row, column), why);
  }

  std::vector<float> inputs(int64_t index) const override {
    const int64_t width = rules().shape.inputs;
    return {inputs_.begin() + index * width, inputs_.begin() + (index + 1) * width};
  }

  Label label(int64_t index) const override { return labels_[index]; }

  // By now the fault is nearly always a label's.
  std::string place(int64_t index) const override {
    const std::string line = fmt::format("{}: line {}", name_, lines_[index]);
    return roles_.labels.empty() ? line : fmt::format("{}, {}", line, roles_.labels.front().describe());
  }

  void identify_values(Hasher& hasher) const override {
    hasher.add(raw_bytes(inputs_));
    for (const Label& label : labels_) {
      const auto* name = std::get_if<std::string>(&label);
      hasher.add(name != nullptr ? *name : raw_bytes(std::get<std::vector<double>>(label))).add("\n");
    }
  }

  std::string name_;
  std::vector<bool> is_column_;
  ColumnRoles roles_;
  char decimal_mark_ = '.';
  std::vector<float> inputs_;
  std::vector<Label> labels_;
  std::vector<int64_t> lines_;
};

}  // namespace

std::unique_ptr<ExampleSource> open_csv_examples(const fs::path& path, const ExampleRules& rules,
                                                 std::span<const ColumnRoles> known, std::vector<std::string>& notes) {
  return std::make_unique<CsvExamples>(path, rules, known, notes);
}

}  // namespace trainer
