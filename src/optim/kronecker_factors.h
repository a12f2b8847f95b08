// K-FAC's picture of the curvature. For a dense layer it is the Kronecker product of two small matrices: the mean
// outer product of the layer's inputs, and that of the gradient of its outputs. A bias is the weight of an input of 1.
//
// The factors have a parameter table of their own, so they are summed, made exact and saved as gradients and weights
// are. Every replica has all of them; what costs most is shared out by layer.
#pragma once

#include "model/stores/resident_gradients.h"
#include "optim/device_sums.h"
#include "optim/matrix_method.h"

namespace trainer {

// All but the first three members are collective. Vectors are flat, in the model's table.
class KroneckerFactors {
 public:
  explicit KroneckerFactors(const OptimizerParts& parts);

  void reset();
  std::vector<KeptState> kept_states(const std::string& owner);

  // Takes the factors of a mini-batch, in a pass of its own. With `sampled`, its targets are drawn from the model.
  // It overwrites `scratch`, a vector.
  void measure(const UpdateContext& context, bool sampled, const Tensor& scratch);
  // The running averages go this share of the way to them.
  void fold_in(double share);
  void invert(double damping);

  // out = the damped inverse times the gradient, and zero beyond the unfrozen dense layers.
  void precondition(const Tensor& out, const Tensor& gradient, int64_t frozen_layers);
  // v^T F v, without damping.
  double curvature_along(const Tensor& vector, int64_t frozen_layers);

 private:
  struct Layer {
    DenseLayer dense;
    const Parameter& inputs;
    const Parameter& outputs;
    int owner;
  };

  bool is_mine(const Layer& layer, int64_t frozen_layers = 0) const;
  void add_mean_square(const Tensor& total, const Tensor& rows, int64_t count, bool accumulate);
  Tensor with_ones(const Layer& layer, const Tensor& x);
  // A layer's part of a vector as one matrix, with the bias in the last column.
  Tensor stack(const Layer& layer, const Tensor& vector);
  // out = G x A, with a layer's two matrices from `factors`.
  void sandwich(const Tensor& out, const Layer& layer, const State& factors, const Tensor& x);

  Model& model_;
  Backend& backend_;
  ParameterTable table_;
  Shards shards_;
  ResidentGradients measuring_;
  Tensor measured_;
  State averages_;
  State inverses_;
  DeviceSums sums_;
  std::vector<Layer> layers_;
  Tensor on_host_;
  Tensor stacked_, halfway_, product_, ones_added_;
};

}  // namespace trainer
