#include "base/process/signals.h"

#include <unistd.h>

#include <atomic>
#include <chrono>

#include "base/error.h"

namespace trainer {
namespace {

using Clock = std::chrono::steady_clock;

// One Ctrl-C may arrive twice: from the terminal, and again from a launcher.
constexpr std::chrono::milliseconds kSameRequest{400};

std::atomic<int> first_signal{0};
std::atomic<Clock::time_point> first_signal_at{Clock::time_point::max()};
std::atomic<bool> ignores_hangup{false};  // as under nohup

void remember(int signal) {
  if (signal == SIGHUP && ignores_hangup) return;
  if (int none = 0; first_signal.compare_exchange_strong(none, signal)) {
    first_signal_at = Clock::now();
  } else if (signal != SIGHUP && Clock::now() - kSameRequest > first_signal_at.load()) {
    ::_exit(128 + signal);
  }
}

void report_lost_mapping(int /*signal*/) {
  constexpr std::string_view kMessage = "error: a data file became shorter, or its disk failed, while it was mapped\n";
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, kMessage.data(), kMessage.size());
  ::_exit(kExitFailure);
}

sigset_t stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : kStopSignals) sigaddset(&signals, signal);
  return signals;
}

}  // namespace

void hold_stop_signals() {
  const sigset_t signals = stop_signals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

// The signals stay blocked and are polled for. Some of oneDNN's kernels point the stack pointer into a heap block, so
// any handler that ran on a computing thread would overwrite the memory below it. This one is for the threads that a
// library may have started before main.
void catch_stop_signals() {
  hold_stop_signals();
  ignores_hangup = std::signal(SIGHUP, remember) == SIG_IGN;
  struct sigaction action {};
  action.sa_handler = remember;
  action.sa_flags = SA_RESTART;
  for (const int signal : kStopSignals) sigaction(signal, &action, nullptr);
  std::signal(SIGBUS, report_lost_mapping);
  // A second signal must work wherever the other threads are stuck.
  std::thread([signals = stop_signals()] {
    for (int signal = 0; sigwait(&signals, &signal) == 0;) remember(signal);
  }).detach();
}

int stop_signal() {
  const sigset_t signals = stop_signals();
  const timespec at_once{};
  if (const int pending = sigtimedwait(&signals, nullptr, &at_once); pending > 0) remember(pending);
  return first_signal;
}

}  // namespace trainer
