#include "data/tabular/columns.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "data/tabular/labels.h"

namespace trainer {
namespace {

using Columns = std::vector<DataColumn>;

std::vector<std::string> names_of(const Columns& columns) {
  std::vector<std::string> names;
  for (const DataColumn& column : columns) {
    if (!column.name.empty()) names.push_back(column.name);
  }
  return names;
}

std::string describe(const Columns& columns) {
  if (columns.size() == 1) return columns.front().describe();
  return fmt::format("{} to {}", columns.front().describe(), columns.back().describe());
}

// Letter case counts only where it tells columns apart.
Columns called(const std::string& name, const Columns& columns) {
  Columns exact, alike;
  for (const DataColumn& column : columns) {
    if (lower_case(column.name) == lower_case(name)) (column.name == name ? exact : alike).push_back(column);
  }
  return exact.empty() ? alike : exact;
}

size_t index_of(const ColumnKey& key, const Columns& columns) {
  if (const auto* number = std::get_if<int64_t>(&key)) return *number - 1;
  const auto& name = std::get<std::string>(key);
  const Columns found = called(name, columns);
  if (found.size() == 1) return found.front().index;
  if (found.size() > 1) throw InputError("{} columns are called {}; give a number", found.size(), quote(name));
  const std::vector<std::string> names = names_of(columns);
  if (names.empty()) throw InputError("without a header, there is no column {}; give a number", quote(name));
  const auto nearest = nearest_word(name, names);
  throw InputError("there is no column {}; {}", quote(name),
                   nearest ? fmt::format("did you mean {}?", quote(*nearest)) : "there are " + some_of(names));
}

// Takes the columns that `keys` mean among `all` out of `left`.
Columns take(const std::vector<ColumnKey>& keys, const Columns& all, Columns& left) {
  Columns taken;
  for (const ColumnKey& key : keys) {
    const size_t index = index_of(key, all);
    const auto found = std::ranges::find(left, index, &DataColumn::index);
    if (found == left.end()) {
      const bool exists = std::ranges::count(all, index, &DataColumn::index) > 0;
      throw InputError("column {} {}", index + 1, exists ? "is named twice in the config" : "is not there, or empty");
    }
    taken.push_back(*found);
    left.erase(found);
  }
  return taken;
}

bool are_all_there(const Columns& wanted, const Columns& columns) {
  return std::ranges::all_of(wanted, [&](const DataColumn& column) {
    return std::ranges::count(columns, column.index, &DataColumn::index) > 0;
  });
}

std::vector<ColumnKey> keys_of(const Columns& columns, bool by_name) {
  std::vector<ColumnKey> keys;
  for (const DataColumn& column : columns)
    keys.push_back(by_name ? ColumnKey(column.name) : ColumnKey(static_cast<int64_t>(column.index) + 1));
  return keys;
}

// An array in one column is not to be compared with many columns of numbers.
const ColumnRoles* table_like(const Columns& columns, size_t width, const ColumnRules& rules) {
  const bool is_named = !names_of(columns).empty();
  const auto fits = [&](const ColumnRoles& known) { return is_named ? known.has_names() : known.width == width; };
  const ColumnRoles* found = nullptr;
  for (const ColumnRoles& known : rules.known) {
    const size_t used = known.inputs.size() + known.labels.size();
    const bool is_alike = std::ssize(known.inputs) == rules.inputs ? columns.size() >= used : columns.size() == used;
    if (is_alike && used > 0 && (found == nullptr || (!fits(*found) && fits(known)))) found = &known;
  }
  return found;
}

// Where a column is called as labels often are, the last is too wild a guess.
void refuse_unlikely_guess(const Columns& inputs) {
  for (const char* name : {"labels", "target", "class"}) {
    if (const Columns found = called(name, inputs); !found.empty()) {
      throw InputError("the label may be {} or the last; name it in data.label_column", found.front().describe());
    }
  }
}

// A table that is laid out otherwise than the known one may have its label anywhere.
void refuse_guess_beside(const ColumnRoles* known, size_t width) {
  if (known == nullptr || known->labels.empty()) return;
  throw InputError(
      "its {} columns cannot be matched by place with the {} that the model is trained on; give both tables a header, "
      "or set data.label_column and data.ignore_columns",
      width, known->width);
}

}  // namespace

std::string DataColumn::describe() const {
  return fmt::format("column {}{}", index + 1, name.empty() ? "" : fmt::format(" ({})", quote(name)));
}

ColumnRoles::ColumnRoles(const Columns& columns, const ExampleOptions& options, const ColumnRules& rules,
                         std::vector<std::string>& notes)
    : inputs(columns), width(columns.size()) {
  at_place("data.ignore_columns", [&] { take(options.ignored_columns, columns, inputs); });
  if (!rules.needs_labels) {
    take_inputs_alone(columns, options, rules);
    return;
  }
  const ColumnRoles* known = table_like(inputs, width, rules);
  const bool by_name = known != nullptr && known->has_names() && has_names();
  std::vector<ColumnKey> keys = options.label_columns;
  const bool by_place = known != nullptr && !by_name && known->width == width && keys.empty() &&
                        called("label", inputs).empty() && are_all_there(known->inputs, inputs) &&
                        are_all_there(known->labels, inputs);
  const auto take_as_known = [&](const Columns& wanted, Columns& from) {
    return at_place("it must have the columns that the model is trained on",
                    [&] { return take(keys_of(wanted, by_name), columns, from); });
  };

  const bool has_known_label = by_name && !known->labels.empty() && !called(known->labels.front().name, inputs).empty();
  if (keys.empty() && !has_known_label && !called("label", inputs).empty()) keys.emplace_back("label");
  labels = at_place("data.label_column", [&] { return take(keys, columns, inputs); });
  if (labels.empty() && (by_name || by_place)) labels = take_as_known(known->labels, inputs);
  if (options.autoencode) {
    labels.clear();
  } else if (labels.empty()) {
    refuse_guess_beside(known, width);
    guess_labels(rules.label_columns, notes);
  }
  if (by_place || (by_name && names_of(inputs) != names_of(known->inputs))) {
    Columns left = inputs;
    inputs = take_as_known(known->inputs, left);
  }
}

// The label's column may be there or not, and is not read.
void ColumnRoles::take_inputs_alone(const Columns& columns, const ExampleOptions& options, const ColumnRules& rules) {
  at_place("data.label_column", [&] { take(options.label_columns, columns, inputs); });
  const ColumnRoles* known = rules.known.empty() ? nullptr : &rules.known.front();
  const bool is_comparable = known != nullptr && !known->inputs.empty() &&
                             (std::ssize(known->inputs) == rules.inputs || std::ssize(columns) < rules.inputs);
  if (!is_comparable) {
    if (std::ssize(inputs) != rules.inputs && !called("label", inputs).empty()) take({"label"}, columns, inputs);
    return;
  }
  Columns left = inputs;
  if (has_names() && names_of(known->inputs).size() == known->inputs.size()) {
    inputs = at_place("it must have the columns that the model is trained on",
                      [&] { return take(keys_of(known->inputs, /*by_name=*/true), columns, left); });
    return;
  }
  // By place, among the inputs alone, or in a table that is as the known one but perhaps for its labels.
  const bool has_only_inputs = left.size() == known->inputs.size();
  if (!has_only_inputs && width != known->width && width + known->labels.size() != known->width) return;
  std::vector<ColumnKey> keys;
  for (const DataColumn& input : known->inputs) {
    const auto before = [&](const Columns& others) {
      return std::ranges::count_if(others, [&](const DataColumn& other) { return other.index < input.index; });
    };
    const size_t index = has_only_inputs ? left[before(known->inputs)].index
                                         : input.index - (width == known->width ? 0 : before(known->labels));
    keys.emplace_back(static_cast<int64_t>(index) + 1);
  }
  inputs = take(keys, columns, left);
}

void ColumnRoles::guess_labels(int64_t count, std::vector<std::string>& notes) {
  if (std::ssize(inputs) <= count) {
    throw InputError("it has {}: too few for inputs and a label", counted(std::ssize(inputs), "column"));
  }
  labels.assign(inputs.end() - count, inputs.end());
  inputs.resize(inputs.size() - count);
  refuse_unlikely_guess(inputs);
  const std::string note =
      fmt::format("the label is taken from {}; data.label_column can name another", describe(labels));
  if (std::ranges::count(notes, note) == 0) notes.push_back(note);
}

std::vector<std::string> ColumnRoles::names() const {
  Columns all = inputs;
  all.insert(all.end(), labels.begin(), labels.end());
  return names_of(all);
}

std::string ColumnRoles::advice() const {
  if (inputs.empty()) return "";
  return fmt::format("; they come from {}, and data.label_column and data.ignore_columns take columns out",
                     describe(inputs));
}

}  // namespace trainer
