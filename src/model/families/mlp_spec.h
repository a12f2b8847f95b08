// What a multi-layer perceptron computes.
#pragma once

#include "base/options.h"
#include "kernels/operations.h"

namespace trainer {

struct MlpSpec {
  // Activations are padded with zeros to whole vectors, and the weights to match.
  static constexpr int64_t kWidthMultiple = 8;
  static constexpr std::string_view kType = "mlp";

  static bool is_type(std::string_view name) { return name == kType; }
  // The keys `widths` and `activations`.
  static MlpSpec read(Section& model);
  // Nothing unless the folder has the config.json of an MLP.
  static std::optional<MlpSpec> load(const fs::path& folder);

  int64_t layers() const { return std::ssize(widths) - 1; }
  // What follows a layer. The last is linear.
  std::optional<Activation> activation_of(int64_t layer) const;
  // `data` says what its inputs and outputs mean.
  std::string config_json(const Json& data) const;

  std::vector<int64_t> widths;  // from the inputs to the outputs
  std::vector<std::string> activations;
};

}  // namespace trainer
