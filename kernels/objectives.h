// The losses other than a language model's cross-entropy. All tensors are fp32 unless it says otherwise.
#pragma once

#include "kernels/operations.h"

namespace trainer {

struct AnswerSums;  // this and the next are in preference.h
struct PreferenceLoss;
struct DistillationLoss;  // in distillation.h

// How an MLP's outputs describe an example's answers, and with that its loss.
enum class Likelihood : uint8_t {
  kSoftmax,   // cross-entropy of one class; the score is 1 if the likeliest class is the answer's
  kSigmoid,   // binary cross-entropy, summed over the outputs; the score is the probabilities' squared error
  kGaussian,  // squared error, summed over the outputs, which is the score too
};

// Adds each example's loss and score to exact sums. With `gradient_scale` above 0, the outputs are overwritten by that
// multiple of their gradient, which is zero in the padding and not finite where the loss is not.
struct ExampleLoss {
  Likelihood kind = Likelihood::kSoftmax;
  Tensor loss;
  Tensor score = {};    // optional
  Tensor outputs;       // [N, at least O]
  Tensor answers;       // [N, O]
  float smoothing = 0;  // this and the next are for softmax only, and as in CrossEntropy
  float z_loss = 0;
  float gradient_scale = 0;
  // With `places`, [N] int32, the gradient is for answers drawn from the model with the noise random_bits(key, place).
  Tensor places = {};
  uint64_t key = 0;
};

// out = H direction for each row, H being the Hessian of the loss with respect to the outputs.
struct HessianProduct {
  Likelihood kind = Likelihood::kSoftmax;
  Tensor out;  // all three are [N, at least `width`]
  Tensor outputs;
  Tensor direction;
  int64_t width = 0;
};

// drawn = kNoTarget wherever `targets` has that. Both are [N] int32.
struct MaskTargets {
  Tensor drawn;
  Tensor targets;
};

struct LogProbabilities {
  Tensor out;    // [N]: of each token's target
  Tensor stats;  // as in SplitCrossEntropy, with all parts
};

// Adds 1 to an exact sum for each token whose target has the first of the largest logits. Of logits in several parts,
// the part that has the target adds it.
struct TokenAccuracy {
  Tensor correct;
  SplitCrossEntropy split;  // its logits have the run's type, and are only read. A lone part needs no stats.
};

// With r = exp(l - old) for a token's log-probability l, and d = reference - l, its loss is
//   weight * (max(-advantage r, -advantage clamp(r, 1 - clip_low, 1 + clip_high)) + beta (exp(d) - d - 1)).
// Against overflow, l - old is clamped to +-20, and d to at most 20.
struct PolicyLoss {
  Tensor token_weights;   // [N]: receives what SplitCrossEntropy needs to make the gradient of that
  Tensor stats;           // as in SplitCrossEntropy, with all parts
  Tensor advantages;      // [N, 2]: each token's advantage, and its weight. A token of weight 0 counts for nothing.
  Tensor old = {};        // [N], optional: without it r is 1, and yet has a gradient
  Tensor reference = {};  // [N], optional
  float clip_low = 0;
  float clip_high = 0;
  float beta = 0;
  Tensor loss;  // three exact sums; the last two are not weighted
  Tensor divergence;
  Tensor clipped;  // 1 for each token whose ratio is clipped
};

class Objectives {
 public:
  virtual ~Objectives() = default;

  virtual void example_loss(const ExampleLoss& op) = 0;
  virtual void hessian_product(const HessianProduct& op) = 0;
  virtual void mask_targets(const MaskTargets& op) = 0;
  virtual void log_probabilities(const LogProbabilities& op) = 0;
  virtual void token_accuracy(const TokenAccuracy& op) = 0;
  virtual void policy_loss(const PolicyLoss& op) = 0;
  virtual void answer_sums(const AnswerSums& op) = 0;
  virtual void preference_loss(const PreferenceLoss& op) = 0;
  virtual void distillation_loss(const DistillationLoss& op) = 0;
};

}  // namespace trainer
