// What a run learns from: it turns a step's samples into updates, and its totals into figures.
#pragma once

#include <exception>

#include "base/figures.h"
#include "metrics/spans.h"
#include "train/feed.h"

namespace trainer {

class Job;
struct Engine;

struct StepContext {
  int64_t steps_done = 0;
  Spans& spans;
  Job& job;
};

// Thrown on all ranks, before the step has changed anything, so that the one before can still be saved.
struct StepAbandoned {
  std::exception_ptr cause;  // on the ranks that had one
};

class Objective {
 public:
  Objective() = default;
  Objective(const Objective&) = delete;
  Objective& operator=(const Objective&) = delete;
  virtual ~Objective() = default;

  // Once, in a run that is more than a plan.
  virtual void prepare() {}

  // Takes the next step's samples, while the device may still be busy with this one.
  virtual void receive(const Batch& batch) = 0;
  // Does all that comes before that step's updates, and completes `pass` for them. Collective.
  virtual Share begin_step(const StepContext& context, Pass& pass) = 0;
  virtual Figures step_figures(const Totals& totals) const = 0;

  // The most samples that `evaluate` takes.
  virtual int64_t evaluation_chunk() const = 0;
  // Adds this replica's share of a set's samples, from number `first` on, to the statistics. `average` may be absent.
  virtual Counts evaluate(const Batch& chunk, int64_t first, const Tensor& average) = 0;
  virtual Figures evaluation_figures(const Totals& totals, bool with_polyak) const = 0;
};

// Each takes its memory from the engine, which must have all that comes before the objective.
std::unique_ptr<Objective> make_supervised(Engine& engine);
std::unique_ptr<Objective> make_grpo(Engine& engine);

}  // namespace trainer
