#include "comm/control/channel.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/process/signals.h"

namespace trainer {
namespace {

constexpr Seconds kTick{0.1};
// Time limits count no more than this for one turn. A longer one means that this process was not running, and if the
// whole job was suspended, the others had no chance to be heard.
constexpr Seconds kLongestTurn{0.25};
constexpr std::chrono::milliseconds kMeanwhileInterval{2};

}  // namespace

Channel::Channel(Placement placement, std::string address, std::unique_ptr<ChannelRole> role,
                 FailureHandler& failure_handler)
    : placement_(std::move(placement)),
      address_(std::move(address)),
      failure_handler_(failure_handler),
      wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      role_(std::move(role)) {
  if (!wakeup_) throw Error("cannot start the watchdog: {}", std::strerror(errno));
  watchdog_ = start_background_thread([this](const std::stop_token& stop) { watch(stop); });
}

Channel::~Channel() {
  watchdog_.request_stop();
  eventfd_write(wakeup_.number(), 1);
}

std::vector<std::string> Channel::all_gather(const std::string& mine, const std::function<void()>& meanwhile) {
  return exchange({Topic::kGather, mine}, meanwhile);
}

std::vector<std::string> Channel::gather(const std::string& mine) { return exchange({Topic::kReport, mine}, {}); }

std::vector<std::string> Channel::exchange(Packet mine, const std::function<void()>& meanwhile) {
  post(std::move(mine));
  const Packet answer = await_answer(meanwhile);
  std::vector<std::string> all;
  for (Unpacker body(answer.body); !body.empty();) all.push_back(body.text());
  return all;
}

void Channel::finish(const std::function<void()>& shut_down) {
  post({Topic::kDone});
  await_answer({});
  shut_down();
  post({Topic::kFinish});
  await_answer({});
}

void Channel::fail(Blame blame, int status, const std::string& message) {
  const FailureReport failure{blame, placement_.rank, status, message};
  post(failure.packed());
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_; });
  lock.unlock();
  // The job is over and nobody is left to tell.
  failure_handler_.exit(failure.decision());
}

void Channel::post(Packet request) {
  const std::lock_guard lock(mutex_);
  requests_.push_back(std::move(request));
  eventfd_write(wakeup_.number(), 1);
}

Packet Channel::await_answer(const std::function<void()>& meanwhile) {
  const auto answered = [&] { return answer_.has_value(); };
  std::unique_lock lock(mutex_);
  while (meanwhile && !changed_.wait_for(lock, kMeanwhileInterval, answered)) {
    lock.unlock();
    meanwhile();
    lock.lock();
  }
  changed_.wait(lock, answered);
  return *std::exchange(answer_, std::nullopt);
}

void Channel::watch(const std::stop_token& stop) {
  try {
    for (bool last = false; !last && !stop.stop_requested();) {
      TurnResult result = next_turn();
      if (result.decision) exit(*result.decision);
      if (!result.gathered) continue;
      last = result.gathered->topic == Topic::kFinish;
      if (last) role_->hang_up(*result.gathered);
      const std::lock_guard lock(mutex_);
      answer_ = std::move(result.gathered);
      finished_ = last;
      changed_.notify_all();
    }
  } catch (const std::exception& error) {
    exit({kExitFailure, attributed(placement_.rank, error.what())});
  }
}

TurnResult Channel::next_turn() {
  interests_.assign(1, {wakeup_.number(), POLLIN, 0});
  role_->add_interests(interests_);
  wait_for_any(interests_, deadline_in(kTick));

  std::vector<Packet> requests;
  {
    const std::lock_guard lock(mutex_);
    eventfd_t count = 0;
    eventfd_read(wakeup_.number(), &count);
    requests.swap(requests_);
  }
  for (Packet& request : requests) role_->submit(std::move(request));

  const Clock::time_point now = Clock::now();
  return role_->turn(std::min<Seconds>(now - std::exchange(last_turn_, now), kLongestTurn));
}

void Channel::exit(const ExitDecision& decision) {
  failure_handler_.exit(decision, [&] { role_->hang_up({Topic::kExit, pack(decision.status)}); });
}

}  // namespace trainer
