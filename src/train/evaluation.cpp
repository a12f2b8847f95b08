#include "train/evaluation.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/process/wait.h"
#include "data/sampling/loader.h"

namespace trainer {
namespace {

// The totals of the set, or of as much of it as came before a vote to leave. Each chunk is read a reduction ahead of
// its use, since the ranks that split a model must all know that they have it before any of them starts on it.
Totals evaluate_set(const Mixture& samples, const Tensor& average, Engine& engine, Watchdog& watchdog,
                    std::exception_ptr& unreadable) {
  const int64_t size = engine.objective->evaluation_chunk();
  const auto chunk_from = [&](int64_t first) -> std::optional<SampleRange> {
    if (first >= samples.size()) return std::nullopt;
    return SampleRange{.first = first, .count = std::min(size, samples.size() - first)};
  };
  Statistics& statistics = engine.statistics;
  Loader loader(samples, /*shuffle=*/std::nullopt);
  const Batch* batch = nullptr;
  const auto advance_to = [&](int64_t next) {
    const Watchdog::Watch watch(watchdog, next > 0 ? Watchdog::Kind::kEvaluation : Watchdog::Kind::kExchange,
                                "the evaluation");
    statistics.clear();
    Counts counts;
    bool has_failed = false;
    try {
      if (batch != nullptr) counts = engine.objective->evaluate(*batch, next - size, average);
      if (const auto chunk = chunk_from(next)) batch = &loader.load(*chunk, chunk_from(next + size));
    } catch (const Error&) {
      unreadable = std::current_exception();
      has_failed = true;
    }
    // A set of a single chunk is always finished.
    statistics.start_reduction(
        counts, next > 0 || has_failed ? vote_on_stopping(engine.layout.mesh.world.index, has_failed) : Votes{});
    return statistics.wait(/*updates=*/0);
  };
  Totals totals = advance_to(0);
  for (int64_t first = 0; first < samples.size() && !agreed_ending(totals.votes()); first += size) {
    totals += advance_to(first + size);
  }
  return totals;
}

// Its noise is the same each time, so that what changes is what the model has learnt.
std::string preview(Engine& engine) {
  const SlowWork others_wait;
  const Recipe& recipe = engine.recipe;
  const PreviewOptions& options = *recipe.config.preview;
  const std::vector<int32_t> ids = recipe.tokenizer.encode_prompt(options.prompt);
  const Generator::Prompt prompt{ids, random_key(recipe.config.seed, Purpose::kSampling)};
  const Generator::Options settings{
      {static_cast<float>(options.temperature)}, options.max_new_tokens, recipe.tokenizer.stop_tokens()};
  return recipe.tokenizer.decode(engine.previewer->generate(engine.weights.flat(), {&prompt, 1}, settings).front());
}

}  // namespace

Evaluations evaluate(Engine& engine, Watchdog& watchdog, std::exception_ptr& unreadable) {
  const bool has_average = engine.optimizer && engine.optimizer->average();
  const Tensor average = has_average ? engine.gathered(*engine.optimizer->average(), engine.layout.dtype) : Tensor{};
  Evaluations results;
  for (const EvalSet& set : engine.recipe.corpus.eval) {
    const Totals totals = evaluate_set(set.samples, average, engine, watchdog, unreadable);
    if (totals.counts().samples < set.samples.size() || totals.votes().unreadable > 0)
      return {.cut_short = agreed_ending(totals.votes())};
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
