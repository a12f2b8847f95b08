// The operations of learning from pairs of answers. Objectives runs them. All tensors are fp32 unless it says
// otherwise.
//
// A micro-batch's N targets are those of its P pairs in turn: a pair's chosen answer, and then its rejected one.
// `starts` is [2 P + 1] int32, and has each answer's first target, and then N. No answer is empty.
#pragma once

#include "kernels/operations.h"

namespace trainer {

// Adds up the log-probabilities of each answer.
struct AnswerSums {
  Tensor out;                // [2 P]
  Tensor log_probabilities;  // [N]
  Tensor starts;
};

// With r an answer's sum less the reference's, D is r_chosen - r_rejected, and d the same of each r over its length.
enum class PairLoss : uint8_t {
  kSigmoid,      // -log sigmoid(beta D)
  kSigmoidNorm,  // -log sigmoid(beta d)
  kIpo,          // (d - 1 / (2 beta))^2
};

// An answer's reward is beta r. A pair whose loss is not finite gets weights that are not finite either.
struct PreferenceLoss {
  PairLoss kind = PairLoss::kSigmoid;
  // [N]: receives what SplitCrossEntropy needs for the gradient of the pairs' losses, plus `chosen_weight` times the
  // chosen answers' cross-entropy.
  Tensor token_weights;
  Tensor sums;       // [P, 2]
  Tensor reference;  // [P, 2]
  Tensor starts;
  float beta = 0;
  float chosen_weight = 0;

  // Exact sums over the pairs: either all, or none.
  struct Totals {
    Tensor loss = {};
    Tensor chosen_reward = {};
    Tensor rejected_reward = {};
    Tensor wins = {};  // 1 where the chosen answer's reward is the greater
    Tensor chosen_cross_entropy = {};
    Tensor chosen_targets = {};
  } totals = {};
};

}  // namespace trainer
