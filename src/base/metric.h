// Numbers by name.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace trainer {

// A field of a record. Without a value it is null.
struct Metric {
  std::string name;
  std::optional<double> value;
};

using Metrics = std::vector<Metric>;

// What the parts of a run remember between steps, the same on every rank. Checkpoints keep it.
// A key is "OWNER.NAME", and a value is finite.
using Notebook = std::map<std::string, double>;

}  // namespace trainer
