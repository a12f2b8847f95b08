#include "comm/control/failure_handler.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <future>

#include "base/hash.h"
#include "base/printable.h"
#include "base/process/signals.h"
#include "base/url.h"
#include "comm/control/socket.h"

namespace trainer {
namespace {

constexpr std::chrono::seconds kTimeLimit{2};
// Ranks notice the loss of rank 0 within this time of each other.
constexpr std::chrono::milliseconds kClaimTime{500};

// True for just one of the living processes on this host that ask with the same text. The claim is an abstract socket
// name, which receives nothing and which the kernel frees on exit.
bool claim(const std::string& text) {
  sockaddr_un name{.sun_family = AF_UNIX, .sun_path = {}};
  fmt::format_to(name.sun_path + 1, "trainer-{}", Hasher().add(text).digest());
  const int held_until_exit = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  return bind(held_until_exit, reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0 || errno != EADDRINUSE;
}

}  // namespace

void FailureHandler::set_action(std::function<void()> action) {
  const std::lock_guard lock(action_mutex_);
  action_ = std::move(action);
}

void FailureHandler::exit(const ExitDecision& decision, const std::function<void()>& tell_others) {
  exiting_.lock();
  const bool prints = !decision.message.empty() && (decision.is_only_printer || claim(job_ + decision.message));
  const Deadline claim_ends = deadline_in(kClaimTime);

  std::packaged_task<void()> speak([&] {
    if (prints)
      std::fputs(
          fmt::format("{}: {}\n", decision.status == 0 ? "note" : "error", printable(with_clean_urls(decision.message)))
              .c_str(),
          stderr);
    // The lock keeps the owner of the action from clearing it and destroying what it uses.
    const std::lock_guard lock(action_mutex_);
    try {
      if (action_) action_();
    } catch (const std::exception&) {
      // The job has its error already, and this is likely a consequence.
    }
    std::fflush(nullptr);
  });
  const std::future<void> spoken = speak.get_future();
  const std::jthread speaker = start_background_thread(std::move(speak));
  spoken.wait_for(kTimeLimit);

  // Only now, because launchers kill the other ranks as soon as one exits.
  if (tell_others) tell_others();
  if (prints && !decision.is_only_printer) std::this_thread::sleep_until(claim_ends);
  _exit(decision.status);
}

std::string attributed(int rank, const std::string& message) {
  return rank == 0 ? message : fmt::format("rank {}: {}", rank, message);
}

}  // namespace trainer
