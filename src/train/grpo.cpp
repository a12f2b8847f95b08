// Group-relative policy optimisation: a step completes each prompt several times, and makes the completions that beat
// their group likelier. A group lies within one micro-batch, so only the number of tokens needs a collective.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "train/engine.h"
#include "train/rollouts.h"

namespace trainer {
namespace {

void find_advantages(std::span<Rollout> group, bool normalise) {
  const auto size = static_cast<double>(group.size());
  double sum = 0;
  for (const Rollout& rollout : group) sum += rollout.reward;
  double squares = 0;
  for (Rollout& rollout : group) {
    rollout.advantage = rollout.reward - sum / size;
    squares += rollout.advantage * rollout.advantage;
  }
  if (!normalise) return;
  for (Rollout& rollout : group) rollout.advantage /= std::sqrt(squares / (size - 1)) + 1e-6;
}

class Grpo final : public Objective {
 public:
  explicit Grpo(Engine& engine)
      : engine_(engine),
        config_(engine.recipe.config),
        options_(*config_.objective.grpo),
        replicas_(engine.layout.mesh.replicas),
        cut_{config_.batch.global, config_.batch.mini, engine.layout.micro},
        roller_(engine.recipe, *engine.transformer, engine.layout.dtype, rows(cut_.micro), replicas_, engine.backend,
                engine.memory) {
    if (engine.recipe.task != Task::kTrain) return;
    Memory& memory = engine.memory;
    feed_.emplace(Cut{rows(cut_.global), rows(cut_.mini), rows(cut_.micro)}, engine.recipe.sample_shape(),
                  engine.layout.mesh, engine.backend, memory);
    const int64_t minis = ceil_div(cut_.global, cut_.mini);
    const int64_t tokens = rows(cut_.largest_share(replicas_.count)) * config_.data.seq_len;
    credits_ = memory.take(Use::kInput, DType::kF32, tokens, 2);
    credits_on_host_ = memory.take_host(Use::kInput, DType::kF32, 2 * tokens);
    token_weights_ = memory.take(Use::kInput, DType::kF32, tokens);
    targets_ = memory.take(Use::kInput, DType::kI64, minis + 1);
    // A step's only update is of the weights that drew its completions.
    if (minis * options_.iterations > 1) old_ = memory.take(Use::kInput, DType::kF32, tokens);
    if (options_.beta > 0) {
      reference_ = memory.take(Use::kInput, DType::kF32, tokens);
      reference_weights_ = &engine.keep_first_weights();
    }
  }

  void prepare() override { roller_.prepare(); }
  void receive(const Batch& batch) override { prompts_ = batch; }

  Share begin_step(const StepContext& context, Pass& pass) override {
    const uint64_t key = random_bits(random_key(config_.seed, Purpose::kSampling), context.steps_done + 1);
    std::vector<Rollout> rollouts = context.spans.time(Span::kRollout, [&] {
      return roller_.complete(prompts_, pass.weights, {cut_, options_.generations, options_.sampling, key});
    });
    std::exception_ptr failure;
    context.spans.time(Span::kReward, [&] {
      try {
        reward(prompts_, rollouts, Statistic::kReward);
      } catch (const Error&) {
        failure = std::current_exception();
      }
    });
    Share share = feed_->send(as_rows(rollouts));
    share.counts.samples /= options_.generations;
    if (!context.spans.time(Span::kReduction, [&] { return agree_on_step(share.minis, failure != nullptr); })) {
      throw StepAbandoned{failure};
    }

    for (size_t first = 0; first < rollouts.size(); first += options_.generations) {
      find_advantages(std::span(rollouts).subspan(first, options_.generations),
                      options_.aggregation != GrpoOptions::Aggregation::kDrGrpo);
    }
    if (config_.log_rollouts) {
      write_rollouts(config_.output / "rollouts" / fmt::format("step-{}.jsonl", context.steps_done + 1), rollouts,
                     context.job);
    }
    send_credits(rollouts, share.minis);
    pass.logit_scale = 1 / options_.sampling.temperature;
    if (old_ || reference_) {
      const auto span = context.spans.open(Span::kReference);
      if (old_) take_log_probabilities(old_, pass.weights, pass, share);
      if (reference_) take_log_probabilities(reference_, reference_weights_->flat(), pass, share);
    }
    pass.judge = [this](const Tensor& tallies, int64_t first) { return judge(tallies, first); };
    return share;
  }

  Figures step_figures(const Totals& totals) const override {
    const int64_t completions = rows(totals.counts().samples);
    const int64_t judged = totals.counts().targets * options_.iterations;
    Figures figures = {{"loss", totals.mean(Statistic::kLoss, judged)},
                       {"reward", totals.mean(Statistic::kReward, completions)}};
    if (reference_) figures.push_back({"kl", totals.mean(Statistic::kDivergence, judged)});
    figures.push_back({"clipped_share", totals.mean(Statistic::kClipped, judged)});
    figures.push_back(
        {"completion_tokens", static_cast<double>(totals.counts().targets) / static_cast<double>(completions)});
    return figures;
  }

  int64_t evaluation_chunk() const override { return rows(cut_.micro) * replicas_.count; }

