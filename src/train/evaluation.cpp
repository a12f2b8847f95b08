#include "train/evaluation.h"

#include "data/loader.h"
#include "train/stopping.h"

namespace trainer {
namespace {

// The totals of the set, or of as much of it as came before a signal.
Totals evaluate_set(const Dataset& samples, const Tensor& average, Engine& engine) {
  const auto chunk_from = [&, size = engine.eval_feed->cut().global](int64_t first) -> std::optional<Stretch> {
    if (first >= samples.size()) return std::nullopt;
    return Stretch{.first = first, .count = std::min(size, samples.size() - first)};
  };
  Statistics& statistics = engine.statistics;
  Loader loader(samples, /*shuffle_seed=*/std::nullopt);
  std::optional<Totals> totals;
  for (auto chunk = chunk_from(0); chunk && !(totals && agreed_signal(totals->votes()) != 0);) {
    const auto following = chunk_from(chunk->first + chunk->count);
    const MiniBatch share = engine.eval_feed->send(loader.load(*chunk, following)).front();
    statistics.clear();
    for (const MicroBatch& micro : share.mine) {
      engine.model.evaluate({.weights = engine.weights.flat(), .loss = statistics.loss()}, micro);
      if (average) engine.model.evaluate({.weights = average, .loss = statistics.polyak_loss()}, micro);
    }
    const Totals part = statistics.reduce(share.my_counts, StopConditions{}.vote(), /*updates=*/0);
    totals ? * totals += part : totals.emplace(part);
    chunk = following;
  }
  return *totals;
}

}  // namespace

int evaluate(Engine& engine, int64_t step, Log& log) {
  const bool has_average = engine.optimizer && engine.optimizer->average();
  const Tensor average = has_average ? engine.gathered(*engine.optimizer->average(), engine.layout.dtype) : Tensor{};
  const std::vector<EvalSet>& sets = engine.recipe.corpus.eval;
  std::vector<Totals> results;
  for (const EvalSet& set : sets) {
    results.push_back(evaluate_set(set.samples, average, engine));
    if (results.back().counts().samples < set.samples.size()) return agreed_signal(results.back().votes());
  }
  for (size_t i = 0; i < sets.size(); ++i) log.eval(step, sets[i].name, results[i], has_average);
  return 0;
}

}  // namespace trainer
