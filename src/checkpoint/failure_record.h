// OUTPUT/failure.json, which keeps a scheduler from repeating for ever a run whose numbers are not finite.
#pragma once

#include "comm/job.h"
#include "config/recipe.h"

namespace trainer {

// A record holds only for the config that failed.
class FailureRecord {
 public:
  // Throws InputError if the run has failed twice at one step, or with no save between. Once may have been a fault of
  // the hardware. Collective.
  FailureRecord(const Recipe& recipe, Job& job);

  // The step at which the last launch failed, or 0.
  int64_t step() const { return step_; }
  // Records the failure, and throws it on all ranks. Collective.
  [[noreturn]] void fail(int64_t step, int64_t saved_step, const std::string& reason);
  // The run has got past that step.
  void clear();

 private:
  Job& job_;
  fs::path path_;
  std::string config_;  // a digest
  int64_t step_ = 0;
  int64_t saved_step_ = -1;
};

}  // namespace trainer
