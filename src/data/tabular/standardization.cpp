#include "data/tabular/standardization.h"

#include <cmath>

#include "base/error.h"
#include "base/progress.h"

namespace trainer {

// Welford's update, which does not lose a small deviation beside a large mean.
Standardization Standardization::of(const Mixture& examples, int64_t inputs) {
  std::vector<double> mean(inputs), squares(inputs);
  ProgressReport progress("finding the mean and deviation of each input", examples.size());
  int64_t count = 0;
  Batch batch;
  for (const Samples& source : examples.sources()) {
    for (int64_t index = 0; index < source.size(); ++index) {
      batch.clear();
      source.append(index, batch);
      progress.reach(++count);
      const std::span<const float> values = batch.features(0);
      for (int64_t i = 0; i < inputs; ++i) {
        const double change = values[i] - mean[i];
        mean[i] += change / static_cast<double>(count);
        squares[i] += change * (values[i] - mean[i]);
      }
    }
  }
  for (double& sum : squares) sum = sum > 0 ? std::sqrt(sum / static_cast<double>(count)) : 1;
  return {mean, squares};
}

void Standardization::apply(std::span<float> inputs) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = static_cast<float>((inputs[i] - mean[i]) / deviation[i]);
    if (!std::isfinite(inputs[i])) throw InputError("input {} is too far from its mean to be standardized", i + 1);
  }
}

}  // namespace trainer
