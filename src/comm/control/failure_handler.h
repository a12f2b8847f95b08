// What a process does between learning that the job has failed and exiting.
#pragma once

#include <functional>
#include <mutex>
#include <string>

namespace trainer {

struct ExitDecision {
  int status = 0;
  std::string message = {};     // empty if another rank prints it
  bool is_only_printer = true;  // false if other ranks, with nobody left to choose one, may be about to print the same
};

class FailureHandler {
 public:
  // `job` is any text that is the same on all ranks, and differs between jobs.
  explicit FailureHandler(std::string job) : job_(std::move(job)) {}

  void set_action(std::function<void()> action);

  // Prints the message, runs the action, flushes stdio, calls `tell_others` and exits. Any of the first three may be
  // stuck on a disk, a pipe or a lock, so they have a time limit. Of several callers, the first decides.
  [[noreturn]] void exit(const ExitDecision& decision, const std::function<void()>& tell_others = {});

 private:
  std::string job_;
  std::mutex exiting_;
  std::mutex action_mutex_;
  std::function<void()> action_;
};

// Says which rank a message comes from, unless that is rank 0.
std::string attributed(int rank, const std::string& message);

}  // namespace trainer
