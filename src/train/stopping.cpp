#include "train/stopping.h"

#include <csignal>

#include "base/signals.h"

namespace trainer {

int agreed_signal(const Votes& votes) {
  return votes.sigterm > 0 ? SIGTERM : votes.sigint > 0 ? SIGINT : votes.sigusr1 > 0 ? SIGUSR1 : 0;
}

Votes StopConditions::vote() const {
  const int signal = stop_signal();
  std::error_code ignored;
  return {.sigterm = signal == SIGTERM,
          .sigint = signal == SIGINT,
          .sigusr1 = signal == SIGUSR1,
          .stop = (deadline && std::chrono::steady_clock::now() >= *deadline) || (file && fs::exists(*file, ignored))};
}

}  // namespace trainer
