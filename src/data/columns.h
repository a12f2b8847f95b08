// Which columns of a CSV file or an MDS data set are inputs, and which are the label.
#pragma once

#include "data/options.h"

namespace trainer {

struct DataColumn {
  size_t index = 0;
  std::string name;  // may be empty

  // column 3 ("width")
  std::string describe() const;
};

struct ColumnRoles {
  // Unless the options name the label, it is the column called "label", and else the last `label_columns`. Errors name
  // no file.
  ColumnRoles(const std::vector<DataColumn>& columns, const ExampleOptions& options, int64_t label_columns,
              std::vector<std::string>& notes);
  ColumnRoles() = default;

  // Of the inputs, and then the labels.
  std::vector<std::string> names() const;
  // To follow an error about the number of inputs.
  std::string advice() const;

  std::vector<DataColumn> inputs;
  std::vector<DataColumn> labels;  // none for an autoencoder
};

}  // namespace trainer
