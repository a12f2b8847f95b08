#include "reward/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <thread>

#include "base/error.h"

namespace trainer {
namespace {

using namespace std::chrono_literals;

std::string reason_for(int error) { return std::generic_category().message(error); }

// Launchers and libraries leave descriptors that an exec would not close.
void close_other_descriptors(posix_spawn_file_actions_t& actions) {
#if __GLIBC_PREREQ(2, 34)
  posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
#else
  // One that is closed by then, as the listing's own is, does no harm.
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int descriptor = std::stoi(entry.path().filename());
    if (descriptor > STDERR_FILENO) posix_spawn_file_actions_addclose(&actions, descriptor);
  }
#endif
}

// A reward program may run code that the model wrote, which has no business with the keys to the data.
bool is_storage_key(std::string_view assignment) {
  constexpr std::string_view kNames[] = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN",
                                         "AWS_SECURITY_TOKEN"};
  return std::ranges::count(kNames, assignment.substr(0, assignment.find('='))) > 0;
}

// The program starts with three descriptors, no signal blocked or ignored, and in `group`, or leading one if that is 0.
// Unlike fork, this copies nothing of a process that may hold a large model.
pid_t spawn(std::vector<std::string> arguments, int input, int output, pid_t group) {
  std::vector<char*> pointers(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) pointers[i] = arguments[i].data();
  // Python would otherwise keep what it prints to a pipe until it has some kilobytes.
  std::string unbuffered = "PYTHONUNBUFFERED=1";
  std::vector<char*> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!is_storage_key(*variable)) variables.push_back(*variable);
  }
  variables.insert(variables.end(), {unbuffered.data(), nullptr});

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  close_other_descriptors(actions);
  sigset_t none, all;
  sigemptyset(&none);
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setpgroup(&attributes, group);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP);

  pid_t pid = 0;
  const int error = posix_spawnp(&pid, pointers[0], &actions, &attributes, pointers.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw InputError("{}", reason_for(error));
  return pid;
}

void reap(pid_t pid) {
  while (::waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
  }
}

// How many bytes a read or a write has moved.
size_t moved(ssize_t result) {
  if (result < 0 && errno != EAGAIN && errno != EINTR) throw Error("a pipe to a program failed: {}", reason_for(errno));
  return result < 0 ? 0 : result;
}

}  // namespace

ChildProcess::Pipe::Pipe() {
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC) != 0) throw Error("cannot make a pipe: {}", reason_for(errno));
  reading_end = Descriptor(ends[0]);
  writing_end = Descriptor(ends[1]);
}

ChildProcess::Group::Group()
    : leader_(spawn({"/bin/sh", "-c", "trap '' HUP INT TERM USR1; read -r line; kill -s KILL 0"},
                    lifeline_.reading_end.number(), STDERR_FILENO, /*group=*/0)) {}

ChildProcess::Group::~Group() {
  ::kill(-leader_, SIGKILL);
  reap(leader_);
}

ChildProcess::ChildProcess(const std::vector<std::string>& arguments)
    : pid_(spawn(arguments, input_.reading_end.number(), output_.writing_end.number(), group_.id())) {
  output_.writing_end = Descriptor();
  ::fcntl(input_.writing_end.number(), F_SETFL, O_NONBLOCK);
}

ChildProcess::~ChildProcess() {
  input_.writing_end = Descriptor();
  if (ending(1s)) return;
  ::kill(pid_, SIGKILL);
  reap(pid_);
}

bool ChildProcess::exchange(std::string_view& input, std::string& output, std::chrono::milliseconds patience) {
  std::array<pollfd, 2> pipes{
      {{output_.reading_end.number(), POLLIN, 0}, {input.empty() ? -1 : input_.writing_end.number(), POLLOUT, 0}}};
  if (moved(::poll(pipes.data(), pipes.size(), static_cast<int>(patience.count()))) == 0) return true;
  if (pipes[1].revents != 0) input.remove_prefix(moved(::write(pipes[1].fd, input.data(), input.size())));
  if (pipes[0].revents == 0) return true;
  std::array<char, 1 << 16> block;
  const ssize_t count = ::read(pipes[0].fd, block.data(), block.size());
  output.append(block.data(), moved(count));
  return count != 0;
}

std::optional<std::string> ChildProcess::ending(std::chrono::milliseconds patience) {
  constexpr auto kPause = 2ms;
  for (; !ending_; patience -= kPause) {
    int status = 0;
    const pid_t ended = ::waitpid(pid_, &status, WNOHANG);
    if (ended < 0) {
      ending_ = "has ended";  // a launcher that ignores SIGCHLD passes that on, and then no status is kept
    } else if (ended > 0) {
      ending_ = WIFEXITED(status)
                    ? fmt::format("exited with status {}", WEXITSTATUS(status))
                    : fmt::format("was ended by signal {} ({})", WTERMSIG(status), ::strsignal(WTERMSIG(status)));
    } else if (patience <= 0ms) {
      break;
    } else {
      std::this_thread::sleep_for(kPause);
    }
  }
  return ending_;
}

}  // namespace trainer
