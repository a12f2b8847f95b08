#pragma once

#include <optional>

#include "base/json.h"
#include "comm/job.h"

namespace trainer {

// A run's folder, locked against other jobs for as long as this lives.
class OutputFolder {
 public:
  // Makes it, and removes what a launch that died has left half written. Collective.
  OutputFolder(fs::path path, Job& job);

  const fs::path& path() const { return path_; }
  // Where a checkpoint lies while it is not yet whole, or no longer.
  fs::path partial(int64_t step) const;

  // Whether it has been removed or moved, so that the path leads nowhere or to another job's. Only rank 0 can tell.
  bool is_lost() const;
  // If it is lost, takes a new folder beside it. Returns whether this has ever happened. Collective.
  bool replace_if_lost();
  // For a run that starts at step 0: says so if an earlier job has had to do that.
  void name_rescued_work() const;

  // These are for rank 0.
  // Writes trainer.json, here and in any folder that replaces this one. A file of that name which no run wrote is
  // renamed, or stays if it is the `source` that this launch has read.
  void keep_config(const Json& repeatable, const fs::path& source);
  // So that a scheduler's restart of this job does not overwrite it again.
  void mark_as_overwritten();

 private:
  void claim();

  fs::path path_;
  Job& job_;
  std::optional<File> lock_;
  std::string config_;  // the text of trainer.json
  bool is_replaced_ = false;
};

// The first of STEM-1, STEM-2 and so on that does not exist.
fs::path unused_name(const fs::path& stem, std::string_view extension = "");

}  // namespace trainer
