// Group-relative policy optimisation: a step completes each prompt several times, and makes the completions that beat
// their group likelier. A group lies within one micro-batch, so only the number of tokens needs a collective.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "comm/job.h"
#include "objectives/grpo_statistics.h"
#include "objectives/softmax.h"

namespace trainer {
namespace {

constexpr int64_t kStepsBeforeNote = 5;

// A completion without a reward is no part of the mean or the deviation, and keeps an advantage of 0. Returns whether
// the group has a signal: two rewards that differ.
bool find_advantages(std::span<Rollout> group, bool normalise) {
  std::vector<double> rewards;
  for (const Rollout& rollout : group) {
    if (rollout.reward) rewards.push_back(*rollout.reward);
  }
  if (rewards.size() < 2) return false;
  const auto size = static_cast<double>(rewards.size());
  const double mean = std::accumulate(rewards.begin(), rewards.end(), 0.0) / size;
  double squares = 0;
  for (Rollout& rollout : group) {
    rollout.advantage = rollout.reward.value_or(mean) - mean;
    squares += rollout.advantage * rollout.advantage;
  }
  if (normalise) {
    for (Rollout& rollout : group) rollout.advantage /= std::sqrt(squares / (size - 1)) + 1e-6;
  }
  return std::ranges::min(rewards) < std::ranges::max(rewards);
}

// What the replicas add up before a step's updates, beside its targets.
struct StepTally {
  static constexpr int64_t kFields = 3;

  int64_t failures = 0;
  int64_t groups_with_signal = 0;
  int64_t truncated = 0;
};

class Grpo final : public Objective {
 public:
  Grpo(GrpoOptions options, const ObjectiveParts& parts)
      : options_(std::move(options)),
        config_(parts.recipe.config),
        tokenizer_(parts.recipe.tokenizer),
        model_(parts.model),
        statistics_(parts.statistics),
        backend_(parts.backend),
        replicas_(parts.layout.mesh.data_parallel),
        sizes_{config_.batch.global, config_.batch.mini, parts.layout.micro, config_.batch.group},
        generator_(options_, parts),
        rewards_(options_.rewards),
        softmax_(parts) {
    if (parts.recipe.task != Task::kTrain) return;
    Memory& memory = parts.memory;
    feed_.emplace(BatchSizes{rows(sizes_.global), rows(sizes_.mini), rows(sizes_.micro), sizes_.group}, parts.recipe,
                  parts.layout.mesh, backend_, memory);
    const int64_t minis = ceil_div(sizes_.global, sizes_.mini);
    const int64_t tokens = rows(sizes_.largest_share(replicas_.count)) * config_.data.seq_len;
    advantages_ = memory.take(Use::kInput, DType::kF32, tokens, 2);
    advantages_on_host_ = memory.take_host(Use::kInput, DType::kF32, 2 * tokens);
    token_weights_ = memory.take(Use::kInput, DType::kF32, tokens);
    counts_ = memory.take(Use::kInput, DType::kI64, 2 * minis + StepTally::kFields);
    // A step's only update is of the weights that drew its completions.
    if (minis * options_.iterations > 1) old_ = memory.take(Use::kInput, DType::kF32, tokens);
    if (options_.beta > 0) reference_ = memory.take(Use::kInput, DType::kF32, tokens);
  }

  void prepare() override { generator_.prepare(); }
  bool trains_on(int64_t sample) const override { return sizes_.deals_to(replicas_, sample); }

  // Its targets are known only once they are generated.
  std::vector<Counts> receive(const Batch& batch) override {
    prompts_ = batch;
    return {};
  }