  Counts evaluate(const Batch& chunk, int64_t first, const Tensor& average) override {
    Roller::Request request{.cut = {chunk.size(), chunk.size(), rows(cut_.micro)},
                            .sampling = options_.sampling,
                            .key = random_bits(random_key(config_.seed, Purpose::kSampling), 0),
                            .first = first};
    request.sampling.temperature = static_cast<float>(options_.eval_temperature);
    std::vector<Rollout> rollouts = roller_.complete(chunk, engine_.weights.flat(), request);
    reward(chunk, rollouts, Statistic::kReward);
    Counts counts;
    for (const Rollout& rollout : rollouts) counts += {.samples = 1, .targets = std::ssize(rollout.completion)};
    if (average) {
      rollouts = roller_.complete(chunk, average, request);
      reward(chunk, rollouts, Statistic::kPolyakReward);
    }
    return counts;
  }

  Figures evaluation_figures(const Totals& totals, bool with_polyak) const override {
    Figures figures = {{"reward", totals.mean(Statistic::kReward, totals.counts().samples)}};
    if (with_polyak)
      figures.push_back({"reward_polyak", totals.mean(Statistic::kPolyakReward, totals.counts().samples)});
    return figures;
  }

 private:
  int64_t rows(int64_t prompts) const { return prompts * options_.generations; }

  void reward(const Batch& prompts, std::vector<Rollout>& rollouts, Statistic statistic) {
    roller_.score(prompts, rollouts);
    for (const Rollout& rollout : rollouts) engine_.statistics.add(statistic, static_cast<float>(rollout.reward));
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

  // Counts all replicas' targets, and returns whether each has its rewards.
  bool agree_on_step(std::vector<MiniBatch>& minis, bool failed) {
    std::vector<int64_t> counts(minis.size() + 1, failed ? 1 : 0);
    std::ranges::transform(minis, counts.begin(), &MiniBatch::targets);
    const Tensor on_host = host_tensor(counts.data(), std::ssize(counts));
    const Tensor on_device = targets_.head(on_host.rows);
    engine_.backend.copy(on_device, on_host);
    replicas_.communicator->all_reduce(on_device);
    replicas_.communicator->join();
    engine_.backend.copy(on_host, on_device);
    engine_.backend.synchronize();
    for (size_t i = 0; i < minis.size(); ++i) minis[i].targets = counts[i];
    return counts.back() == 0;
  }

  // The loop divides by a mini-batch's targets, so each aggregation is a weight for a token that makes up for that.
  void send_credits(const std::vector<Rollout>& rollouts, const std::vector<MiniBatch>& minis) {
    float* const start = credits_on_host_.data<float>();
    float* credit = start;
    for (const Rollout& rollout : rollouts) {
      const int64_t mini = rollout.sample / cut_.mini;
      const int64_t completions = rows(std::min(cut_.mini, prompts_.size() - mini * cut_.mini));
      const int64_t length = options_.aggregation == GrpoOptions::Aggregation::kDrGrpo ? options_.max_new_tokens
                                                                                       : std::ssize(rollout.completion);
      const double weight = options_.aggregation == GrpoOptions::Aggregation::kTokenMean
                                ? 1
                                : static_cast<double>(minis[mini].targets) / static_cast<double>(completions * length);
      credit = std::fill_n(credit, 2 * (rollout.prompt.size() - 1), 0.0F);
      for (size_t token = 0; token < rollout.completion.size(); ++token) {
        *credit++ = static_cast<float>(rollout.advantage);
        *credit++ = static_cast<float>(weight);
      }
    }
    engine_.backend.copy(credits_.elements(0, credit - start), credits_on_host_.head(credit - start));
  }

  void take_log_probabilities(const Tensor& out, const Tensor& weights, Pass pass, const Share& share) {
    pass.weights = weights;
    pass.judge = [&](const Tensor& tallies, int64_t first) {
      engine_.backend.objectives().log_probabilities({out.slice(first, tallies.size() / 4), tallies});
      return Tensor{};
    };
    for (const MiniBatch& mini : share.minis) {
      for (const MicroBatch& micro : mini.mine) engine_.model->evaluate(pass, micro);
    }
  }

  Tensor judge(const Tensor& tallies, int64_t first) {
    const auto part = [&](const Tensor& all) { return all.slice(first, tallies.size() / 4); };
    const Statistics& statistics = engine_.statistics;
    engine_.backend.objectives().policy_loss({.token_weights = part(token_weights_),
                                              .tallies = tallies,
                                              .credits = part(credits_),
                                              .old = part(old_),
                                              .reference = part(reference_),
                                              .clip_low = static_cast<float>(options_.clip_low),
                                              .clip_high = static_cast<float>(options_.clip_high),
                                              .beta = static_cast<float>(options_.beta),
                                              .loss = statistics[Statistic::kLoss],
                                              .divergence = statistics[Statistic::kDivergence],
                                              .clipped = statistics[Statistic::kClipped]});
    return part(token_weights_);
  }

  Engine& engine_;
  const Config& config_;
  const GrpoOptions& options_;
  Group replicas_;
  Cut cut_;  // in prompts
  Roller roller_;
  std::optional<Feed> feed_;
  const Weights* reference_weights_ = nullptr;
  Batch prompts_;
  Tensor targets_;  // of each mini-batch, and then the failures
  // For each token of this replica's share. See PolicyLoss.
  Tensor credits_, credits_on_host_, old_, reference_, token_weights_;
};

}  // namespace

std::unique_ptr<Objective> make_grpo(Engine& engine) { return std::make_unique<Grpo>(engine); }

}  // namespace trainer
