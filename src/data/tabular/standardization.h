#pragma once

#include "data/sampling/mixture.h"

namespace trainer {

// `data.standardize`: each input less its mean, over its deviation, as scikit-learn's StandardScaler has them.
struct Standardization {
  // Reads all the examples, as they are before this is applied. Each counts once, whatever the weight of its source.
  static Standardization of(const Mixture& examples, int64_t inputs);

  // Throws InputError, without a place, for a result that is not finite.
  void apply(std::span<float> inputs) const;
  double undo(size_t input, double value) const { return value * deviation[input] + mean[input]; }

  std::vector<double> mean;
  std::vector<double> deviation;  // 1 for an input that never varies
};

}  // namespace trainer
