// Updates the weights and their Polyak average.
#pragma once

#include "optim/methods.h"
#include "optim/state.h"

namespace trainer {

class Optimizer {
 public:
  struct Counters {
    int64_t changes = 0;        // updates that changed the weights
    double average_weight = 0;  // the sum of decay^(t - i) over the updates so far
  };

  Optimizer(const OptimizerOptions& options, const std::optional<PolyakOptions>& polyak, const Shards& shards,
            Weights& weights, Backend& backend, Memory& memory);

  // Zero moments, and an average that is the weights.
  void reset();

  // Changes nothing on the device if the norm is not finite. Collective.
  void update(double lr, const Tensor& gradient, const Tensor& squared_norm);
  // An update without targets: only the average moves.
  void pass();

  Counters& counters() { return counters_; }
  const std::vector<std::string>& moment_names() const { return options_.method.moments; }
  std::vector<State>& moments() { return moments_; }
  std::optional<State>& average() { return average_; }

 private:
  void apply(Update update, const Tensor& gradient);

  const OptimizerOptions& options_;
  std::optional<PolyakOptions> polyak_;
  const Shards& shards_;
  Weights& weights_;
  Backend& backend_;
  std::vector<State> moments_;
  std::optional<State> average_;
  Counters counters_;
};

}  // namespace trainer
