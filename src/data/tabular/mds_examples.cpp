// Examples in an MDS data set.
#include <algorithm>

#include "base/error.h"
#include "data/formats/mds_source.h"
#include "data/tabular/columns.h"
#include "data/tabular/example_source.h"
#include "data/tabular/number_text.h"

namespace trainer {
namespace {

MdsValue value_in(const MdsSample& sample, const DataColumn& column) {
  std::optional<MdsValue> value = sample.column(column.name);
  if (!value) throw InputError("it has no column \"{}\", as the first sample has", column.name);
  return *value;
}

// The encodings "str_int", "str_float" and "str_decimal".
bool is_number_as_text(const MdsValue& value) { return value.encoding.starts_with("str_"); }

bool is_bytes(const MdsValue& value) { return !is_number_as_text(value) && value.numbers().type->is_byte(); }

std::vector<double> reals_in(const MdsValue& value) {
  if (!is_number_as_text(value)) return value.numbers().reals();
  if (const auto number = parse_finite(value.bytes)) return {*number};
  throw InputError("the column \"{}\" is not a finite number", value.name);
}

class MdsExamples final : public MdsSource<ExampleSource> {
 public:
  MdsExamples(std::shared_ptr<const MdsReader> mds, const ExampleRules& rules, std::span<const ColumnRoles> known,
              std::vector<std::string>& notes)
      : MdsSource(std::move(mds), rules) {
    std::vector<DataColumn> columns;
    for (const std::string& name : reader().column_names()) columns.push_back({columns.size(), name});
    at_place(place(0), [&] {
      roles_ = ColumnRoles(columns, rules.options,
                           {rules.shape.inputs, /*label_columns=*/1, known, !rules.is_for_predicting}, notes);
      first_inputs_ = inputs(0);
    });
  }

  ColumnRoles columns() const override { return roles_; }

 private:
  std::vector<float> inputs(int64_t index) const override {
    const MdsSample sample = reader().read(index);
    std::vector<float> inputs;
    inputs.reserve(rules().shape.inputs);
    for (const DataColumn& column : roles_.inputs) {
      const MdsValue value = value_in(sample, column);
      rules().add_inputs(reals_in(value), is_bytes(value), inputs);
    }
    if (std::ssize(inputs) != rules().shape.inputs) rules().require_inputs(std::ssize(inputs), roles_.advice());
    return inputs;
  }

  Label label(int64_t index) const override {
    const MdsSample sample = reader().read(index);
    std::vector<double> numbers;
    for (const DataColumn& column : roles_.labels) {
      const MdsValue value = value_in(sample, column);
      if (value.encoding == "str" && roles_.labels.size() == 1) return label_of_text(value.bytes);
      const std::vector<double> part = reals_in(value);
      numbers.insert(numbers.end(), part.begin(), part.end());
    }
    return numbers;
  }

  bool has_bytes() const override {
    return std::ranges::any_of(roles_.inputs,
                               [&](const DataColumn& column) { return is_bytes(value_in(reader().read(0), column)); });
  }

  std::string place(int64_t index) const override { return reader().read(index).place(); }
  // The first shard that has any.
  int64_t at_hand() const override { return *std::ranges::upper_bound(reader().shard_starts(), 0); }

  // An index without hashes is the same for all data sets of one shape.
  void identify_values(Hasher& hasher) const override {
    reader().identify(hasher);
    hasher.add(raw_bytes(first_inputs_));
  }

  ColumnRoles roles_;
  std::vector<float> first_inputs_;
};

}  // namespace

std::unique_ptr<ExampleSource> open_mds_examples(std::shared_ptr<const MdsReader> mds, const ExampleRules& rules,
                                                 std::span<const ColumnRoles> known, std::vector<std::string>& notes) {
  return std::make_unique<MdsExamples>(std::move(mds), rules, known, notes);
}

}  // namespace trainer
