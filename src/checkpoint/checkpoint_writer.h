// Saves checkpoints. A folder gets its name only once every file in it is on the disk, and only then do old ones go.
#pragma once

#include <future>

#include "base/error.h"
#include "checkpoint/collector.h"
#include "checkpoint/output_folder.h"
#include "comm/job.h"
#include "comm/watchdog.h"
#include "config/run_identity.h"
#include "metrics/log.h"

namespace trainer {

// The weights are not finite, so no later try could save them. It is thrown on all ranks.
class Overflow : public Error {
 public:
  using Error::Error;
};

// All members but `writing`, `pending` and `is_due` are collective. Whatever saves throws once it has saved, if the
// run's folder was lost and it had to take another.
class CheckpointWriter {
 public:
  CheckpointWriter(const Recipe& recipe, TrainingState& state, Collector& collector, Backend& backend,
                   RunIdentity& identity, OutputFolder& output, Watchdog& watchdog, Job& job, Log& log);

  // By this rank's clock; or because the folder is lost, or a save has failed.
  bool is_due() const;

  // Copies this rank's files to the host, and writes them while training goes on. Waits for the save before. Where
  // that one has failed, or a host has no room for the copy, it is `save_and_wait`.
  void start(const Progress& progress);
  // Whether a save has been started and not finished; and whether this rank's part of it is still being written.
  bool pending() const { return pending_.has_value(); }
  bool writing() const;
  // Waits for a pending save on all ranks, and publishes it. False, after a note, if it has failed.
  bool finish();

  // Saves straight from the device, without a copy of the state, and returns when it is published. If that fails, it
  // tries again for a while. It logs nothing, since `amend` may follow.
  void save_and_wait(const Progress& progress);
  // Rewrites only run.json, after the evaluation of a step that is saved already. If that is gone, it saves again.
  void amend(const Progress& progress);
  void log(int64_t step);
  // Writes the model alone, in the way of `save_and_wait`, and logs that.
  void save_milestone(const Progress& progress);

 private:
  enum class Kind : uint8_t { kCheckpoint, kMilestone };

  using Checksums = std::map<std::string, std::string>;
  using ValuesOf = std::function<std::span<const float>(const Parameter&)>;

  // Brings a file's next parameter into `to`; or if that is empty, into memory that it returns. See Collector.
  using CollectNext = std::function<std::span<const float>(std::span<float> to)>;
  using TakeFile = std::function<void(const SavedState& saved, const WeightFile& file, const CollectNext& next)>;

  struct DealtFile {
    const SavedState* saved;
    const WeightFile* file;
    int writer;
  };

  // Calls `take` for each file of this rank, while the other ranks help it to the values.
  void for_my_files(Kind kind, const TakeFile& take);
  // For files with different writers. `flat` is as in Collector::Source.
  void collect_side_by_side(const std::vector<DealtFile>& files, const Tensor& flat, const TakeFile& take);
  // Does nothing after a failure, and keeps the first.
  template <class Work>
  void attempt(const Work& work);
  bool has_snapshot();
  std::span<const SavedState> states_of(Kind kind) const;
  fs::path destination(Kind kind, int64_t step) const;
  // Returns whether it had to take another folder for the run.
  bool write_until_published(Kind kind, const Progress& progress);
  void write_directly(Kind kind, int64_t step);
  void write(int64_t step, const SavedState& saved, const WeightFile& file, const ValuesOf& values_of);
  void write_descriptions(Kind kind, int64_t step);
  std::string publish(Kind kind, const Progress& progress);
  void settle(const Progress& progress);

  const Recipe& recipe_;
  ModelInstance& model_;
  std::vector<SavedState> states_;
  std::map<std::string, std::string> model_files_;  // on rank 0: what describes the model or adapter, by name
  Collector& collector_;
  Backend& backend_;
  const CheckpointOptions& options_;
  RunIdentity& identity_;
  OutputFolder& output_;
  Watchdog& watchdog_;
  Job& job_;
  Log& log_;
  std::chrono::steady_clock::time_point last_save_ = std::chrono::steady_clock::now();
  std::optional<Buffer> snapshot_;  // host memory for the files that this rank writes while training goes on
  std::optional<Progress> pending_;
  bool is_owed_ = false;
  std::string failure_;  // of this rank's part in the save under way
  Checksums checksums_;  // of the files that this rank has written for the save under way
  std::future<void> background_;
  std::future<void> removal_;
};

}  // namespace trainer
