#include "base/signals.h"

#include <atomic>
#include <csignal>

namespace trainer {
namespace {

constexpr int kStopSignals[] = {SIGTERM, SIGINT, SIGUSR1};

std::atomic<int> first_signal{0};

void remember(int signal) {
  int none = 0;
  first_signal.compare_exchange_strong(none, signal);
}

void change_mask(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : kStopSignals) sigaddset(&signals, signal);
  pthread_sigmask(how, &signals, nullptr);
}

}  // namespace

void hold_stop_signals() { change_mask(SIG_BLOCK); }

void catch_stop_signals() {
  struct sigaction action {};
  action.sa_handler = remember;
  action.sa_flags = SA_RESTART;
  for (const int signal : kStopSignals) sigaction(signal, &action, nullptr);
  change_mask(SIG_UNBLOCK);
}

int stop_signal() { return first_signal; }

}  // namespace trainer
