// One global step, from its samples to its last update.
#pragma once

#include <exception>

#include "data/sampling/loader.h"
#include "metrics/log.h"
#include "train/events.h"

namespace trainer {

class Stepper {
 public:
  Stepper(Engine& engine, Spans& spans, Job& job);

  // Reads the samples of the step that follows `steps_done` others, and sends them on their way. Returns why it could
  // not, if so. It may be called before the last step is waited for, so that a device never waits for its input.
  std::exception_ptr fetch(int64_t steps_done);

  struct Queued {
    Counts counts;  // of this replica's share
    int64_t updates = 0;
    StepFacts facts;  // its rate, and the optimizer's figures
  };
  // Queues all the work of the step that was fetched. Collective. Throws StepAbandoned.
  Queued queue(int64_t steps_done);

 private:
  void mini_batch(Lesson lesson, int64_t index);
  void update(Lesson& lesson, int64_t index);

  Engine& engine_;
  const Config& config_;
  const Timeline& timeline_;
  Spans& spans_;
  Job& job_;
  Events events_;
  Loader loader_;

  int64_t steps_done_ = 0;
  StepFacts facts_;
};

}  // namespace trainer
