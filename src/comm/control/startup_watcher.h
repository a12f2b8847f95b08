// Watches over a rank while it waits for the others to arrive.
#pragma once

#include <mutex>
#include <string>
#include <thread>

#include "comm/launch/placement.h"

namespace trainer {

class Channel;
class FailureHandler;

// After this long, a rank says what it waits for.
inline constexpr Seconds kSilentWait{5};

// While it lives, a stop signal ends the process with status 128 + signal. It has a thread of its own, because a name
// lookup or a call of PMIx cannot be cut short.
class StartupWatcher {
 public:
  StartupWatcher(int rank, FailureHandler& failure_handler);

  // Sets what its messages say after "waiting for".
  void await(std::string what);
  // From here on a signal ends the ranks that have met too. The channel must outlive this.
  void join(Channel& channel);

 private:
  void watch(const std::stop_token& stop);

  int rank_;
  FailureHandler& failure_handler_;
  std::mutex mutex_;
  std::string awaited_ = "the other ranks";
  Channel* channel_ = nullptr;
  std::jthread watcher_;
};

}  // namespace trainer
