// Tells when a device reached points in its queue of work.
#pragma once

#include <chrono>
#include <vector>

namespace trainer {

class Stopwatch {
 public:
  using Time = std::chrono::steady_clock::time_point;

  virtual ~Stopwatch() = default;

  // Each marks the end of the work queued so far, and neither waits for it. For a profiler, the two also enclose a
  // range with that name.
  virtual void mark_begin(const char* name) = 0;
  virtual void mark_end() = 0;
  // Appends the time of each mark since the last call, and forgets them. The device must just have been waited for.
  virtual void read(std::vector<Time>& times) = 0;
};

}  // namespace trainer
