#pragma once

#include <chrono>
#include <string>

namespace trainer {

// Shows on standard error how far long work has come: a bar on a terminal, and a line now and then in a log. Work
// that is done within a second shows nothing.
class ProgressReport {
 public:
  ProgressReport(std::string work, int64_t total) : work_(std::move(work)), total_(total) {}
  ProgressReport(const ProgressReport&) = delete;
  ProgressReport& operator=(const ProgressReport&) = delete;
  ~ProgressReport();

  // Throws Interrupted if the work is long and a signal has asked the process to stop.
  void reach(int64_t done);
  // Throws as `reach` does but shows nothing, for a caller that only waits for the work.
  void heed_signal() const;

 private:
  using Clock = std::chrono::steady_clock;

  std::string work_;
  int64_t total_;
  Clock::time_point began_ = Clock::now();
  Clock::time_point next_report_ = began_ + std::chrono::seconds(1);
  bool bar_shown_ = false;
};

// "[=====>      ]  45%"
std::string progress_bar(double done);
bool is_terminal(int descriptor);

}  // namespace trainer
