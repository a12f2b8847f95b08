// The training loop: it takes steps, and between them reports, evaluates, saves and decides whether to go on.
#pragma once

#include <exception>

#include "train/checkpoint_writer.h"
#include "train/stepper.h"
#include "train/stopping.h"

namespace trainer {

class Loop {
 public:
  // With `evaluation_logged`, the history has the records of the evaluation that is owed.
  Loop(Engine& engine, const Progress& progress, bool evaluation_logged, const StopConditions& stop,
       CheckpointWriter& checkpoints, Spans& spans, Log& log, Job& job);

  // Trains until the end or an agreed stop, saves, and returns the exit status. Collective.
  int run();

 private:
  struct Ending {
    std::string_view reason;
    int signal = 0;
  };

  Totals timed_step();
  int64_t queue_step();
  std::optional<Ending> conclude(const Totals& totals);
  void report(const Totals& totals);
  void stop_if_not_finite(const Totals& totals);
  std::optional<Ending> decide_ending(const Votes& votes) const;
  std::optional<Ending> evaluate_if_owed();
  void save(const Votes& votes, bool is_last);
  void fail_unless_trained() const;
  int end(const Ending& ending);
  void settle_spans();
  bool is_due(const std::optional<Length>& every) const;

  Engine& engine_;
  const Config& config_;
  const Timeline& timeline_;
  const StopConditions& stop_;
  CheckpointWriter& checkpoints_;
  Spans& spans_;
  Log& log_;
  Job& job_;
  Events events_;
  Stepper stepper_;

  Clock clock_;
  int64_t saved_step_;
  bool evaluation_owed_;
  bool evaluation_logged_;
  bool evaluation_is_finite_ = true;
  std::exception_ptr unreadable_;
  StepFacts facts_;
  SpanSeconds step_spans_;
};

}  // namespace trainer
