#pragma once

#include "base/files.h"

namespace trainer {

// metrics.jsonl, in which each step stands once however often the run was restarted.
class History {
 public:
  static constexpr const char* kFileName = "metrics.jsonl";

  // Drops what an earlier launch recorded after `resumed_step`, since that will be done again.
  History(const fs::path& path, int64_t resumed_step);

  // Adds the records of another history, up to those of that step, to the file `to`.
  static void copy_until(int64_t step, const fs::path& from, const fs::path& to);

  // Whether the step that the run resumes from already has an `eval` record.
  bool has_evaluation() const { return has_evaluation_; }
  // Throws if it cannot write all of the text, and then writes the rest at the next call.
  void append(std::string_view text);
  // If no file is at `path`, because it was removed or the run has had to move, it is first written there again.
  void sync(const fs::path& path);

 private:
  File file_;
  std::string unwritten_;
  bool has_evaluation_ = false;
};

}  // namespace trainer
