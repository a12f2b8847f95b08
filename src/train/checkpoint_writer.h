// Saves checkpoints. A folder gets its name only once every file in it is on the disk, and only then do old ones go.
#pragma once

#include <future>

#include "comm/job.h"
#include "metrics/log.h"
#include "train/run_identity.h"

namespace trainer {

// All members but `writing` and `pending` are collective.
class CheckpointWriter {
 public:
  CheckpointWriter(Engine& engine, RunIdentity& identity, Job& job, Log& log);

  // Copies this rank's files to the host, and writes them while training goes on. Waits for the save before.
  void start(const Progress& progress);
  // Whether a save has been started and not finished; and whether this rank's part of it is still being written.
  bool pending() const { return pending_.has_value(); }
  bool writing() const;
  // Waits for a pending save on all ranks, and publishes it.
  void finish();

  // Saves straight from the device, without a copy of the state, and returns when it is published.
  void save_and_wait(const Progress& progress);

  // Removes what a launch that died may have left half written.
  static void remove_leftovers(const fs::path& output);

 private:
  using Checksums = std::map<std::string, std::string>;
  using ValuesOf = std::function<std::span<const float>(const Piece&)>;

  // Calls `take(saved, file, flat)` for each file of this rank, with this rank's part of that state on the device.
  // `take` must collect each of the file's pieces in turn, as the other ranks of the replica help it to.
  template <class Take>
  void for_my_files(const Take& take);
  void write(int64_t step, const SavedState& saved, const WeightFile& file, const ValuesOf& values_of);
  void write_descriptions(int64_t step);
  void publish(const Progress& progress);
  void retire_old_checkpoints();

  Engine& engine_;
  RunIdentity& identity_;
  Job& job_;
  Log& log_;
  fs::path output_;
  std::optional<Progress> pending_;
  Checksums checksums_;  // of the files that this rank has written for the save under way
  std::future<void> background_;
  std::future<void> removal_;
};

}  // namespace trainer
