#include "objectives/rollouts.h"

#include <algorithm>
#include <cfloat>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_tree.h"
#include "comm/job.h"

namespace trainer {
namespace {

// Without the special tokens, and the stop token, that `keeps` does not ask for.
std::string decode(const Tokenizer& tokenizer, std::span<const int32_t> ids, const KeepsToken& keeps) {
  std::vector<int32_t> kept;
  for (const int32_t& id : ids) {
    const bool is_stop = &id == &ids.back() && std::ranges::count(tokenizer.stop_tokens(), id) > 0;
    const std::string token = tokenizer.decode({&id, 1}, SpecialTokens::kKeep);
    const bool is_plain = !is_stop && token == tokenizer.decode({&id, 1});
    if (is_plain || keeps(token, is_stop)) kept.push_back(id);
  }
  return tokenizer.decode(kept, SpecialTokens::kKeep);
}

double within_fp32(double reward) {
  if (std::abs(reward) > FLT_MAX) throw Error("objective.reward: {} is too large for fp32", reward);
  return reward;
}

Json number_or_null(std::optional<double> value) { return value ? Json(*value) : Json(); }

}  // namespace

RolloutGenerator::RolloutGenerator(const GrpoOptions& options, const ObjectiveParts& parts)
    : options_(options),
      recipe_(parts.recipe),
      replicas_(parts.layout.mesh.data_parallel),
      generator_(parts.model.transformer_layers(),
                 {.dtype = parts.layout.dtype,
                  .rows = parts.layout.micro * options.generations,
                  .context = parts.recipe.config.data.seq_len,
                  .shares_scratch = true,
                  .replicas = replicas_},
                 parts.backend, parts.memory) {}

void RolloutGenerator::prepare() {
  generator_.prepare();
  for (const RewardOptions& reward : options_.rewards) rewards_.push_back(for_reward(reward, reward.start));
}

std::vector<Rollout> RolloutGenerator::complete(const Batch& prompts, const WeightView& weights,
                                                const Request& request) {
  std::vector<Rollout> rollouts;
  try {
    rollouts = complete_share(prompts, weights, request);
  } catch (const Error&) {
    generator_.wait_for_replicas(weights);
    throw;
  }
  generator_.wait_for_replicas(weights);
  return rollouts;
}

std::vector<Rollout> RolloutGenerator::complete_share(const Batch& prompts, const WeightView& weights,
                                                      const Request& request) {
  const Tokenizer& tokenizer = recipe_.tokenizer;
  const Generator::Options options{request.sampling, options_.max_new_tokens, tokenizer.stop_tokens()};
  std::vector<Rollout> rollouts;
  for (const auto& [first, count] : request.sizes.micro_batches_of(replicas_, prompts.size())) {
    const size_t earlier = rollouts.size();
    for (int64_t sample = first; sample < first + count; ++sample) {
      const std::vector<int32_t> ids = recipe_.encode_prompt(json_tree(prompts.record(sample)));
      for (int64_t generation = 0; generation < request.generations; ++generation)
        rollouts.push_back({sample, generation, ids});
    }
    const std::span<Rollout> fresh = std::span(rollouts).subspan(earlier);
    std::vector<Generator::Prompt> rows;
    for (const Rollout& rollout : fresh) {
      rows.push_back(
          {rollout.prompt, random_bits(random_bits(request.key, request.first + rollout.sample), rollout.generation)});
    }
    auto completions = generator_.generate(weights, rows, options);
    for (size_t i = 0; i < fresh.size(); ++i) {
      const std::span<const int32_t> ids = fresh[i].completion = std::move(completions[i]);
      fresh[i].is_truncated = std::ranges::count(options.stop_tokens, ids.back()) == 0;
      fresh[i].text = tokenizer.decode(ids.first(ids.size() - (fresh[i].is_truncated ? 0 : 1)));
    }
  }
  return rollouts;
}

void RolloutGenerator::score(const Batch& prompts, const Request& request, std::vector<Rollout>& rollouts) {
  std::vector<Attempt> attempts;
  attempts.reserve(rollouts.size());
  for (const Rollout& rollout : rollouts) {
    attempts.push_back(
        {.record = prompts.record(rollout.sample),
         .completion = rollout.text,
         .decode = [&](const KeepsToken& keeps) { return decode(recipe_.tokenizer, rollout.completion, keeps); },
         .group = request.first + rollout.sample,
         .group_size = request.generations,
         .is_truncated = rollout.is_truncated});
  }
  for (size_t index = 0; index < rewards_.size(); ++index) {
    const std::vector<std::optional<double>> scores = rewards_[index]->score(attempts);
    for (size_t i = 0; i < rollouts.size(); ++i) {
      rollouts[i].scores.push_back(scores[i]);
      if (!scores[i]) continue;
      const double weighted = options_.rewards[index].weight * within_fp32(*scores[i]);
      rollouts[i].reward = within_fp32(rollouts[i].reward.value_or(0) + weighted);
    }
  }
}

void write_rollouts(const fs::path& path, const std::vector<Rollout>& mine, std::span<const RewardOptions> rewards,
                    const Tokenizer& tokenizer, Job& job) {
  Json own = Json::array();
  for (const Rollout& rollout : mine) {
    own.push_back({{"sample", rollout.sample},
                   {"generation", rollout.generation},
                   {"prompt_text", tokenizer.decode(rollout.prompt)},
                   {"text", rollout.text},
                   {"truncated", rollout.is_truncated},
                   {"reward", number_or_null(rollout.reward)},
                   {"advantage", rollout.advantage},
                   {"prompt_ids", rollout.prompt},
                   {"completion_ids", rollout.completion}});
    for (size_t i = 0; i < rewards.size(); ++i) {
      if (!rewards[i].name.empty()) own.back()["reward_" + rewards[i].name] = number_or_null(rollout.scores[i]);
    }
  }
  const std::vector<std::string> shares = job.gather(to_text(own));
  if (job.rank() != 0) return;
  std::map<int64_t, std::string> groups;
  for (const std::string& share : shares) {
    for (const Json& record : Json::parse(share)) groups[record["sample"].get<int64_t>()] += to_text(record) + "\n";
  }
  std::string lines;
  for (const auto& [sample, group] : groups) lines += group;
  fs::create_directories(path.parent_path());
  write_file(path, lines);
}

}  // namespace trainer
