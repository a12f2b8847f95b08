// The built-in launcher, --nproc.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <map>

#include "base/error.h"
#include "base/process/signals.h"
#include "comm/control/socket.h"
#include "comm/job.h"
#include "comm/launch/cores.h"
#include "comm/launch/placement.h"

namespace trainer {
namespace {

// When one rank has failed, the others need only a moment to follow, unless they had not met it yet.
constexpr Seconds kTimeToFollow{5};

pid_t start_rank(int rank, int count, const MeetingPoint& meeting, char** argv) {
  Environment environment = spawned_variables(rank, count, meeting);
  environment.merge(current_environment());
  std::vector<std::string> entries;
  for (const auto& [name, value] : environment) entries.push_back(fmt::format("{}={}", name, value));
  std::vector<char*> envp(entries.size() + 1);
  std::ranges::transform(entries, envp.begin(), [](std::string& entry) { return entry.data(); });
  // Executing the link itself would name the process "exe".
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe");

  bind_for_child(rank, count);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) throw Error("cannot start rank {}: {}", rank, std::strerror(errno));
  if (child > 0) return child;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(kExitFailure);
  if (rank == 0) fcntl(meeting.listener, F_SETFD, 0);
  execve(program.c_str(), argv, envp.data());
  std::perror("error: cannot start a rank");
  _exit(kExitFailure);
}

class Ranks {
 public:
  explicit Ranks(Seconds timeout) : timeout_(timeout) {}
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks() {
    signal_all(SIGKILL);
    for (const auto& [pid, child] : running_) waitpid(pid, nullptr, 0);
  }

  // The socket listens before any rank exists, so no other process can take its port.
  void start(int count, char** argv) {
    const Descriptor listener = listen_on({kLoopback, 0});
    const MeetingPoint meeting{
        .port = local_endpoint(listener).port, .job = random_job_name(), .listener = listener.number()};
    for (int rank = 0; rank < count; ++rank) running_[start_rank(rank, count, meeting, argv)] = {rank};
  }

  int wait(const sigset_t& signals) {
    constexpr timespec kTick{.tv_sec = 0, .tv_nsec = 200'000'000};
    while (!running_.empty()) {
      const int signal = sigtimedwait(&signals, nullptr, &kTick);
      if (signal > 0 && signal != SIGCHLD) signal_all(signal);
      collect();
      if (!running_.empty() && rest_will_not_leave()) {
        for (const auto& [pid, child] : running_)
          fmt::print(stderr, "killing rank {}, which is left behind\n", child.rank);
        return status_ == kExitBadInput ? status_ : kExitFailure;
      }
    }
    return status_;
  }

 private:
  struct Child {
    int rank = 0;
    bool stopped = false;
  };

  void signal_all(int signal) const {
    for (const auto& [pid, child] : running_) kill(pid, signal);
  }

  void collect() {
    int state = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &state, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
      const auto child = running_.find(pid);
      if (child == running_.end()) continue;
      child->second.stopped = WIFSTOPPED(state);
      if (!WIFEXITED(state) && !WIFSIGNALED(state)) continue;
      record_exit(child->second.rank, state);
      running_.erase(child);
    }
  }

  void record_exit(int rank, int state) {
    if (WIFSIGNALED(state)) {
      fmt::print(stderr, "rank {} was ended by signal {} ({})\n", rank, WTERMSIG(state), strsignal(WTERMSIG(state)));
      status_ = kExitFailure;
    } else if (status_ == 0) {
      status_ = WEXITSTATUS(state);
    }
    deadline_ = std::min(deadline_, deadline_in(failed() ? kTimeToFollow : timeout_));
  }

  bool failed() const { return status_ == kExitFailure || status_ == kExitBadInput; }

  bool rest_will_not_leave() const {
    const auto is_stopped = [](const auto& entry) { return entry.second.stopped; };
    return Clock::now() >= deadline_ || (failed() && std::ranges::all_of(running_, is_stopped));
  }

  Seconds timeout_;
  std::map<pid_t, Child> running_;
  int status_ = 0;
  Deadline deadline_ = Deadline::max();  // set when the first rank leaves
};

}  // namespace

int spawn_ranks(int count, char** argv) {
  if (count < 1) throw InputError("--nproc is {}, but must be at least 1", count);
  // If it were inherited as ignored, the ranks' exit statuses would be thrown away.
  std::signal(SIGCHLD, SIG_DFL);
  const StopSignalsBlocked blocked({SIGCHLD});
  Ranks ranks(read_timeout(current_environment()));
  ranks.start(count, argv);
  const int status = ranks.wait(blocked.signals());
  // A request to stop that comes this late must not replace the job's status once it is unblocked.
  constexpr timespec kNoTime{};
  while (sigtimedwait(&blocked.signals(), nullptr, &kNoTime) > 0) continue;
  return status;
}

}  // namespace trainer
