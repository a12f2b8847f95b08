// The passes of a multi-layer perceptron, in fp32.
#pragma once

#include "kernels/memory.h"
#include "model/families/mlp_spec.h"
#include "model/layers/linear.h"
#include "model/model.h"

namespace trainer {

class Mlp final : public Model {
 public:
  // From first to last. All their matrices are one unit.
  static std::vector<LinearLayer> build_layers(const MlpSpec& spec, ModelParameters& parameters);

  Mlp(const MlpSpec& spec, const std::vector<LinearLayer>& layers, int64_t most_examples, Backend& backend,
      Memory& memory);

  void evaluate(const Pass& pass, const MicroBatch& batch) override;
  void forward(const Pass& pass, const MicroBatch& batch) override;
  void backward(const Pass& pass, const MicroBatch& batch, const Backward& backward) override;
  void add_curvatures(const Pass& pass, const MicroBatch& batch, const Tensor& u, const Tensor& v,
                      const std::array<Tensor, 3>& sums) override;

 private:
  struct Layer {
    LinearLayer linear;
    int64_t width;  // without the padding
    std::optional<Activation> activation;
    Tensor sums;       // its outputs before the activation
    Tensor activated;  // the same memory, if there is none
  };

  Tensor input_of(size_t layer, const MicroBatch& batch) const;
  // How fast the outputs change as the weights move in a direction.
  void push_forward(const Pass& pass, const MicroBatch& batch, const Tensor& direction, const Tensor& out);

  Backend& backend_;
  std::vector<Layer> layers_;
  std::array<Tensor, 2> spare_;  // as wide as any layer
  std::array<Tensor, 2> output_slopes_;
};

}  // namespace trainer
