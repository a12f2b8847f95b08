// The host-side channel between the ranks, and the watchdog thread that serves it.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/control/role.h"

namespace trainer {

// When the job fails, the watchdog ends the process, so a call that waits here needs no time limit of its own.
class Channel {
 public:
  Channel(Placement placement, std::string address, std::unique_ptr<ChannelRole> role, FailureHandler& failure_handler);
  ~Channel();

  const Placement& placement() const { return placement_; }
  // The local address by which this rank reaches the others, and they reach it.
  const std::string& address() const { return address_; }

  // `meanwhile` is called every few milliseconds until all ranks have answered.
  std::vector<std::string> all_gather(const std::string& mine, const std::function<void()>& meanwhile = {});
  std::vector<std::string> gather(const std::string& mine);
  // Runs `shut_down` once all ranks have called it, still under watch, and ends the watch when all are through.
  void finish(const std::function<void()>& shut_down);
  // Ends the whole job, as Job::fail does. Any thread may call it.
  [[noreturn]] void fail(Blame blame, int status, const std::string& message);

 private:
  std::vector<std::string> exchange(Packet mine, const std::function<void()>& meanwhile);
  void post(Packet request);
  Packet await_answer(const std::function<void()>& meanwhile);
  void watch(const std::stop_token& stop);
  TurnResult next_turn();
  [[noreturn]] void exit(const ExitDecision& decision);

  Placement placement_;
  std::string address_;
  FailureHandler& failure_handler_;
  Descriptor wakeup_;  // wakes the watchdog

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Packet> requests_;
  std::optional<Packet> answer_;
  bool finished_ = false;

  // Only the watchdog thread uses these.
  std::unique_ptr<ChannelRole> role_;
  std::vector<pollfd> interests_;
  Clock::time_point last_turn_ = Clock::now();
  std::jthread watchdog_;
};

// Returns when all ranks have arrived. Throws if rank 0 cannot listen or cannot be found; the absence of any other
// rank is for the channel's watchdog to report. A stop signal ends the process.
std::unique_ptr<Channel> meet(const Placement& placement, FailureHandler& failure_handler);

}  // namespace trainer
