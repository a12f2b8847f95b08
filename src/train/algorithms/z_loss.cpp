// Keeps the logits from drifting, by a penalty on the square of the logarithm of the softmax's denominator.
#include "train/algorithms/plug_in.h"

namespace trainer {

class ZLoss final : public Algorithm {
 public:
  explicit ZLoss(Section& options)
      : weight_(options.get("weight", 1e-4, "`z_loss`: the factor of the penalty.", kNotNegative)) {}

  void set_up(const Recipe& recipe, const KeepState& /*keep*/) override {
    require(recipe.config.objective.type == "cross_entropy", "z_loss", "the objective cross_entropy");
  }

  void before_step(const Moment& /*now*/, StepSettings& settings, Notebook& /*notebook*/) const override {
    settings.z_loss = weight_;
  }

 private:
  double weight_;
};

template AlgorithmMaker read_algorithm<ZLoss>(Section&);

}  // namespace trainer
