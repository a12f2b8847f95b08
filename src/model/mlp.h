// The passes of a multi-layer perceptron, in fp32.
#pragma once

#include <array>

#include "kernels/memory.h"
#include "kernels/objectives.h"
#include "model/mlp_shape.h"
#include "model/model.h"

namespace trainer {

class Mlp final : public Model {
 public:
  Mlp(const MlpShape& shape, Likelihood likelihood, const ParameterTable& table, int64_t most_examples,
      Backend& backend, Memory& memory);

  void evaluate(const Pass& pass, const MicroBatch& batch) override;
  void forward(const Pass& pass, const MicroBatch& batch) override;
  void backward(const Pass& pass, const MicroBatch& batch, const GradientSink& sink) override;

  // Adds u G u, u G v and v G v to three exact sums. G is the Gauss-Newton matrix of the examples' summed loss.
  void add_curvatures(const Pass& pass, const MicroBatch& batch, const Tensor& u, const Tensor& v,
                      const std::array<Tensor, 3>& sums);

 private:
  struct Layer {
    DenseLayer slots;
    std::optional<Activation> activation;
    Tensor linear;     // its outputs before the activation
    Tensor activated;  // the same memory, if there is none
  };

  Tensor input_of(size_t layer, const MicroBatch& batch) const;
  void take_loss(const Pass& pass, const MicroBatch& batch, float gradient_scale);
  // How fast the outputs change as the weights move in a direction.
  void push_forward(const Pass& pass, const MicroBatch& batch, const Tensor& direction, const Tensor& out);

  Likelihood likelihood_;
  const ParameterTable& table_;
  Backend& backend_;
  std::vector<Layer> layers_;
  std::array<Tensor, 2> spare_;  // as wide as any layer
  std::array<Tensor, 2> output_slopes_;
};

}  // namespace trainer
