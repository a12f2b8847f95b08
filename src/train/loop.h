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
  Loop(Engine& engine, const Progress& progress, const StopConditions& stop, CheckpointWriter& checkpoints,
       Spans& spans, Log& log);

  // Trains until the end or an agreed stop, saves, and returns the exit status. Collective.
  int run();

 private:
  struct Ending {
    std::string_view reason;
    int signal = 0;
  };

  Totals global_step();
  void mini_batch(const MiniBatch& mini, int64_t index, const Pass& pass);
  void measure_polyak_loss(Pass pass);
  void fetch_step(int64_t steps_done);

  void report(const Totals& totals, bool is_last);
  void stop_if_not_finite(const Totals& totals);
  std::optional<Ending> decide_ending(const Votes& votes) const;
  std::optional<Ending> evaluate_if_owed();
  void save(const Votes& votes, bool is_last);
  bool is_due(const std::optional<Length>& every) const;

  Engine& engine_;
  const Config& config_;
  const Timeline& timeline_;
  const StopConditions& stop_;
  CheckpointWriter& checkpoints_;
  Spans& spans_;
  Log& log_;
  Loader loader_;

  Clock clock_;
  bool evaluation_owed_;
  std::vector<MiniBatch> step_;  // the one that runs next, already on its way to the device
  std::exception_ptr unreadable_;
  StepFacts facts_;
};

}  // namespace trainer
