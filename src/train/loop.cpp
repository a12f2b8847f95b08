#include "train/loop.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "train/evaluation.h"

namespace trainer {

Loop::Loop(Engine& engine, const Launch& launch, CheckpointWriter& checkpoints, FailureRecord& failure,
           Watchdog& watchdog, Spans& spans, Log& log, Job& job)
    : engine_(engine),
      config_(engine.recipe.config),
      timeline_(*engine.recipe.timeline),
      stop_after_(launch.stop_after),
      checkpoints_(checkpoints),
      failure_(failure),
      spans_(spans),
      log_(log),
      job_(job),
      events_(engine),
      stepper_(engine, spans, job),
      best_(engine.recipe),
      watchdog_(watchdog),
      clock_(launch.progress.clock),
      saved_step_(clock_.step),
      best_step_(launch.progress.best_step),
      evaluation_owed_(launch.progress.evaluation_owed),
      evaluation_logged_(launch.evaluation_logged) {}

int Loop::run() {
  try {
    return end(take_steps());
  } catch (const Overflow& overflow) {
    failure_.fail(clock_.step, saved_step_, overflow.what());
  }
}

Ending Loop::take_steps() {
  std::optional<Ending> ending = begin();
  try {
    while (!ending) ending = conclude(timed_step());
  } catch (const StepAbandoned& abandoned) {
    unreadable_ = abandoned.cause;
    ending = agreed_ending(agree_between_steps());
    save_now();
  }
  return *ending;
}

// Returns why no step follows, if none does.
std::optional<Ending> Loop::begin() {
  events_.fire(clock_.step, &Algorithm::fit_start);
  // An evaluation that is in the history is made again only for what depends on it, since the checkpoint is older.
  const bool has_effects = !config_.algorithms.empty() || best_.is_kept() || clock_.step == timeline_.total_steps();
  if (evaluation_logged_ && !has_effects) evaluation_owed_ = false;
  const bool was_owed = evaluation_owed_;
  if (const auto cut_short = evaluate_if_owed()) return cut_short;
  if (was_owed && clock_.step > 0) checkpoints_.amend(progress());
  if (const auto ending = decide_ending({})) return ending;

  unreadable_ = stepper_.fetch(clock_.step);
  if (const Votes votes = agree_between_steps(); votes.unreadable > 0) return agreed_ending(votes);
  settle_spans();
  return std::nullopt;
}

Votes Loop::vote() {
  if (!unreadable_) unreadable_ = log_.failure();
  Votes votes = vote_on_stopping(job_.rank(), /*cannot_read=*/unreadable_ != nullptr);
  votes.writing = checkpoints_.writing();
  votes.save = checkpoints_.is_due();
  return votes;
}

Votes Loop::agree_between_steps() {
  const Watchdog::Watch watch(watchdog_, Watchdog::Kind::kExchange, "a vote between steps");
  engine_.statistics.clear();
  engine_.statistics.start_reduction({}, vote());
  return engine_.statistics.wait(/*updates=*/0).votes();
}

// Also fetches the next step, and starts the one reduction of statistics and votes. Returns how many updates it has.
int64_t Loop::queue_step() {
  const auto span = spans_.open(Span::kGlobalStep);
  Stepper::Queued step = stepper_.queue(clock_.step);
  facts_ = std::move(step.facts);
  if (clock_.step + 1 < timeline_.total_steps()) unreadable_ = stepper_.fetch(clock_.step + 1);

  spans_.time(Span::kReduction, [&] { engine_.statistics.start_reduction(step.counts, vote()); });
  return step.updates;
}

// All that follows a step. Returns why it is the last, if it is.
std::optional<Ending> Loop::conclude(const Totals& totals) {
  stop_if_not_finite(totals);
  clock_.advance(totals);
  log_.reach(clock_.step);
  std::optional<Ending> ending = decide_ending(totals.votes());
  const bool reported = ending || is_due(config_.log_every);
  if (reported) report(totals);

  evaluation_owed_ = is_due(config_.eval_every) || clock_.step == timeline_.total_steps();
  const bool in_a_hurry = ending && (ending->signal != 0 || (ending->reason == "stopped" && totals.votes().stop > 0));
  // An evaluation may take long, and the job may be killed meanwhile.
  const bool saves_first = ending && !in_a_hurry && evaluation_owed_ && engine_.evaluates();
  if (saves_first) save(&CheckpointWriter::save_and_wait);
  if (const auto cut_short = in_a_hurry ? std::nullopt : evaluate_if_owed()) ending = cut_short;
  if ((!ending || ending->reason == "stopped") && events_.end_the_run(clock_.step)) ending = {"early_stopping"};
  if (ending && !reported) report(totals);
  if (!ending) {
    save_if_due(totals.votes());
  } else if (saves_first) {
    checkpoints_.amend(progress());
    checkpoints_.log(clock_.step);
  } else {
    save_now();
  }
  return ending;
}

Totals Loop::timed_step() {
  const auto started = std::chrono::steady_clock::now();
  const Watchdog::Watch watch(watchdog_, Watchdog::Kind::kStep, fmt::format("step {}", clock_.step + 1));
  before_step_ = progress();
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
  // The device refuses an update that is not finite. But an earlier one of the step, K-FAC or an algorithm may have
  // changed the state; then the next launch saves before it comes to this step.
  const bool is_unchanged =
      std::ranges::none_of(totals.gradient_norms(), finite) &&
      std::ranges::all_of(engine_.kept_states, [](const KeptState& kept) { return kept.name == "reference"; });
  engine_.optimizer->counters() = before_step_.counters;
  engine_.notebook = before_step_.notebook;
  try {
    is_unchanged ? save_now() : void(checkpoints_.finish());
  } catch (const Error& error) {
    if (job_.rank() == 0) note(error.what());
  }
  const bool loss_is_finite = finite(totals.per_target(Statistic::kLoss).value_or(0));
  failure_.fail(
      clock_.step + 1, saved_step_,
      fmt::format(
          "the {} is not finite at step {}{}; nothing of that step is saved. A lower optimizer.lr{} may help, and "
          "optimizer.non_finite = \"skip\" passes over such updates",
          loss_is_finite ? "gradient" : "loss", clock_.step + 1,
          loss_is_finite && config_.exact ? ", or is beyond the range of exact sums" : "",
          config_.model.mlp ? " or smaller inputs and answers" : ""));
}

std::optional<Ending> Loop::decide_ending(const Votes& votes) const {
  const bool finished = clock_.step >= timeline_.total_steps();
  const std::optional<Ending> agreed = agreed_ending(votes);
  if (agreed && agreed->signal != 0 && !(finished && !engine_.evaluates())) return agreed;
  if (finished) return Ending{"finished"};
  if (events_.end_the_run(clock_.step)) return Ending{"early_stopping"};
  if (!agreed && clock_.step >= stop_after_.value_or(INT64_MAX)) return Ending{"stopped"};
  return agreed;
}

void Loop::report(const Totals& totals) {
  const Figures of_objective = engine_.objective->step_figures(totals);
  facts_.figures.insert(facts_.figures.begin(), of_objective.begin(), of_objective.end());
  facts_.epoch = timeline_.epochs_in(clock_.step);
  // A GPU's times are known only once its step is over, too late for the statistics. So they go from host to host.
  facts_.times = RankTimings(job_.gather(RankTimings::entry(std::exchange(step_spans_, {}))));
  log_.step(clock_, totals, facts_);
}

// Returns what cut it short, if anything did.
std::optional<Ending> Loop::evaluate_if_owed() {
  const bool logged = std::exchange(evaluation_logged_, false);
  if (!evaluation_owed_ || !engine_.evaluates()) return std::nullopt;
  events_.fire(clock_.step, &Algorithm::before_evaluation);
  const Evaluations results = spans_.time(Span::kEvaluation, [&] { return evaluate(engine_, watchdog_, unreadable_); });
  evaluation_owed_ = results.cut_short.has_value();
  if (results.cut_short) return results.cut_short;
  evaluation_is_finite_ = results.is_finite();
  if (!logged) results.report(clock_.step, config_, log_);
  events_.fire(clock_.step, &Algorithm::after_evaluation, results.sets, engine_.notebook);
  if (clock_.step > 0 && best_.is_beaten_by(clock_.step, results.sets, engine_.notebook)) best_step_ = clock_.step;
  return std::nullopt;
}

// A last evaluation that was not finite stays owed, so that the next launch does not take the run for a success.
Progress Loop::progress() const {
  const bool is_final = clock_.step == timeline_.total_steps() || events_.end_the_run(clock_.step);
  const bool is_owed = (evaluation_owed_ || (is_final && !evaluation_is_finite_)) && engine_.evaluates();
  return {clock_, engine_.optimizer->counters(), is_owed, engine_.notebook, best_step_, is_final};
}

void Loop::save(void (CheckpointWriter::*how)(const Progress&)) {
  const auto span = spans_.open(Span::kCheckpoint);
  events_.fire(clock_.step, &Algorithm::before_checkpoint, engine_.notebook);
  (checkpoints_.*how)(progress());
  saved_step_ = clock_.step;
  events_.fire(clock_.step, &Algorithm::after_checkpoint);
}

void Loop::save_if_due(const Votes& votes) {
  if (is_due(config_.checkpoint.every) || votes.save > 0 || best_step_ == clock_.step ||
      failure_.step() == clock_.step + 1) {
    save(&CheckpointWriter::start);
  } else if (checkpoints_.pending() && votes.writing == 0 &&
             !spans_.time(Span::kCheckpoint, [&] { return checkpoints_.finish(); })) {
    // A run that cannot save must not go on as if it could.
    save_now();
  }
}

void Loop::save_now() {
  if (saved_step_ == clock_.step && checkpoints_.finish()) return;
  save(&CheckpointWriter::save_and_wait);
  checkpoints_.log(clock_.step);
}

void Loop::fail_unless_trained() {
  if (2 * clock_.skipped > clock_.updates) {
    failure_.fail(
        clock_.step, saved_step_,
        fmt::format("the run has failed: {} of its {} were skipped as not finite. A lower optimizer.lr may help",
                    with_commas(clock_.skipped), counted(clock_.updates, "update")));
  }
  if (!evaluation_is_finite_)
    failure_.fail(clock_.step, saved_step_,
                  "the run has failed: its last evaluation is not finite. A lower optimizer.lr may help");
}

int Loop::end(const Ending& ending) {
  job_.barrier();  // a rank that fails ends the others, so rank 0 must have published the checkpoint
  if (ending.reason == "finished" || ending.reason == "early_stopping") fail_unless_trained();
  if (clock_.step >= failure_.step()) failure_.clear();
  if (ending.reason == "error") {
    // The ranks that could not read, score or log say why. All is saved, so the run goes on from here once that is
    // mended.
    if (unreadable_) std::rethrow_exception(unreadable_);
    return kExitBadInput;
  }
  events_.fire(clock_.step, &Algorithm::fit_end);
  settle_spans();
  log_.end(clock_.step, ending.reason, RankTimings(job_.gather(RankTimings::entry(spans_.total()))));
  return ending.signal != 0 ? 128 + ending.signal : 0;
}

bool Loop::is_due(const std::optional<Length>& every) const { return every && timeline_.is_due(*every, clock_.step); }

}  // namespace trainer
