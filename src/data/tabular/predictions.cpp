#include "data/tabular/predictions.h"

#include <csv.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/text.h"
#include "data/tabular/number_text.h"

namespace trainer {
namespace {

constexpr std::string_view kPrediction = "prediction";

bool opens_formula(std::string_view text) {
  constexpr std::string_view kSigns[] = {"=", "+", "-", "@", "＝", "＋", "－", "＠"};
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\r\n\"")));
  return std::ranges::any_of(kSigns, [&](std::string_view sign) { return text.starts_with(sign); });
}

// A spreadsheet runs what looks like a formula, quoted or not, unless an apostrophe comes first. One that expects
// another separator begins a cell after that, or after a line's end, even within our quotes.
std::string cell_of(std::string_view name) {
  if (parse_finite(name)) return std::string(name);
  std::string text;
  for (size_t i = 0; i < name.size(); ++i) {
    const bool may_open_cell = i == 0 || std::string_view(";\t\r\n").find(name[i - 1]) != std::string_view::npos;
    if (may_open_cell && opens_formula(name.substr(i))) text += '\'';
    text += name[i];
  }
  if (text.find_first_of(",;\"\t\r\n") == std::string::npos) return text;
  std::string quoted(csv_write(nullptr, 0, text.data(), text.size()), '\0');
  csv_write(quoted.data(), quoted.size(), text.data(), text.size());
  return quoted;
}

}  // namespace

PredictionTable::PredictionTable(ExampleSchema schema, Likelihood likelihood, int64_t outputs)
    : schema_(std::move(schema)), likelihood_(likelihood), form_(Form::kOneClass), names_(schema_.classes) {
  const std::vector<DataColumn>& columns = schema_.is_autoencoder ? schema_.columns.inputs : schema_.columns.labels;
  const bool has_column_each = names_.empty() && outputs > 1 && std::ssize(columns) == outputs;
  if (schema_.is_autoencoder || (likelihood == Likelihood::kGaussian && names_.empty())) {
    form_ = Form::kNumbers;
  } else if (likelihood != Likelihood::kSoftmax && has_column_each) {
    form_ = Form::kSeveralClasses;
  }
  const int64_t count = form_ == Form::kOneClass ? std::max<int64_t>(2, outputs) : outputs;
  for (int64_t i = std::ssize(names_); i < count; ++i)
    names_.push_back(has_column_each && !columns[i].name.empty() ? columns[i].name : std::to_string(i));
}

std::string PredictionTable::header() const {
  std::vector<std::string> cells;
  if (form_ != Form::kNumbers || names_.size() == 1) cells.emplace_back(kPrediction);
  for (const std::string& name : names_) {
    if (form_ == Form::kNumbers && names_.size() > 1) cells.push_back(cell_of(fmt::format("{}_{}", kPrediction, name)));
    if (form_ != Form::kNumbers && likelihood_ != Likelihood::kGaussian)
      cells.push_back(cell_of(name == kPrediction ? name + ".1" : name));
  }
  return joined(cells, ",") + "\n";
}

// One for each of the names.
std::vector<double> PredictionTable::values_of(std::span<const float> outputs) const {
  std::vector<double> values(outputs.begin(), outputs.end());
  if (likelihood_ == Likelihood::kSoftmax) {
    const double largest = std::ranges::max(values);
    for (double& value : values) value = std::exp(value - largest);
    const double sum = std::accumulate(values.begin(), values.end(), 0.0);
    for (double& value : values) value /= sum;
  } else if (likelihood_ != Likelihood::kGaussian) {
    for (double& value : values) value = 1 / (1 + std::exp(-value));
  } else if (schema_.is_autoencoder && schema_.standardization) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = schema_.standardization->undo(i, values[i]);
  }
  if (values.size() < names_.size()) values.insert(values.begin(), 1 - values.front());
  return values;
}

std::string PredictionTable::row(std::span<const float> outputs) const {
  const std::vector<double> values = values_of(outputs);
  // As floats, they have no more digits than the model computes.
  const std::string numbers = fmt::format("{}", fmt::join(std::vector<float>(values.begin(), values.end()), ","));
  if (form_ == Form::kNumbers) return numbers + "\n";
  std::vector<std::string> chosen;
  if (form_ == Form::kOneClass) {
    // Large outputs that differ may have the same sigmoid.
    const auto best = outputs.size() == 1 ? std::ranges::max_element(values) - values.begin()
                                          : std::ranges::max_element(outputs) - outputs.begin();
    chosen.push_back(names_[best]);
  }
  for (size_t i = 0; form_ == Form::kSeveralClasses && i < values.size(); ++i) {
    if (values[i] > 0.5) chosen.push_back(names_[i]);
  }
  return cell_of(joined(chosen, " ")) + (likelihood_ == Likelihood::kGaussian ? "" : "," + numbers) + "\n";
}

}  // namespace trainer
