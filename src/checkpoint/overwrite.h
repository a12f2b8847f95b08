// --overwrite: removes what a run has written in its folder, and nothing else.
#pragma once

#include "checkpoint/output_folder.h"
#include "config/config.h"

namespace trainer {

// For the rank that holds the folder's lock.
class EarlierRun {
 public:
  // Only looks. Throws InputError if the new run reads any of it.
  EarlierRun(const Config& config, OutputFolder& output);

  // That removing it will free.
  int64_t bytes() const;
  void remove() const;

 private:
  void find_records(bool keeps_event_files);
  void refuse_inputs(const Config& config) const;

  OutputFolder& output_;
  std::vector<fs::path> links_;
  std::vector<fs::path> models_;  // milestones, and then checkpoints from the oldest on
  std::vector<fs::path> records_;
};

}  // namespace trainer