  LocalBatch begin_step(const StepContext& context, Pass& pass) override {
    const uint64_t key = random_bits(random_key(config_.seed, Purpose::kSampling), context.steps_done + 1);
    const RolloutGenerator::Request request{sizes_, options_.generations, options_.sampling, key};
    std::vector<Rollout> rollouts =
        context.spans.time(Span::kRollout, [&] { return generator_.complete(prompts_, pass.weights, request); });
    std::exception_ptr failure;
    context.spans.time(Span::kReward, [&] {
      try {
        reward(prompts_, request, rollouts, "");
      } catch (const Error&) {
        failure = std::current_exception();
      }
    });
    LocalBatch local = feed_->send(as_rows(rollouts));
    local.counts.samples /= options_.generations;
    StepTally tally{.failures = failure ? 1 : 0,
                    .truncated = std::ranges::count(rollouts, true, &Rollout::is_truncated)};
    for (size_t first = 0; first < rollouts.size(); first += options_.generations) {
      const std::span group = std::span(rollouts).subspan(first, options_.generations);
      if (find_advantages(group, options_.aggregation != GrpoOptions::Aggregation::kDrGrpo)) ++tally.groups_with_signal;
    }
    tally_ = context.spans.time(Span::kReduction, [&] { return agree_on_step(local, tally); });
    if (tally_.failures > 0) throw StepAbandoned{failure};

    watch_signal(context.job);
    if (config_.log_rollouts) {
      write_rollouts(config_.output / "rollouts" / fmt::format("step-{}.jsonl", context.steps_done + 1), rollouts,
                     options_.rewards, tokenizer_, context.job);
    }
    send_advantages(rollouts, local.minis);
    if (old_ || reference_) {
      const auto span = context.spans.open(Span::kReference);
      if (old_) take_log_probabilities(old_, pass.weights, pass, local);
      if (reference_) take_log_probabilities(reference_, model_.reference_weights(), pass, local);
    }
    pass.criterion = [this](const Outputs& logits, const LossSettings& /*settings*/) { take_policy_loss(logits); };
    return local;
  }

  Metrics step_metrics(const Totals& totals) const override {
    const int64_t completions = rows(totals.counts().samples);
    const int64_t terms = totals.counts().targets * options_.iterations;
    const auto ratio = [](int64_t part, int64_t whole) {
      return static_cast<double>(part) / static_cast<double>(whole);
    };
    Metrics metrics = rewards_.means(totals, /*with_polyak=*/false);
    metrics.insert(metrics.begin(), {"loss", totals.mean("loss", terms)});
    metrics.push_back({"reward_std", RewardStatistics::deviation(totals)});
    if (reference_) metrics.push_back({"kl", totals.mean("kl", terms)});
    metrics.push_back({"clipped_share", totals.mean("clipped", terms)});
    metrics.push_back({"completion_tokens", ratio(totals.counts().targets, completions)});
    metrics.push_back({"truncated_share", ratio(tally_.truncated, completions)});
    const int64_t groups = totals.counts().samples;
    metrics.push_back({"no_signal_share", ratio(groups - tally_.groups_with_signal, groups)});
    return metrics;
  }

  int64_t evaluation_chunk() const override { return rows(sizes_.micro) * replicas_.count; }
  bool evaluates(int64_t sample) const override { return evaluation_sizes().deals_to(replicas_, sample); }

  Counts evaluate(const Batch& chunk, int64_t first, const WeightView* average) override {
    RolloutGenerator::Request request{.sizes = evaluation_sizes(),
                                      .sampling = options_.sampling,
                                      .key = random_bits(random_key(config_.seed, Purpose::kSampling), 0),
                                      .first = first};
    request.sampling.temperature = static_cast<float>(options_.eval_temperature);
    std::vector<Rollout> rollouts;
    try {
      rollouts = generator_.complete(chunk, model_.weights(), request);
      reward(chunk, request, rollouts, "");
    } catch (const Error&) {
      if (average != nullptr) generator_.sit_out(*average);  // the others go on, until the ranks vote
      throw;
    }
    Counts counts;
    for (const Rollout& rollout : rollouts) counts += {.samples = 1, .targets = std::ssize(rollout.completion)};
    if (average != nullptr) {
      rollouts = generator_.complete(chunk, *average, request);
      reward(chunk, request, rollouts, "_polyak");
    }
    return counts;
  }

