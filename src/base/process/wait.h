// Waiting for something that may never come, without becoming deaf to a signal, the time limit or the STOP file.
#pragma once

#include <atomic>
#include <chrono>
#include <string>

#include "base/error.h"
#include "base/files.h"

namespace trainer {

// The time limit or the STOP file has ended a wait. That is no failure.
class Stopped : public Error {
 public:
  using Error::Error;
};

// Both must be called before any other thread is started.
void stop_at(std::chrono::steady_clock::time_point deadline);
void stop_on_file(const fs::path& path);
// Whether either has come. Once true, it stays so. Many ranks that all looked for the file in every step would burden a
// file server.
bool stop_is_due(bool looks_for_file = true);
// Call it once the run has obeyed the STOP file, so that the file does not stop the next launch too.
void remove_stop_file();

// Throws Interrupted or Stopped, which say that the request came during `work`, if there is one.
void throw_if_asked_to_stop(std::string_view work);

class Wait {
 public:
  // `what` completes "waiting for".
  explicit Wait(std::string what) : what_(std::move(what)) {}

  // To be called a few times a second. A short wait goes on, so that the run gets to a step that it can save. A longer
  // one throws as above, and a long one says what it is for.
  void go_on();

 private:
  std::string what_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  bool has_spoken_ = false;
};

// While one of these changes, some rank is waiting for a known reason, and the job is not stuck.
struct WaitCounts {
  std::atomic<int64_t> here = 0;       // the calls of Wait::go_on in this process
  std::atomic<int64_t> elsewhere = 0;  // as the heartbeats tell
  std::atomic<int> slow_works = 0;     // while there are any, the watchdog adds to `here`
};
WaitCounts& wait_counts();

// For as long as it lives, this rank does work that may take any time, such as writing to a disk.
class SlowWork {
 public:
  SlowWork() { ++wait_counts().slow_works; }
  SlowWork(const SlowWork&) = delete;
  SlowWork& operator=(const SlowWork&) = delete;
  ~SlowWork() { --wait_counts().slow_works; }
};

}  // namespace trainer
