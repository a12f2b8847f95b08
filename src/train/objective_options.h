// The `objective` section of the config.
#pragma once

#include "kernels/decoding.h"
#include "kernels/objectives.h"
#include "reward/reward.h"

namespace trainer {

struct GrpoOptions {
  enum class Aggregation : uint8_t { kTokenMean, kSequenceMean, kDrGrpo };

  int64_t generations = 0;
  int64_t iterations = 0;
  int64_t max_new_tokens = 0;
  Sampling sampling;
  double eval_temperature = 0;
  double clip_low = 0;
  double clip_high = 0;
  double beta = 0;
  Aggregation aggregation = Aggregation::kTokenMean;
  RewardOptions reward;
};

struct ObjectiveOptions {
  // The numbers in its `eval` records.
  std::vector<std::string> evaluation_fields(bool with_polyak) const;
  // How often each mini-batch is trained on.
  int64_t iterations() const { return grpo ? grpo->iterations : 1; }
  int64_t rows_per_sample() const { return grpo ? grpo->generations : 1; }

  std::string type;
  Likelihood likelihood = Likelihood::kSoftmax;
  std::string score;  // what an MLP's is called
  std::optional<GrpoOptions> grpo;
};

ObjectiveOptions read_objective_options(Section objective, bool for_mlp);

}  // namespace trainer
