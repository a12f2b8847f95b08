// What an MLP's inputs and outputs mean. Its checkpoint keeps this, and every later use of the model is held to it.
#pragma once

#include "data/tabular/columns.h"
#include "data/tabular/standardization.h"

namespace trainer {

// What the inputs of a file are like, before they are divided.
enum class InputType : uint8_t {
  kFractions,  // from -1 to 1, as bytes are once they are divided
  kNumbers,
  kBytes,  // divided by 255, unless `data.divide_by` is set
};

struct ExampleSchema {
  static constexpr const char* kKey = "data";  // in config.json

  // Nothing if that model's config.json has none.
  static std::optional<ExampleSchema> of_model(const fs::path& folder);
  Json to_json() const;

  double divisor() const { return divide_by.value_or(input_type == InputType::kBytes ? 255 : 1); }
  // How another differs from this one, each with the key of the config that decides it.
  std::vector<std::pair<std::string, std::string>> differences(const ExampleSchema& other) const;

  ColumnRoles columns = {};  // none for arrays
  std::vector<std::string> classes;
  std::optional<double> divide_by = {};
  InputType input_type = InputType::kFractions;
  float largest_input = 0;                              // in magnitude, once it is divided
  std::optional<Standardization> standardization = {};  // of the divided inputs
  std::string objective = {};                           // its type; empty if the model does not say
  bool is_autoencoder = false;
};

}  // namespace trainer
