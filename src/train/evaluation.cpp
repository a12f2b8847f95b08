#include "train/evaluation.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/process/wait.h"
#include "data/sampling/loader.h"

namespace trainer {

Evaluator::Evaluator(Objective& objective, const ObjectiveParts& parts)
    : recipe_(parts.recipe),
      rank_(parts.layout.mesh.world.index),
      model_(parts.model),
      objective_(objective),
      statistics_(parts.statistics) {
  if (std::ranges::any_of(recipe_.corpus.eval, [](const EvalSet& set) { return set.questions != nullptr; }))
    multiple_choice_.emplace(parts);
  if (!recipe_.config.preview) return;
  const Generator::Capacity capacity{parts.layout.dtype, 1, recipe_.config.data.seq_len, /*shares_scratch=*/true,
                                     parts.layout.mesh.data_parallel};
  previewer_.emplace(model_.transformer_layers(), capacity, parts.backend, parts.memory);
}

void Evaluator::prepare() {
  if (previewer_) previewer_->prepare();
}

// The totals of the set, or of as much of it as came before a vote to leave. Each chunk is read a reduction ahead of
// its use, since the ranks that split a model must all know that they have it before any of them starts on it.
Totals Evaluator::evaluate_set(const Mixture& samples, const WeightView* average, Watchdog& watchdog,
                               std::exception_ptr& unreadable) {
  const int64_t size = objective_.evaluation_chunk();
  const auto chunk_from = [&](int64_t first) -> std::optional<SampleRange> {
    if (first >= samples.size()) return std::nullopt;
    return SampleRange{.first = first, .count = std::min(size, samples.size() - first)};
  };
  Loader loader(samples, /*shuffle=*/std::nullopt, [this](int64_t sample) { return objective_.evaluates(sample); });
  const Batch* batch = nullptr;
  const auto advance_to = [&](int64_t next) {
    const Watchdog::Watch watch(watchdog, next > 0 ? Watchdog::Kind::kEvaluation : Watchdog::Kind::kExchange,
                                "the evaluation");
    statistics_.clear();
    Counts counts;
    bool has_failed = false;
    try {
      if (batch != nullptr) counts = objective_.evaluate(*batch, next - size, average);
      if (const auto chunk = chunk_from(next)) batch = &loader.load(*chunk, chunk_from(next + size));
    } catch (const Error&) {
      unreadable = std::current_exception();
      has_failed = true;
    }
    // A set of a single chunk is always finished.
    statistics_.start_reduction(counts, next > 0 || has_failed ? vote_on_stopping(rank_, has_failed) : Votes{});
    return statistics_.wait(/*updates=*/0);
  };
  Totals totals = advance_to(0);
  for (int64_t first = 0; first < samples.size() && !agreed_ending(totals.votes()); first += size) {
    totals += advance_to(first + size);
  }
  return totals;
}

// Its noise is the same each time, so that what changes is what the model has learnt.
std::string Evaluator::preview() {
  const SlowWork others_wait;
  const PreviewOptions& options = *recipe_.config.preview;
  const std::vector<int32_t> ids = recipe_.encode_preview();
  const Generator::Prompt prompt{ids, random_key(recipe_.config.seed, Purpose::kSampling)};
  const Generator::Options settings{
      {static_cast<float>(options.temperature)}, options.max_new_tokens, recipe_.tokenizer.stop_tokens()};
  return recipe_.tokenizer.decode(previewer_->generate(model_.weights(), {&prompt, 1}, settings).front());
}

Evaluations Evaluator::evaluate(const State* average, Watchdog& watchdog, std::exception_ptr& unreadable) {
  model_.finish_gather();
  const bool has_average = average != nullptr;
  const WeightView averaged = has_average ? model_.view_of(*average) : WeightView{};
  Evaluations results;
  for (const EvalSet& set : recipe_.corpus.eval) {
    const WeightView* also = has_average ? &averaged : nullptr;
    const Totals totals = set.questions ? multiple_choice_->evaluate(*set.questions, also, watchdog)
                                        : evaluate_set(set.samples, also, watchdog, unreadable);
    if (totals.counts().samples < set.samples.size() || totals.votes().unreadable > 0)
      return {.cut_short = agreed_ending(totals.votes())};
    results.sets.push_back({set.name, totals.counts(),
                            set.questions ? MultipleChoice::metrics(totals, has_average)
                                          : objective_.evaluation_metrics(totals, has_average)});
  }
  if (previewer_ && rank_ == 0) {
    results.preview = preview();
    results.preview_is_reply = recipe_.preview_is_reply();
  }
  if (previewer_) previewer_->wait_for_replicas(model_.weights());
  return results;
}

bool Evaluations::is_finite() const {
  const auto is_finite = [](const Metric& metric) { return std::isfinite(metric.value.value_or(0)); };
  return std::ranges::all_of(sets, [&](const Evaluation& set) { return std::ranges::all_of(set.metrics, is_finite); });
}

void Evaluations::report(int64_t step, const Config& config, Log& log) const {
  for (const Evaluation& set : sets) log.eval(step, set);
  if (preview) log.sample(step, *config.preview->prompt, *preview, preview_is_reply);
}

}  // namespace trainer
