// A signal that asks the process to stop is only noted. Whoever can stop well looks for it.
#pragma once

#include <csignal>
#include <initializer_list>
#include <thread>
#include <utility>

namespace trainer {

inline constexpr int kStopSignals[] = {SIGTERM, SIGINT, SIGUSR1, SIGHUP};

// Blocks those signals, which then stay pending, until it is known whether this process trains or starts others that
// do.
void hold_stop_signals();
// From here on the first of those signals is only noted, a second ends the process, and so does SIGBUS, with a message.
// Call it before any thread is started.
void catch_stop_signals();
// The first of those signals that has come, or 0 if none has.
int stop_signal();

// Blocks those and any `more` in this thread while it lives. Threads that are started meanwhile,
// by libraries too, keep them blocked for good.
class StopSignalsBlocked {
 public:
  explicit StopSignalsBlocked(std::initializer_list<int> more = {}) {
    sigemptyset(&signals_);
    for (const int signal : kStopSignals) sigaddset(&signals_, signal);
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
