// The training loop: it takes steps, and between them reports, evaluates, saves and decides whether to go on.
#pragma once

#include <exception>

#include "checkpoint/best_evaluation.h"
#include "checkpoint/checkpoint_writer.h"
#include "checkpoint/failure_record.h"
#include "comm/watchdog.h"
#include "train/evaluation.h"
#include "train/stepper.h"
#include "train/stopping.h"

namespace trainer {

class Loop {
 public:
  struct Launch {
    Progress progress;
    bool evaluation_logged = false;  // the history has the records of the evaluation that is owed
    std::optional<int64_t> stop_after;
  };
  struct Parts {
    Stepper& stepper;
    Evaluator& evaluator;
    TrainingState& state;
    const Events& events;
    Statistics& statistics;
    Backend& backend;
    CheckpointWriter& checkpoints;
    FailureRecord& failure;
    Watchdog& watchdog;
    Spans& spans;
    Log& log;
  };
  Loop(const Recipe& recipe, const Launch& launch, const Parts& parts, Job& job);

  // Trains until the end or an agreed stop, saves, and returns the exit status. Collective.
  int run();
  // Whether it was the time limit or the STOP file that ended that.
  bool was_asked_to_stop() const { return was_asked_to_stop_; }

 private:
  Ending take_steps();
  std::optional<Ending> begin();
  Votes vote();
  Votes agree_between_steps();
  Totals timed_step();
  int64_t queue_step();
  std::optional<Ending> conclude(const Totals& totals);
  void take_metrics(const Totals& totals);
  void report(const Totals& totals);
  void stop_if_not_finite(const Totals& totals);
  std::optional<Ending> decide_ending(const Votes& votes) const;
  std::optional<Ending> evaluate_if_owed();
  Progress progress() const;
  void save(void (CheckpointWriter::*how)(const Progress&));
  void save_if_due(const Votes& votes);
  void save_now();
  void fail_unless_trained();
  int end(const Ending& ending);
  void settle_spans();
  bool stops_early() const { return parts_.events.end_the_run(clock_.step, parts_.state.notebook); }
  bool is_due(const std::optional<Length>& every) const;

  const Config& config_;
  const Timeline& timeline_;
  std::optional<int64_t> stop_after_;
  Parts parts_;
  Job& job_;
  BestEvaluation best_;

  Clock clock_;
  int64_t saved_step_;
  int64_t best_step_;
  Progress before_step_;  // the host's part of the state, which a step that is not finite changes too
  bool evaluation_owed_;
  bool evaluation_logged_;
  bool evaluation_is_finite_ = true;
  bool was_asked_to_stop_ = false;
  std::exception_ptr unreadable_;
  StepFacts facts_;
  SpanSeconds step_spans_;
};

}  // namespace trainer