  Metrics evaluation_metrics(const Totals& totals, bool with_polyak) const override {
    return rewards_.means(totals, with_polyak);
  }

 private:
  int64_t rows(int64_t prompts) const { return prompts * options_.generations; }
  BatchSizes evaluation_sizes() const { return {evaluation_chunk(), evaluation_chunk(), rows(sizes_.micro)}; }

  void reward(const Batch& prompts, const RolloutGenerator::Request& request, std::vector<Rollout>& rollouts,
              const std::string& suffix) {
    generator_.score(prompts, request, rollouts);
    for (const Rollout& rollout : rollouts) rewards_.add(rollout, suffix, statistics_);
  }

  // It speaks again each time that the wait has become ten times as long.
  void watch_signal(const Job& job) {
    if (tally_.groups_with_signal > 0) {
      steps_without_signal_ = 0;
      next_note_ = kStepsBeforeNote;
      return;
    }
    if (++steps_without_signal_ < next_note_) return;
    next_note_ *= 10;
    if (job.rank() != 0) return;
    note(fmt::format(
        "for {} steps no two completions of a prompt have differed in reward, so there is nothing to learn from. {}",
        steps_without_signal_,
        tally_.truncated == rows(prompts_.size())
            ? "This step's were all truncated, so a larger objective.max_new_tokens may help"
            : "The prompts may be too hard or too easy, or the reward wrong; log.rollouts shows them"));
  }

  // A sample for each completion of the step. Those of other replicas are empty.
  Batch as_rows(const std::vector<Rollout>& rollouts) const {
    Batch batch;
    for (const Rollout& rollout : rollouts) {
      while (batch.size() <= rows(rollout.sample) + rollout.generation) batch.add({});
      Row row{rollout.prompt, std::vector(rollout.prompt.size(), kNoTarget)};
      for (auto* ids : {&row.ids, &row.labels})
        ids->insert(ids->end(), rollout.completion.begin(), rollout.completion.end());
      batch.extend(row);
    }
    while (batch.size() < rows(prompts_.size())) batch.add({});
    return batch;
  }

  // Gives each mini-batch the tokens of all replicas, and their targets for its divisor. Returns the summed tallies.
  StepTally agree_on_step(LocalBatch& local, const StepTally& mine) {
    std::vector<MiniBatch>& minis = local.minis;
    std::vector<int64_t> counts;
    for (const Counts& own : local.counts_by_mini) counts.insert(counts.end(), {own.tokens, own.targets});
    counts.insert(counts.end(), {mine.failures, mine.groups_with_signal, mine.truncated});
    const Tensor on_host = host_tensor(counts.data(), std::ssize(counts));
    const Tensor on_device = counts_.head(on_host.rows);
    backend_.copy(on_device, on_host);
    replicas_.communicator->all_reduce(on_device).wait();
    backend_.copy(on_host, on_device);
    backend_.synchronize();
    for (size_t i = 0; i < minis.size(); ++i) {
      minis[i].tokens = counts[2 * i];
      minis[i].divisor = counts[2 * i + 1];
    }
    const std::span sums = std::span(counts).last(StepTally::kFields);
    return {sums[0], sums[1], sums[2]};
  }

  // The loss is divided by a mini-batch's targets, so each aggregation is a weight for a token that makes up for that.
  void send_advantages(const std::vector<Rollout>& rollouts, const std::vector<MiniBatch>& minis) {
    float* const start = advantages_on_host_.data<float>();
    float* next = start;
    for (const Rollout& rollout : rollouts) {
      const int64_t mini = rollout.sample / sizes_.mini;
      const int64_t completions = rows(std::min(sizes_.mini, prompts_.size() - mini * sizes_.mini));
      const int64_t length = options_.aggregation == GrpoOptions::Aggregation::kDrGrpo ? options_.max_new_tokens
                                                                                       : std::ssize(rollout.completion);
      const double weight = options_.aggregation == GrpoOptions::Aggregation::kTokenMean
                                ? 1
                                : static_cast<double>(minis[mini].divisor) / static_cast<double>(completions * length);
      for (size_t token = 0; token < rollout.completion.size(); ++token) {
        *next++ = static_cast<float>(rollout.advantage);
        *next++ = static_cast<float>(weight);
      }
    }
    backend_.copy(advantages_.elements(0, next - start), advantages_on_host_.head(next - start));
  }

