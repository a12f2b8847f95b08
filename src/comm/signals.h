// Keeps the signals that ask a job to stop away from threads and children that are not ready for them.
#pragma once

#include <csignal>
#include <initializer_list>
#include <thread>
#include <utility>

namespace trainer {

// Blocks SIGTERM, SIGINT, SIGUSR1 and any `more` in this thread while it lives. Threads that are started meanwhile,
// by libraries too, keep them blocked for good.
class StopSignalsBlocked {
 public:
  explicit StopSignalsBlocked(std::initializer_list<int> more = {}) {
    sigemptyset(&signals_);
    for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) sigaddset(&signals_, signal);
    for (const int signal : more) sigaddset(&signals_, signal);
    pthread_sigmask(SIG_BLOCK, &signals_, &before_);
  }
  StopSignalsBlocked(const StopSignalsBlocked&) = delete;
  StopSignalsBlocked& operator=(const StopSignalsBlocked&) = delete;
  ~StopSignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

  const sigset_t& signals() const { return signals_; }

 private:
  sigset_t signals_;
  sigset_t before_;
};

template <class Function>
std::jthread start_background_thread(Function&& function) {
  const StopSignalsBlocked blocked;
  return std::jthread(std::forward<Function>(function));
}

}  // namespace trainer
