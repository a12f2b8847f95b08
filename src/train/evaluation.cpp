#include "train/evaluation.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "data/loader.h"

namespace trainer {
namespace {

bool must_leave(const Votes& votes) { return agreed_signal(votes) != 0 || votes.stop > 0 || votes.unreadable > 0; }

// The totals of the set, or of as much of it as came before a vote to leave.
Totals evaluate_set(const Mixture& samples, const Tensor& average, Engine& engine, const StopConditions& stop,
                    std::exception_ptr& unreadable) {
  const auto chunk_from = [&, size = engine.objective->evaluation_chunk()](int64_t first) -> std::optional<Stretch> {
    if (first >= samples.size()) return std::nullopt;
    return Stretch{.first = first, .count = std::min(size, samples.size() - first)};
  };
  Statistics& statistics = engine.statistics;
  Loader loader(samples, /*shuffle=*/std::nullopt);
  std::optional<Totals> totals;
  for (auto chunk = chunk_from(0); chunk && !(totals && must_leave(totals->votes()));) {
    const auto following = chunk_from(chunk->first + chunk->count);
    statistics.clear();
    std::optional<Counts> counts;
    try {
      counts = engine.objective->evaluate(loader.load(*chunk, following), chunk->first, average);
    } catch (const Error&) {
      unreadable = std::current_exception();
    }
    Votes votes = stop.vote();
    votes.unreadable = counts ? 0 : 1;
    statistics.start_reduction(counts.value_or(Counts{}), votes);
    const Totals part = statistics.wait(/*updates=*/0);
    totals ? * totals += part : totals.emplace(part);
    chunk = following;
  }
  return *totals;
}

// Its noise is the same each time, so that what changes is what the model has learnt.
std::string preview(Engine& engine) {
  const Recipe& recipe = engine.recipe;
  const PreviewOptions& options = *recipe.config.preview;
  const std::vector<int32_t> ids = recipe.tokenizer.encode_prompt(options.prompt);
  const Generator::Prompt prompt{ids, random_key(recipe.config.seed, Purpose::kSampling)};
  const Generator::Options settings{
      {static_cast<float>(options.temperature)}, options.max_new_tokens, recipe.tokenizer.stop_tokens()};
  return recipe.tokenizer.decode(engine.previewer->generate(engine.weights.flat(), {&prompt, 1}, settings).front());
}

}  // namespace

Evaluations evaluate(Engine& engine, const StopConditions& stop, std::exception_ptr& unreadable) {
  const bool has_average = engine.optimizer && engine.optimizer->average();
  const Tensor average = has_average ? engine.gathered(*engine.optimizer->average(), engine.layout.dtype) : Tensor{};
  Evaluations results;
  for (const EvalSet& set : engine.recipe.corpus.eval) {
    const Totals totals = evaluate_set(set.samples, average, engine, stop, unreadable);
    if (totals.counts().samples < set.samples.size() || totals.votes().unreadable > 0)
      return {.cut_short = totals.votes()};
    results.sets.push_back({set.name, totals.counts(), engine.objective->evaluation_figures(totals, has_average)});
  }
  if (engine.previewer && engine.layout.mesh.world.index == 0) results.preview = preview(engine);
  return results;
}

bool Evaluations::is_finite() const {
  const auto is_finite = [](const Figure& figure) { return std::isfinite(figure.value.value_or(0)); };
  return std::ranges::all_of(sets, [&](const Evaluation& set) { return std::ranges::all_of(set.figures, is_finite); });
}

void Evaluations::report(int64_t step, const Config& config, Log& log) const {
  for (const Evaluation& set : sets) log.eval(step, set);
  if (preview) log.sample(step, config.preview->prompt, *preview);
}

}  // namespace trainer
