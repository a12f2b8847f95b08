#include "train/stopping.h"

#include <csignal>

#include "base/process/signals.h"
#include "base/process/wait.h"

namespace trainer {

Votes vote_on_stopping(int rank, bool cannot_read) {
  const int signal = stop_signal();
  return {.sigterm = signal == SIGTERM,
          .sigint = signal == SIGINT,
          .sigusr1 = signal == SIGUSR1,
          .sighup = signal == SIGHUP,
          .stop = stop_is_due(/*looks_for_file=*/rank == 0),
          .unreadable = cannot_read};
}

// A request to stop comes before a failure to read, since it makes a rank give up waiting for data.
std::optional<Ending> agreed_ending(const Votes& votes) {
  for (const auto& [count, signal] :
       {std::pair{votes.sigterm, SIGTERM}, {votes.sigint, SIGINT}, {votes.sigusr1, SIGUSR1}, {votes.sighup, SIGHUP}}) {
    if (count > 0) return Ending{"signal", signal};
  }
  if (votes.stop > 0) return Ending{"stopped"};
  if (votes.unreadable > 0) return Ending{"error"};
  return std::nullopt;
}

}  // namespace trainer
