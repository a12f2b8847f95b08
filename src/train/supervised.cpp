// Learning from the targets or answers that the data has.
#include "train/engine.h"

namespace trainer {
namespace {

class Supervised final : public Objective {
 public:
  explicit Supervised(Engine& engine) : engine_(engine), config_(engine.recipe.config) {
    const Layout& layout = engine.layout;
    const auto feed = [&](int64_t global, int64_t mini) {
      return Feed({global, mini, layout.micro}, engine.recipe.sample_shape(), layout.mesh, engine.backend,
                  engine.memory);
    };
    // Evaluation has no batch size of its own, so it takes one that keeps every replica busy.
    chunk_ = round_up(config_.batch.global, layout.micro * layout.mesh.replicas.count);
    if (!engine.recipe.corpus.eval.empty()) eval_feed_.emplace(feed(chunk_, chunk_));
    if (engine.recipe.task == Task::kTrain) train_feed_.emplace(feed(config_.batch.global, config_.batch.mini));
  }

  void receive(const Batch& batch) override { next_ = train_feed_->send(batch); }

  Share begin_step(const StepContext& context, Pass& pass) override {
    pass.score = engine_.statistics[Statistic::kScore];
    measured_polyak_ = config_.polyak && (context.steps_done + 1) % config_.polyak->loss_every == 0;
    if (measured_polyak_) {
      const auto span = context.spans.open(Span::kPolyak);
      add_up(next_, of_average(pass, engine_.gathered(*engine_.optimizer->average(), engine_.layout.dtype)));
    }
    return std::move(next_);
  }

  Figures step_figures(const Totals& totals) const override { return evaluation_figures(totals, measured_polyak_); }

  int64_t evaluation_chunk() const override { return chunk_; }

  Counts evaluate(const Batch& chunk, int64_t /*first*/, const Tensor& average) override {
    const Share share = eval_feed_->send(chunk);
    const Pass pass{.weights = engine_.weights.flat(),
                    .loss = engine_.statistics[Statistic::kLoss],
                    .score = engine_.statistics[Statistic::kScore]};
    add_up(share, pass);
    if (average) add_up(share, of_average(pass, average));
    return share.counts;
  }

  Figures evaluation_figures(const Totals& totals, bool with_polyak) const override {
    Figures figures;
    const auto add = [&](const std::string& name, Statistic of_weights, Statistic of_average) {
      figures.push_back({name, totals.per_target(of_weights)});
      if (with_polyak) figures.push_back({name + "_polyak", totals.per_target(of_average)});
    };
    add("loss", Statistic::kLoss, Statistic::kPolyakLoss);
    if (!config_.objective.score.empty()) add(config_.objective.score, Statistic::kScore, Statistic::kPolyakScore);
    return figures;
  }

 private:
  Pass of_average(Pass pass, const Tensor& average) const {
    pass.weights = average;
    pass.loss = engine_.statistics[Statistic::kPolyakLoss];
    pass.score = engine_.statistics[Statistic::kPolyakScore];
    return pass;
  }

  void add_up(const Share& share, const Pass& pass) {
    for (const MiniBatch& mini : share.minis) {
      for (const MicroBatch& micro : mini.mine) engine_.model->evaluate(pass, micro);
    }
  }

  Engine& engine_;
  const Config& config_;
  int64_t chunk_;
  std::optional<Feed> train_feed_;
  std::optional<Feed> eval_feed_;
  Share next_;  // already on its way to the device
  bool measured_polyak_ = false;
};

}  // namespace

std::unique_ptr<Objective> make_supervised(Engine& engine) { return std::make_unique<Supervised>(engine); }

}  // namespace trainer
