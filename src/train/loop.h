// The training loop.
#pragma once

#include <exception>

#include "data/loader.h"
#include "metrics/spans.h"
#include "train/checkpoint_writer.h"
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
  int64_t global_step();
  void mini_batch(const MiniBatch& mini, int64_t index, const Pass& pass, int64_t frozen_layers);
  void update(Lesson& lesson, int64_t index);
  void fetch_step(int64_t steps_done);

  std::optional<Ending> conclude(const Totals& totals);
  void report(const Totals& totals);
  bool an_algorithm_ends_the_run() const;
  void stop_if_not_finite(const Totals& totals);
  std::optional<Ending> decide_ending(const Votes& votes) const;
  std::optional<Ending> evaluate_if_owed();
  void save(const Votes& votes, bool is_last);
  int end(const Ending& ending);
  void settle_spans();
  bool is_due(const std::optional<Length>& every) const;

  Moment moment(int64_t steps_done) const { return {timeline_, config_.seed, steps_done}; }
  template <class Event, class... Arguments>
  void fire_at(int64_t steps_done, Event event, Arguments&&... arguments) const {
    for (const auto& algorithm : engine_.algorithms) (*algorithm.*event)(moment(steps_done), arguments...);
  }
  template <class Event, class... Arguments>
  void fire(Event event, Arguments&&... arguments) const {
    fire_at(clock_.step, event, arguments...);
  }

  Engine& engine_;
  const Config& config_;
  const Timeline& timeline_;
  const StopConditions& stop_;
  CheckpointWriter& checkpoints_;
  Spans& spans_;
  Log& log_;
  Job& job_;
  Loader loader_;

  Clock clock_;
  int64_t saved_step_;
  bool evaluation_owed_;
  bool evaluation_logged_;
  std::exception_ptr unreadable_;
  StepFacts facts_;
  SpanSeconds step_spans_;
};

}  // namespace trainer
