// One global step, from its samples to its last update.
#pragma once

#include <exception>

#include "checkpoint/training_state.h"
#include "data/sampling/loader.h"
#include "metrics/log.h"
#include "objectives/objective.h"
#include "train/events.h"

namespace trainer {

class Stepper {
 public:
  Stepper(const Recipe& recipe, TrainingState& state, Objective& objective, Statistics& statistics,
          const Events& events, Spans& spans, Job& job);

  // Reads this replica's samples of the step that follows `steps_done` others, and sends them on their way. Returns why
  // it could not, if so. It may be called before the last step is waited for, so that a device never waits for its
  // input.
  std::exception_ptr fetch(int64_t steps_done);
  // This replica's part of each mini-batch that was fetched. A reduction must sum these before the step is queued.
  std::span<const Counts> fetched() const { return fetched_; }
  void take_sums_of_fetched(const Totals& totals) { fetched_by_all_ = totals.upcoming(); }

  struct Queued {
    Counts counts;  // of this replica's share
    int64_t updates = 0;
    StepFacts facts;  // its rate, and the optimizer's metrics
  };
  // Queues all the work of the step that was fetched. Collective. Throws StepAbandoned.
  Queued queue(int64_t steps_done);
  // Once the device has been waited for: keeps what the step has counted there, and returns the metrics of that.
  Metrics conclude();
  // The objective's, once that step's statistics are reduced.
  Metrics metrics(const Totals& totals) const { return objective_.step_metrics(totals); }

 private:
  void mini_batch(UpdateContext context, int64_t index);
  void update(UpdateContext& context, int64_t index);

  const Recipe& recipe_;
  const Config& config_;
  const Timeline& timeline_;
  TrainingState& state_;
  Objective& objective_;
  Statistics& statistics_;
  const Events& events_;
  Spans& spans_;
  Job& job_;
  bool reads_whole_step_;
  Loader loader_;
  std::vector<Counts> fetched_;
  std::vector<Counts> fetched_by_all_;

  int64_t steps_done_ = 0;
  StepFacts facts_;
};

}  // namespace trainer
