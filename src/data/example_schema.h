// What an MLP's inputs and outputs mean. Its checkpoint keeps this, and every later use of the model is held to it.
#pragma once

#include "data/columns.h"

namespace trainer {

// What the inputs of a file are like, where `data.divide_by` does not decide their scale.
enum class InputType : uint8_t {
  kFractions,  // from -1 to 1, as bytes are once they are divided
  kNumbers,
  kBytes,  // divided by 255
};

struct ExampleSchema {
  static constexpr const char* kKey = "data";  // in config.json

  // Nothing if that model's config.json has none.
  static std::optional<ExampleSchema> of_model(const fs::path& folder);
  Json to_json() const;

  double divisor() const { return divide_by.value_or(input_type == InputType::kBytes ? 255 : 1); }
  // How another differs from this one, each with the key of the config that decides it.
  std::vector<std::pair<std::string, std::string>> differences(const ExampleSchema& other) const;

  ColumnRoles columns;  // none for arrays
  std::vector<std::string> classes;
  std::optional<double> divide_by;
  InputType input_type = InputType::kFractions;
};

}  // namespace trainer
