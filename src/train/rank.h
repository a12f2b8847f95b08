// One rank's part in a command, from the config to the exit status.
#pragma once

#include "comm/job.h"
#include "metrics/log.h"
#include "train/engine.h"
#include "train/layout_search.h"

namespace trainer {

std::unique_ptr<Backend> open_backend(const Config& config, int local_rank, int threads);

// Building one is collective: the ranks check that they mean the same run, and agree on a layout that fits them all.
class Rank {
 public:
  Rank(Config config, Task task, bool json, Job& job);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank();

  const Recipe& recipe() const { return recipe_; }
  const Layout& layout() const { return layout_; }
  Backend& backend() { return *backend_; }
  const DeviceInfo& device() const { return backend_->info(); }
  Log& log() { return *log_; }

  // See Recipe::follow.
  void follow(const Manifest& checkpoint) { recipe_.follow(checkpoint.batching, checkpoint.progress.clock.step); }
  // Connects the ranks and takes all memory. Collective.
  Engine& build_engine();
  // Gives the engine the weights of `model.from`, once they are checked, or those of a new model. Collective.
  void start_afresh();
  // Gives it all that the checkpoint holds, and an adapter's base. Collective.
  void resume(const fs::path& checkpoint, const Manifest& manifest);
  // Logs the `start` record.
  void announce(int64_t step, std::optional<LaunchRecord> launch = {});

 private:
  void agree_on_run();
  // Of `model.from`, or of its base if that is an adapter. Collective.
  ParameterSource base_weights();

  Job& job_;
  Recipe recipe_;
  std::unique_ptr<Backend> backend_;
  Layout layout_;
  FreeMemory free_;  // the least that any rank has
  std::optional<Log> log_;
  std::optional<Engine> engine_;
  std::vector<std::unique_ptr<Communicator>> communicators_;  // last, so that they end before the memory
};

}  // namespace trainer
