// Learning from the targets or answers that the data has.
#include <cmath>

#include "objectives/softmax.h"

namespace trainer {
namespace {

constexpr std::string_view kPerplexity = "perplexity";

// Absent where it overflows, since a finite loss is no failure.
std::optional<double> perplexity(const Totals& totals, const std::string& field) {
  const double value = std::exp(totals.per_target("loss" + field.substr(kPerplexity.size())).value_or(NAN));
  return std::isfinite(value) ? std::optional(value) : std::nullopt;
}

class Supervised final : public Objective {
 public:
  explicit Supervised(const ObjectiveParts& parts)
      : config_(parts.recipe.config), model_(parts.model), statistics_(parts.statistics), backend_(parts.backend) {
    const Layout& layout = parts.layout;
    const auto feed = [&](int64_t global, int64_t mini, int64_t group) {
      return Feed({global, mini, layout.micro, group}, parts.recipe, layout.mesh, parts.backend, parts.memory);
    };
    // Evaluation has no batch size of its own, so it takes one that keeps every replica busy.
    chunk_ = round_up(config_.batch.global, layout.micro * layout.mesh.data_parallel.count);
    if (!parts.recipe.corpus.eval.empty()) eval_feed_.emplace(feed(chunk_, chunk_, 1));
    if (parts.recipe.task == Task::kTrain)
      train_feed_.emplace(feed(config_.batch.global, config_.batch.mini, config_.batch.group));
    if (parts.recipe.model.transformer) softmax_.emplace(parts);
  }

  bool trains_on(int64_t sample) const override { return train_feed_->takes(sample); }

  std::vector<Counts> receive(const Batch& batch) override {
    next_ = train_feed_->send(batch);
    return next_.counts_by_mini;
  }

  LocalBatch begin_step(const StepContext& context, Pass& pass) override {
    next_.divide_by(&Counts::targets, context.minis);
    pass = with_loss(pass, "");
    measured_polyak_ = config_.polyak && (context.steps_done + 1) % config_.polyak->loss_every == 0;
    if (measured_polyak_) {
      const auto span = context.spans.open(Span::kPolyak);
      Pass of_average = with_loss(pass, "_polyak");
      of_average.weights = model_.view_of(*context.average);
      next_.evaluate(model_.passes(), of_average);
    }
    return std::move(next_);
  }

  Metrics step_metrics(const Totals& totals) const override {
    Metrics metrics = evaluation_metrics(totals, measured_polyak_);
    if (softmax_) std::erase_if(metrics, [](const Metric& metric) { return !metric.name.starts_with("loss"); });
    return metrics;
  }

  int64_t evaluation_chunk() const override { return chunk_; }
  bool evaluates(int64_t sample) const override { return eval_feed_->takes(sample); }

  Counts evaluate(const Batch& chunk, int64_t /*first*/, const WeightView* average) override {
    const LocalBatch local = eval_feed_->send(chunk);
    local.evaluate(model_.passes(), for_evaluation(model_.weights(), ""));
    if (average != nullptr) local.evaluate(model_.passes(), for_evaluation(*average, "_polyak"));
    return local.counts;
  }

  Metrics evaluation_metrics(const Totals& totals, bool with_polyak) const override {
    Metrics metrics;
    for (const std::string& name : config_.objective.evaluation_fields(with_polyak))
      metrics.push_back({name, name.starts_with(kPerplexity) ? perplexity(totals, name) : totals.per_target(name)});
    return metrics;
  }

 private:
  // Each metric is the mean of the statistic of its name. The pass adds to those whose names end in `suffix`.
  Pass with_loss(Pass pass, const char* suffix) const {
    const std::vector<std::string>& metrics = config_.objective.metrics;
    pass.criterion = std::bind_front(&Supervised::take_loss, this);
    pass.loss.likelihood = config_.objective.likelihood;
    pass.loss.sum = statistics_[metrics[0] + suffix];
    if (!softmax_) pass.loss.score = statistics_[metrics[1] + suffix];
    return pass;
  }

  Pass for_evaluation(const WeightView& weights, const std::string& suffix) const {
    Pass pass = with_loss({weights}, suffix.c_str());
    if (!softmax_) return pass;
    pass.criterion = [this, correct = statistics_["token_accuracy" + suffix]](const Outputs& logits,
                                                                              const LossSettings& settings) {
      softmax_->cross_entropy(logits, settings);
      softmax_->count_correct(logits, correct);
    };
    return pass;
  }

  void take_loss(const Outputs& outputs, const LossSettings& settings) const {
    if (softmax_) return softmax_->cross_entropy(outputs, settings);
    backend_.objectives().example_loss({.kind = settings.likelihood,
                                        .loss = settings.sum,
                                        .score = settings.score,
                                        .outputs = outputs.values,
                                        .answers = outputs.batch.answers,
                                        .smoothing = settings.smoothing,
                                        .z_loss = settings.z_loss,
                                        .gradient_scale = outputs.gradient_scale,
                                        .places = settings.draw_key ? outputs.batch.places : Tensor{},
                                        .key = settings.draw_key.value_or(0)});
  }

  const Config& config_;
  ModelInstance& model_;
  const Statistics& statistics_;
  Backend& backend_;
  std::optional<Softmax> softmax_;  // for a transformer
  int64_t chunk_;
  std::optional<Feed> train_feed_;
  std::optional<Feed> eval_feed_;
  LocalBatch next_;  // already on its way to the device
  bool measured_polyak_ = false;
};

ObjectiveOptions supervised(Likelihood likelihood, bool for_mlp) {
  ObjectiveOptions options;
  options.sample_kind = for_mlp ? SampleKind::kExamples : SampleKind::kTokens;
  options.likelihood = likelihood;
  options.metrics = {"loss"};
  if (for_mlp) options.metrics.emplace_back(likelihood == Likelihood::kSoftmax ? "accuracy" : "mse");
  if (!for_mlp) options.metrics.emplace_back("token_accuracy");
  options.statistics.on_device = options.evaluation_fields(/*with_polyak=*/true);
  if (!for_mlp) options.metrics.emplace(options.metrics.begin() + 1, kPerplexity);
  options.make = [](const ObjectiveParts& parts) { return std::make_unique<Supervised>(parts); };
  return options;
}

}  // namespace

ObjectiveOptions read_cross_entropy(Section& /*objective*/, bool for_mlp) {
  return supervised(Likelihood::kSoftmax, for_mlp);
}

ObjectiveOptions read_sigmoid_cross_entropy(Section& objective, bool for_mlp) {
  if (!for_mlp) objective.refuse("type", "sigmoid_cross_entropy is only for MLPs");
  return supervised(Likelihood::kSigmoid, for_mlp);
}

ObjectiveOptions read_mse(Section& objective, bool for_mlp) {
  if (!for_mlp) objective.refuse("type", "mse is only for MLPs");
  return supervised(Likelihood::kGaussian, for_mlp);
}

}  // namespace trainer
