// What a multi-layer perceptron computes, and where its parameters lie.
#pragma once

#include "base/options.h"
#include "kernels/operations.h"
#include "model/parameters.h"

namespace trainer {

struct MlpShape {
  // Activations are padded with zeros to whole vectors, and the weights to match.
  static constexpr int64_t kWidthMultiple = 8;

  // The keys `widths` and `activations`.
  static MlpShape read(Section& model);
  // Nothing unless the folder has the config.json of an MLP.
  static std::optional<MlpShape> load(const fs::path& folder);

  int64_t layers() const { return std::ssize(widths) - 1; }
  // What follows a layer. The last is linear.
  std::optional<Activation> activation_of(int64_t layer) const;
  // `data` says what its inputs and outputs mean.
  std::string config_json(const Json& data) const;
  // Its dense layers run from first to last. Its buckets are the matrices from last to first, and then the biases.
  ParameterTable parameters(int64_t granule = 1) const;

  std::vector<int64_t> widths;  // from the inputs to the outputs
  std::vector<std::string> activations;
};

}  // namespace trainer
