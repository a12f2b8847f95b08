// Completes prompts with a model, and has them scored.
#pragma once

#include "base/error.h"
#include "generate/generator.h"
#include "objectives/grpo_options.h"
#include "objectives/objective.h"

namespace trainer {

class Job;

struct Rollout {
  int64_t sample = 0;  // the prompt's number in its batch
  int64_t generation = 0;
  std::vector<int32_t> prompt;
  std::vector<int32_t> completion = {};  // with the stop token, if one ended it
  std::string text = {};                 // without
  bool is_truncated = false;
  std::vector<std::optional<double>> scores = {};  // by each reward
  std::optional<double> reward = {};               // their weighted sum; absent if all of them are
  double advantage = 0;
};

class RolloutGenerator {
 public:
  // What is drawn for a batch. The noise of a completion follows from the key, `first` plus its sample, and its
  // generation.
  struct Request {
    BatchSizes sizes;
    int64_t generations = 1;
    Sampling sampling;
    uint64_t key = 0;
    int64_t first = 0;
  };

  // The options must outlive it.
  RolloutGenerator(const GrpoOptions& options, const ObjectiveParts& parts);

  // Starts the rewards' programs.
  void prepare();
  // For this replica's micro-batches, in order. Each is generated on its own, so it is the same wherever it runs.
  // Collective, even if it throws an Error.
  std::vector<Rollout> complete(const Batch& prompts, const WeightView& weights, const Request& request);
  // In place of that, on a replica that cannot go on.
  void sit_out(const WeightView& weights) { generator_.wait_for_replicas(weights); }
  // Of what `complete` made of the same prompts and request.
  void score(const Batch& prompts, const Request& request, std::vector<Rollout>& rollouts);

 private:
  std::vector<Rollout> complete_share(const Batch& prompts, const WeightView& weights, const Request& request);

  const GrpoOptions& options_;
  const Recipe& recipe_;
  Group replicas_;
  Generator generator_;
  std::vector<std::unique_ptr<Reward>> rewards_;
};

// Writes all ranks' rollouts to one file, a JSON line each, in the order of the samples. Collective.
void write_rollouts(const fs::path& path, const std::vector<Rollout>& mine, std::span<const RewardOptions> rewards,
                    const Tokenizer& tokenizer, Job& job);

// Runs `work`, and puts the reward's name, if it has one, before the message of an InputError.
template <class Work>
auto for_reward(const RewardOptions& reward, const Work& work) {
  return reward.name.empty() ? work() : at_place("the reward " + reward.name, work);
}

}  // namespace trainer
