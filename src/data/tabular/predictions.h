// An MLP's outputs as rows of CSV.
#pragma once

#include "data/tabular/example_schema.h"
#include "kernels/objectives.h"

namespace trainer {

class PredictionTable {
 public:
  PredictionTable(ExampleSchema schema, Likelihood likelihood, int64_t outputs);

  // Each ends in a line feed.
  std::string header() const;
  std::string row(std::span<const float> outputs) const;

 private:
  enum class Form : uint8_t { kNumbers, kOneClass, kSeveralClasses };

  std::vector<double> values_of(std::span<const float> outputs) const;

  ExampleSchema schema_;
  Likelihood likelihood_;
  Form form_;
  std::vector<std::string> names_;  // of the classes, or else of the outputs
};

}  // namespace trainer
