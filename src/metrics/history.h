#pragma once

#include "base/files.h"

namespace trainer {

// metrics.jsonl, in which each step stands once however often the run was restarted.
class History {
 public:
  // Drops what an earlier launch recorded after `resumed_step`, since that will be done again.
  History(const fs::path& path, int64_t resumed_step);

  // Whether the step that the run resumes from already has an `eval` record.
  bool has_evaluation() const { return has_evaluation_; }
  void append(const std::string& line) { file_.write(line + "\n"); }
  void sync() { file_.sync(); }

 private:
  File file_;
  bool has_evaluation_ = false;
};

}  // namespace trainer
