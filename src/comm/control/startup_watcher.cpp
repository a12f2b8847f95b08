#include "comm/control/startup_watcher.h"

#include <condition_variable>

#include "base/error.h"
#include "base/process/signals.h"
#include "base/process/wait.h"
#include "comm/control/channel.h"

namespace trainer {
namespace {

// Ranks that were started together get this long to meet, so that an early signal stops them all in the usual way.
constexpr Seconds kTimeToMeet{2};
constexpr Seconds kTick{0.05};

}  // namespace

StartupWatcher::StartupWatcher(int rank, FailureHandler& failure_handler)
    : rank_(rank),
      failure_handler_(failure_handler),
      watcher_(start_background_thread([this](const std::stop_token& stop) { watch(stop); })) {}

void StartupWatcher::await(std::string what) {
  const std::lock_guard lock(mutex_);
  awaited_ = std::move(what);
}

void StartupWatcher::join(Channel& channel) {
  const std::lock_guard lock(mutex_);
  awaited_ = "the other ranks";
  channel_ = &channel;
}

void StartupWatcher::watch(const std::stop_token& stop) {
  const Deadline speaks = deadline_in(kSilentWait);
  std::condition_variable_any sleeper;
  std::unique_lock lock(mutex_);
  std::string said;
  const auto over = [&] { return stop.stop_requested(); };
  for (Deadline next = deadline_in(kTimeToMeet); !sleeper.wait_until(lock, stop, next, over);
       next = deadline_in(kTick)) {
    try {
      throw_if_asked_to_stop("waiting for " + awaited_);
    } catch (const Error& error) {
      const int status = stop_signal() != 0 ? exit_status(error) : 0;
      remove_stop_file();
      if (channel_ != nullptr) channel_->fail(Blame::kCause, status, error.what());
      failure_handler_.exit({status, error.what(), /*is_only_printer=*/false});
    }
    // The hub speaks for rank 0, as it knows who is absent.
    const bool hub_speaks = rank_ == 0 && channel_ != nullptr;
    if (Clock::now() < speaks || hub_speaks || said == awaited_) continue;
    note(fmt::format("rank {} is waiting for {}", rank_, awaited_));
    said = awaited_;
  }
}

}  // namespace trainer
