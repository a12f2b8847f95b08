// The arithmetic of preference.h, an answer or a pair at a time, for both back ends. See objective_rows.h.
#pragma once

#include "kernels/objective_rows.h"
#include "kernels/preference.h"

namespace trainer::objective_rows {

// The loss depends on small differences of these long sums, so they carry what rounding drops, as Kahan's do.
template <class Lanes>
constexpr void apply(const AnswerSums& op, int64_t answer, const Lanes& lanes) {
  const int32_t* starts = row_in<int32_t>(op.starts, answer);
  float total = 0, excess = 0;
  for (int i = starts[0] + lanes.first(); i < starts[1]; i += lanes.count()) {
    const float term = *row_in(op.log_probabilities, i) - excess;
    const float raised = total + term;
    excess = (raised - total) - term;
    total = raised;
  }
  total = lanes.sum(total);
  if (lanes.first() == 0) *row_in(op.out, answer) = total;
}

template <class Lanes>
constexpr void apply(const PreferenceLoss& op, int64_t pair, const Lanes& lanes) {
  const int32_t* starts = row_in<int32_t>(op.starts, 2 * pair);
  const auto chosen_targets = static_cast<float>(starts[1] - starts[0]);
  const float* sums = row_in(op.sums, pair);
  const float chosen = sums[0] - row_in(op.reference, pair)[0];
  const float rejected = sums[1] - row_in(op.reference, pair)[1];
  const bool takes_means = op.kind != PairLoss::kSigmoid;
  const float per_chosen = takes_means ? chosen_targets : 1;
  const float per_rejected = takes_means ? static_cast<float>(starts[2] - starts[1]) : 1;
  const float lead = chosen / per_chosen - rejected / per_rejected;

  const float margin = op.beta * lead, miss = lead - 1 / (2 * op.beta);
  const bool is_ipo = op.kind == PairLoss::kIpo;
  const float loss = is_ipo ? miss * miss : fmaxf(-margin, 0) + log1pf(expf(-fabsf(margin)));
  const float slope = is_ipo ? 2 * miss : -op.beta * logistic(-margin);
  // The cross-entropy is minus the log-probability.
  const float weight = fabsf(loss) <= FLT_MAX ? -slope : std::numeric_limits<float>::quiet_NaN();
  for (int i = starts[0] + lanes.first(); i < starts[2]; i += lanes.count())
    *row_in(op.token_weights, i) = i < starts[1] ? weight / per_chosen + op.chosen_weight : -weight / per_rejected;

  if (op.totals.loss.address == nullptr) return;
  lanes.add(op.totals.loss, loss);
  lanes.add(op.totals.chosen_reward, op.beta * chosen);
  lanes.add(op.totals.rejected_reward, op.beta * rejected);
  lanes.add(op.totals.wins, chosen > rejected ? 1.0F : 0.0F);
  lanes.add(op.totals.chosen_cross_entropy, -sums[0]);
  lanes.add(op.totals.chosen_targets, chosen_targets);
}

}  // namespace trainer::objective_rows
