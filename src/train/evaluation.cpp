#include "train/evaluation.h"

#include "base/error.h"
#include "data/loader.h"

namespace trainer {
namespace {

bool must_leave(const Votes& votes) { return agreed_signal(votes) != 0 || votes.stop > 0 || votes.unreadable > 0; }

// The totals of the set, or of as much of it as came before a vote to leave.
Totals evaluate_set(const Mixture& samples, const Tensor& average, Engine& engine, const StopConditions& stop,
                    std::exception_ptr& unreadable) {
  const auto chunk_from = [&, size = engine.eval_feed->cut().global](int64_t first) -> std::optional<Stretch> {
    if (first >= samples.size()) return std::nullopt;
    return Stretch{.first = first, .count = std::min(size, samples.size() - first)};
  };
  Statistics& statistics = engine.statistics;
  Loader loader(samples, /*shuffle=*/std::nullopt);
  std::optional<Totals> totals;
  for (auto chunk = chunk_from(0); chunk && !(totals && must_leave(totals->votes()));) {
    const auto following = chunk_from(chunk->first + chunk->count);
    MiniBatch share;
    bool could_read = true;
    try {
      share = engine.eval_feed->send(loader.load(*chunk, following)).front();
    } catch (const Error&) {
      unreadable = std::current_exception();
      could_read = false;
    }
    statistics.clear();
    for (const MicroBatch& micro : share.mine) {
      engine.model.evaluate({.weights = engine.weights.flat(), .loss = statistics.loss()}, micro);
      if (average) engine.model.evaluate({.weights = average, .loss = statistics.polyak_loss()}, micro);
    }
    Votes votes = stop.vote();
    votes.unreadable = could_read ? 0 : 1;
    const Totals part = statistics.reduce(share.my_counts, votes, /*updates=*/0);
    totals ? * totals += part : totals.emplace(part);
    chunk = following;
  }
  return *totals;
}

}  // namespace

std::optional<Votes> evaluate(Engine& engine, int64_t step, const StopConditions& stop, Log& log,
                              std::exception_ptr& unreadable) {
  const bool has_average = engine.optimizer && engine.optimizer->average();
  const Tensor average = has_average ? engine.gathered(*engine.optimizer->average(), engine.layout.dtype) : Tensor{};
  const std::vector<EvalSet>& sets = engine.recipe.corpus.eval;
  std::vector<Totals> results;
  for (const EvalSet& set : sets) {
    results.push_back(evaluate_set(set.samples, average, engine, stop, unreadable));
    const Totals& result = results.back();
    if (result.counts().samples < set.samples.size() || result.votes().unreadable > 0) return result.votes();
  }
  for (size_t i = 0; i < sets.size(); ++i) log.eval(step, sets[i].name, results[i], has_average);
  return std::nullopt;
}

}  // namespace trainer
