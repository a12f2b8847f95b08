#include "train/loop.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "train/evaluation.h"

namespace trainer {

Loop::Loop(Engine& engine, const Progress& progress, bool evaluation_logged, const StopConditions& stop,
           CheckpointWriter& checkpoints, Spans& spans, Log& log, Job& job)
    : engine_(engine),
      config_(engine.recipe.config),
      timeline_(*engine.recipe.timeline),
      stop_(stop),
      checkpoints_(checkpoints),
      spans_(spans),
      log_(log),
      job_(job),
      events_(engine),
      stepper_(engine, spans, job),
      clock_(progress.clock),
      saved_step_(clock_.step),
      evaluation_owed_(progress.evaluation_owed),
      evaluation_logged_(evaluation_logged) {}

int Loop::run() {
  events_.fire(clock_.step, &Algorithm::fit_start);
  std::optional<Ending> ending = evaluate_if_owed();
  if (!ending) ending = decide_ending({});
  if (!ending) {
    if (const std::exception_ptr unreadable = stepper_.fetch(clock_.step)) std::rethrow_exception(unreadable);
    settle_spans();
  }
  try {
    while (!ending) ending = conclude(timed_step());
  } catch (const StepAbandoned& abandoned) {
    unreadable_ = abandoned.cause;
    ending = {"error"};
    saved_step_ == clock_.step ? checkpoints_.finish() : save({}, /*is_last=*/true);
  }
  return end(*ending);
}

// Also fetches the next step, and starts the one reduction of statistics and votes. Returns how many updates it has.
int64_t Loop::queue_step() {
  const auto span = spans_.open(Span::kGlobalStep);
  Stepper::Queued step = stepper_.queue(clock_.step);
  facts_ = std::move(step.facts);
  if (clock_.step + 1 < timeline_.total_steps()) unreadable_ = stepper_.fetch(clock_.step + 1);

  Votes votes = stop_.vote();
  votes.unreadable = unreadable_ != nullptr;
  votes.writing = checkpoints_.writing();
  spans_.time(Span::kReduction, [&] { engine_.statistics.start_reduction(step.counts, votes); });
  return step.updates;
}

// All that follows a step. Returns why it is the last, if it is.
std::optional<Loop::Ending> Loop::conclude(const Totals& totals) {
  stop_if_not_finite(totals);
  clock_.advance(totals);
  log_.reach(clock_.step);
  std::optional<Ending> ending = decide_ending(totals.votes());
  const bool reported = ending || is_due(config_.log_every);
  if (reported) report(totals);

  evaluation_owed_ = is_due(config_.eval_every) || clock_.step == timeline_.total_steps();
  const bool in_a_hurry = ending && (ending->signal != 0 || (ending->reason == "stopped" && totals.votes().stop > 0));
  if (const auto cut_short = in_a_hurry ? std::nullopt : evaluate_if_owed()) ending = cut_short;
  if ((!ending || ending->reason == "stopped") && events_.end_the_run(clock_.step)) ending = {"early_stopping"};
  if (ending && !reported) report(totals);
  save(totals.votes(), ending.has_value());
  return ending;
}

Totals Loop::timed_step() {
  const auto started = std::chrono::steady_clock::now();
  Totals totals = engine_.statistics.wait(queue_step());
  const SpanSeconds unreported = std::exchange(step_spans_, spans_.settle());
  // These lie between steps, and would seldom be seen if only the step just after them could report them.
  for (const Span span : {Span::kEvaluation, Span::kCheckpoint}) step_spans_[span] += unreported[span];
  facts_.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  return totals;
}

void Loop::settle_spans() {
  engine_.backend.synchronize();
  spans_.settle();
}

void Loop::stop_if_not_finite(const Totals& totals) {
  const auto finite = [](double value) { return std::isfinite(value); };
  if (config_.optimizer.skip_non_finite || std::ranges::all_of(totals.gradient_norms(), finite)) return;
  checkpoints_.finish();
  const bool loss_is_finite = finite(totals.per_target(Statistic::kLoss).value_or(0));
  throw Error(
      "the {} is not finite at step {}{}; nothing of that step is saved. A lower optimizer.lr{} may help, and "
      "optimizer.non_finite = \"skip\" passes over such updates",
      loss_is_finite ? "gradient" : "loss", clock_.step + 1,
      loss_is_finite && config_.exact ? ", or is beyond the range of exact sums" : "",
      config_.model.mlp ? " or smaller inputs and answers" : "");
}

std::optional<Loop::Ending> Loop::decide_ending(const Votes& votes) const {
  const bool finished = clock_.step >= timeline_.total_steps();
  const int signal = agreed_signal(votes);
  if (signal != 0 && !(finished && !engine_.evaluates())) return Ending{"signal", signal};
  if (finished) return Ending{"finished"};
  if (votes.unreadable > 0) return Ending{"error"};
  if (events_.end_the_run(clock_.step)) return Ending{"early_stopping"};
  if (votes.stop > 0 || clock_.step >= stop_.after_step.value_or(INT64_MAX)) return Ending{"stopped"};
  return std::nullopt;
}

void Loop::report(const Totals& totals) {
  const Figures of_objective = engine_.objective->step_figures(totals);
  facts_.figures.insert(facts_.figures.begin(), of_objective.begin(), of_objective.end());
  facts_.epoch = timeline_.epochs_in(clock_.step);
  // A GPU's times are known only once its step is over, too late for the statistics. So they go from host to host.
  facts_.times = TimeSheet(job_.gather(TimeSheet::entry(std::exchange(step_spans_, {}))));
  log_.step(clock_, totals, facts_);
}

// Returns what cut it short, if anything did.
std::optional<Loop::Ending> Loop::evaluate_if_owed() {
  const bool logged = std::exchange(evaluation_logged_, false);
  if (!evaluation_owed_ || !engine_.evaluates()) return std::nullopt;
  events_.fire(clock_.step, &Algorithm::before_evaluation);
  const Evaluations results = spans_.time(Span::kEvaluation, [&] { return evaluate(engine_, stop_, unreadable_); });
  evaluation_owed_ = results.cut_short.has_value();
  if (const auto& votes = results.cut_short) {
    const int signal = agreed_signal(*votes);
    return Ending{signal != 0 ? "signal" : votes->unreadable > 0 ? "error" : "stopped", signal};
  }
  evaluation_is_finite_ = results.is_finite();
  if (!logged) results.report(clock_.step, config_, log_);
  events_.fire(clock_.step, &Algorithm::after_evaluation, results.sets, engine_.notebook);
  return std::nullopt;
}

void Loop::save(const Votes& votes, bool is_last) {
  const bool saves = is_last || is_due(config_.checkpoint_every);
  const bool can_publish = checkpoints_.pending() && votes.writing == 0;
  if (!saves && !can_publish) return;
  const auto span = spans_.open(Span::kCheckpoint);
  if (!saves) return checkpoints_.finish();
  events_.fire(clock_.step, &Algorithm::before_checkpoint, engine_.notebook);
  const Progress progress{clock_, engine_.optimizer->counters(), evaluation_owed_ && engine_.evaluates(),
                          engine_.notebook};
  is_last ? checkpoints_.save_and_wait(progress) : checkpoints_.start(progress);
  saved_step_ = clock_.step;
  events_.fire(clock_.step, &Algorithm::after_checkpoint);
}

void Loop::fail_unless_trained() const {
  if (2 * clock_.skipped > clock_.updates) {
    throw Error("the run has failed: {} of its {} were skipped as not finite. A lower optimizer.lr may help",
                with_commas(clock_.skipped), counted(clock_.updates, "update"));
  }
  if (!evaluation_is_finite_)
    throw Error("the run has failed: its last evaluation is not finite. A lower optimizer.lr may help");
}

int Loop::end(const Ending& ending) {
  job_.all_gather("");  // a rank that fails ends the others, so rank 0 must have published the checkpoint
  if (ending.reason == "finished" || ending.reason == "early_stopping") fail_unless_trained();
  if (ending.reason == "error") {
    // The ranks that could not read or score say why. All is saved, so the run goes on from here once that is mended.
    if (unreadable_) std::rethrow_exception(unreadable_);
    return kExitBadInput;
  }
  events_.fire(clock_.step, &Algorithm::fit_end);
  settle_spans();
  log_.end(clock_.step, ending.reason, TimeSheet(job_.gather(TimeSheet::entry(spans_.total()))));
  return ending.signal != 0 ? 128 + ending.signal : 0;
}

bool Loop::is_due(const std::optional<Length>& every) const { return every && timeline_.is_due(*every, clock_.step); }

}  // namespace trainer
