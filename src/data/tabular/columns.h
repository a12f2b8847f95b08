// Which columns of a CSV file or an MDS data set are inputs, and which are the label.
#pragma once

#include <span>

#include "data/options.h"

namespace trainer {

struct DataColumn {
  size_t index = 0;
  std::string name = {};  // may be empty

  // column 3 ("width")
  std::string describe() const;
};

struct ColumnRoles;

// What decides the roles, beyond the options.
struct ColumnRules {
  int64_t inputs = 0;                  // that the model takes
  int64_t label_columns = 0;           // that a guess takes
  std::span<const ColumnRoles> known;  // of the model's own training data, and of the files before this one
  bool needs_labels = true;
};

struct ColumnRoles {
  // Columns have the roles that they have in a known table of the same kind: by name, or without names by place if
  // it is as wide. Else the label is what the options name, the column called "label", or, if no such table is known,
  // the last. Errors name no file.
  ColumnRoles(const std::vector<DataColumn>& columns, const ExampleOptions& options, const ColumnRules& rules,
              std::vector<std::string>& notes);
  ColumnRoles() = default;

  bool has_names() const { return !names().empty(); }
  // Of the inputs, and then the labels.
  std::vector<std::string> names() const;
  // To follow an error about the number of inputs.
  std::string advice() const;

  std::vector<DataColumn> inputs;
  std::vector<DataColumn> labels;  // none for an autoencoder
  size_t width = 0;                // of the whole table, with the columns that are ignored

 private:
  void take_inputs_alone(const std::vector<DataColumn>& columns, const ExampleOptions& options,
                         const ColumnRules& rules);
  void guess_labels(int64_t count, std::vector<std::string>& notes);
};

}  // namespace trainer
