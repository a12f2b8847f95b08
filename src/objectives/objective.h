// What a run learns from: it turns a step's samples into updates, and its totals into metrics.
#pragma once

#include <exception>

#include "base/metric.h"
#include "config/recipe.h"
#include "metrics/spans.h"
#include "model/model_instance.h"
#include "objectives/feed.h"

namespace trainer {

class Job;

// What an objective is built on.
struct ObjectiveParts {
  const Recipe& recipe;
  const Layout& layout;
  ModelInstance& model;
  Statistics& statistics;
  Backend& backend;
  Memory& memory;
};

struct StartContext {
  int64_t steps_done = 0;
  Job& job;
  std::function<ParameterSource()> base_weights;  // of `model.from`, or the seed's, without an adapter. Collective.
};

struct StepContext {
  int64_t steps_done = 0;
  const State* average = nullptr;  // of the weights, if the run keeps one
  Spans& spans;
  Job& job;
  std::span<const Counts> minis;  // what `receive` returned, summed over the replicas
};

// Thrown on all ranks, before the step has changed anything, so that the one before can still be saved.
struct StepAbandoned {
  std::exception_ptr cause;  // on the ranks that had one
};

class Objective {
 public:
  virtual ~Objective() = default;

  // Once, in a run that is more than a plan.
  virtual void prepare() {}
  // Once after that, and before the model gets its weights, so it may be given others meanwhile. Collective.
  virtual void start(const StartContext& /*context*/) {}

  // Whether this replica works on the sample that has this number in a step. The others are not read. Any thread may
  // ask.
  virtual bool trains_on(int64_t sample) const = 0;
  // Takes the next step's samples, while the device may still be busy with this one. Returns this replica's part of
  // each mini-batch, if the objective needs the sums.
  virtual std::vector<Counts> receive(const Batch& batch) = 0;
  // Does all that comes before that step's updates, and gives `pass` its criterion for them. Collective.
  virtual LocalBatch begin_step(const StepContext& context, Pass& pass) = 0;
  // Comes before each forward pass of those updates, and with null before one that this replica sits out.
  virtual void begin_micro_batch(const MicroBatch* /*batch*/, Spans& /*spans*/) {}
  virtual Metrics step_metrics(const Totals& totals) const = 0;

  // The most samples that `evaluate` takes.
  virtual int64_t evaluation_chunk() const = 0;
  // As `trains_on`, for a sample of such a chunk.
  virtual bool evaluates(int64_t sample) const = 0;
  // Adds this replica's share of a set's samples, from number `first` on, to the statistics. `average` may be null.
  virtual Counts evaluate(const Batch& chunk, int64_t first, const WeightView* average) = 0;
  virtual Metrics evaluation_metrics(const Totals& totals, bool with_polyak) const = 0;
};

// By the table in objectives.cpp.
ObjectiveOptions read_objective(Section objective, bool for_mlp);

// The rows of that table. Each reads its own keys, and fills in all but the type.
ObjectiveOptions read_cross_entropy(Section& objective, bool for_mlp);
ObjectiveOptions read_sigmoid_cross_entropy(Section& objective, bool for_mlp);
ObjectiveOptions read_mse(Section& objective, bool for_mlp);
ObjectiveOptions read_grpo(Section& objective, bool for_mlp);
ObjectiveOptions read_dpo(Section& objective, bool for_mlp);
ObjectiveOptions read_distillation(Section& objective, bool for_mlp);

}  // namespace trainer