  // The rows of a tensor of this replica's targets that go with a chunk of logits.
  static Tensor rows_for(const Outputs& logits, const Tensor& all) {
    return all.slice(logits.batch.first_target + logits.first, logits.values.rows);
  }
  float logit_scale() const { return 1 / options_.sampling.temperature; }

  void take_log_probabilities(const Tensor& out, const WeightView& weights, Pass pass, const LocalBatch& local) {
    pass.weights = weights;
    pass.rounds_as_training = true;  // or equal weights would not give equal probabilities
    pass.criterion = [&](const Outputs& logits, const LossSettings& /*settings*/) {
      backend_.objectives().log_probabilities({rows_for(logits, out), softmax_.take_stats(logits, logit_scale())});
    };
    local.evaluate(model_.passes(), pass);
  }

  void take_policy_loss(const Outputs& logits) {
    const Tensor token_weights = rows_for(logits, token_weights_);
    backend_.objectives().policy_loss({.token_weights = token_weights,
                                       .stats = softmax_.take_stats(logits, logit_scale()),
                                       .advantages = rows_for(logits, advantages_),
                                       .old = rows_for(logits, old_),
                                       .reference = rows_for(logits, reference_),
                                       .clip_low = static_cast<float>(options_.clip_low),
                                       .clip_high = static_cast<float>(options_.clip_high),
                                       .beta = static_cast<float>(options_.beta),
                                       .loss = statistics_["loss"],
                                       .divergence = statistics_["kl"],
                                       .clipped = statistics_["clipped"]});
    softmax_.take_gradient(logits, logit_scale(), token_weights);
  }

  GrpoOptions options_;
  const Config& config_;
  const Tokenizer& tokenizer_;
  ModelInstance& model_;
  Statistics& statistics_;
  Backend& backend_;
  Group replicas_;
  BatchSizes sizes_;  // in prompts
  RolloutGenerator generator_;
  RewardStatistics rewards_;
  Softmax softmax_;
  std::optional<Feed> feed_;
  Batch prompts_;
  StepTally tally_;  // of the last step, over all replicas
  int64_t steps_without_signal_ = 0;
  int64_t next_note_ = kStepsBeforeNote;
  Tensor counts_;  // each mini-batch's tokens and targets, and then the tally
  // For each target of this replica's share. See PolicyLoss.
  Tensor advantages_, advantages_on_host_, old_, reference_, token_weights_;
};

}  // namespace

ObjectiveOptions read_grpo(Section& objective, bool for_mlp) {
  if (for_mlp) objective.refuse("type", "grpo is only for transformers");
  const GrpoOptions grpo = read_grpo_options(objective);
  ObjectiveOptions options;
  options.sample_kind = SampleKind::kPrompts;
  options.generates = true;
  options.needs_reference = grpo.beta > 0;
  options.iterations = grpo.iterations;
  options.rows_per_sample = grpo.generations;
  const RewardStatistics rewards(grpo.rewards);
  options.statistics = {.on_host = rewards.names(), .on_device = {"loss", "kl", "clipped"}};
  options.metrics = rewards.fields();
  options.check_prompt = [grpo](const Json& record, int64_t tokens, int64_t seq_len) {
    if (const int64_t needed = tokens + grpo.max_new_tokens - 1; needed > seq_len)
      throw InputError("the prompt and objective.max_new_tokens need a data.seq_len of {}, not {}", needed, seq_len);
    for (const RewardOptions& reward : grpo.rewards) for_reward(reward, [&] { reward.check(record); });
  };
  options.make = [grpo](const ObjectiveParts& parts) { return std::make_unique<Grpo>(grpo, parts); };
  return options;
}

}  // namespace trainer
