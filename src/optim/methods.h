// The `optimizer` and `polyak` sections of the config.
#pragma once

#include <functional>

#include "base/options.h"
#include "kernels/operations.h"

namespace trainer {

class MatrixMethod;
struct OptimizerParts;

// A rule that treats each element alone, and perhaps another for the dense layers.
struct Method {
  std::vector<std::string> moments;  // the names of its state, at most two; PyTorch's, where it has them
  // Fills in the rule and its constants for the `count`-th change of the weights, from 1.
  std::function<void(Update& update, int64_t count)> configure;

  std::function<std::unique_ptr<MatrixMethod>(const OptimizerParts&)> make_matrix_method = {};
  std::optional<double> elementwise_lr = {};  // beside that, in place of `lr`
  bool needs_whole_model = false;             // on every rank, with all of its state
  std::string mlp_only_key = {};              // an option that is on, and that only an MLP can have
};

// By repeated squaring: the last bit of std::pow differs between machines, and would make their runs drift apart.
constexpr double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 != 0) result *= base;
  }
  return result;
}

Method read_muon(Section& optimizer);
Method read_kfac(Section& optimizer);
// AdamW, for the parameters that a matrix method leaves. The first moment has another meaning for the others.
Method read_adamw_beside_matrices(Section& optimizer, const std::string& first_moment);

// The default learning rates for a pretrained transformer.
struct TuningRates {
  double whole = 2e-5;
  double adapter = 2e-4;
};

struct OptimizerOptions {
  std::string type;
  Method method;
  double lr = 0;
  double weight_decay = 0;
  std::optional<double> clip_norm;
  bool skip_non_finite = false;
};

// `is_pretrained` is about a transformer, which the rate for new weights would damage within a few steps.
OptimizerOptions read_optimizer_options(Section optimizer, bool is_pretrained, bool has_adapter = false,
                                        const TuningRates& rates = {});

struct PolyakOptions {
  double decay = 0;
  int64_t loss_every = 0;
};

PolyakOptions read_polyak_options(Section polyak);

}  // namespace trainer
