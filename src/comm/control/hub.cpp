// Rank 0's part in the star.
#include <algorithm>
#include <list>
#include <map>
#include <tuple>

#include "base/error.h"
#include "base/process/wait.h"
#include "comm/control/role.h"

namespace trainer {
namespace {

// Connections that have not said who they are may outnumber the ranks by this many. Then the oldest is dropped.
constexpr size_t kSpareConnections = 64;
constexpr Seconds kHangUpTime{2};

class Hub final : public ChannelRole {
 public:
  Hub(const Placement& placement, std::string job, Descriptor listener)
      : size_(placement.world_size),
        timeout_(placement.timeout),
        job_(std::move(job)),
        listener_(std::move(listener)) {}

  void add_interests(std::vector<pollfd>& interests) const override {
    if (listener_) interests.push_back({listener_.number(), POLLIN, 0});
    for (const Link& stranger : strangers_) interests.push_back(stranger.interest());
    for (const auto& [rank, link] : spokes_) interests.push_back(link.interest());
  }

  void submit(Packet request) override { take(0, std::move(request)); }

  TurnResult turn(Seconds elapsed) override {
    age_ += elapsed;
    if (listener_) admit();
    if (listener_ && age_ >= kSilentWait && !std::exchange(has_named_the_absent_, true)) {
      note(fmt::format("rank 0 is waiting for {} to arrive at {}", name_the_absent(), name_the_place()));
    }
    for (auto& [rank, link] : spokes_) {
      while (std::optional<Packet> message = link.receive()) take(rank, std::move(*message));
    }
    if (told_to_exit_) return {.decision = ExitDecision{*told_to_exit_}};
    if (std::optional<std::string> loss = find_loss(elapsed)) return {.decision = ExitDecision{kExitFailure, *loss}};
    if (failure_ && age_ >= failure_due_) return {.decision = failure_->decision()};
    return contributions_.size() == size_ ? complete_gather() : TurnResult{};
  }

  // Gives the last message a moment to arrive. Merely closing a socket that has unread data would reset the connection,
  // and the message might be lost.
  void hang_up(const Packet& last) override {
    const Frame frame = frame_of(last);
    for (auto& [rank, link] : spokes_) link.send_last(frame);
    const Deadline deadline = deadline_in(kHangUpTime);
    std::vector<pollfd> open;
    do {
      open.clear();
      for (auto& [rank, link] : spokes_) {
        if (rank == lost_rank_) continue;  // a frozen rank is told in case it thaws, but not waited for
        while (link.receive()) continue;
        if (!link.ended()) open.push_back(link.interest());
      }
    } while (!open.empty() && wait_for_any(open, deadline) && Clock::now() < deadline);
  }

 private:
  void admit() {
    for (size_t accepted = 0; accepted < kSpareConnections; ++accepted) {
      Descriptor socket = accept_from(listener_);
      if (!socket) break;
      strangers_.emplace_back(std::move(socket));
    }
    for (auto stranger = strangers_.begin(); stranger != strangers_.end();) {
      const std::optional<Packet> first = stranger->receive();
      const bool settled = first || stranger->ended();
      if (first && first->topic == Topic::kHello) greet(std::move(*stranger), first->body);
      stranger = settled ? strangers_.erase(stranger) : std::next(stranger);
    }
    while (strangers_.size() > size_ + kSpareConnections) strangers_.pop_front();
    if (spokes_.size() == size_ - 1) {
      listener_ = Descriptor();
      strangers_.clear();
    }
  }

  void greet(Link link, const std::string& hello) {
    int rank = 0;
    std::string objection;
    try {
      Unpacker body(hello);
      const std::string job = body.text();
      const int size = body.number<int>();
      rank = body.number<int>();
      objection = object_to(job, size, rank);
    } catch (const Error&) {
      return;
    }
    link.send(frame_of({Topic::kWelcome, objection}));
    if (objection.empty()) spokes_.emplace(rank, std::move(link)).first->second.trust();
  }

  std::string object_to(const std::string& job, int size, int rank) const {
    if (job != job_) return "it belongs to another job";
    if (std::cmp_not_equal(size, size_)) return fmt::format("its job has {} ranks, not {}", size_, size);
    if (rank <= 0 || rank >= size || spokes_.contains(rank)) return fmt::format("its job has a rank {} already", rank);
    return "";
  }

  void take(int rank, Packet&& message) {
    if (message.topic == Topic::kFailure) {
      hear(FailureReport::unpack(message));
    } else if (message.topic == Topic::kExit) {
      told_to_exit_ = Unpacker(message.body).number<int>();
    } else if (message.topic != Topic::kHeartbeat) {
      contributions_[rank] = std::move(message);
    }
  }

  void hear(FailureReport failure) {
    failure_due_ = std::min(failure_due_, age_ + failure.grace());
    if (!failure_ || std::tie(failure.blame, failure.rank) < std::tie(failure_->blame, failure_->rank)) {
      failure_ = std::move(failure);
    }
  }

  std::optional<std::string> find_loss(Seconds elapsed) {
    int64_t waits = 0;
    for (const auto& [rank, link] : spokes_) waits += link.waits();
    wait_counts().elsewhere = waits;
    for (auto& [rank, link] : spokes_) {
      if (const std::optional<std::string> how = link.keep_alive(elapsed, timeout_, waits + wait_counts().here)) {
        lost_rank_ = rank;
        return fmt::format("rank {} {}", rank, *how);
      }
    }
    if (!listener_ || age_ < timeout_) return std::nullopt;
    return fmt::format("{} did not arrive at {} within {:g} s (TRAINER_TIMEOUT)", name_the_absent(), name_the_place(),
                       timeout_.count());
  }

  std::string name_the_place() const {
    const Endpoint here = local_endpoint(listener_);
    return fmt::format("{} port {}{}", here.address, here.port,
                       is_loopback(here.address) ? " (this machine only)" : "");
  }

  std::string name_the_absent() const {
    constexpr int kMostNamed = 8;
    std::string names;
    int absent = 0;
    for (int rank = 1; std::cmp_less(rank, size_); ++rank) {
      if (spokes_.contains(rank) || ++absent > kMostNamed) continue;
      names += fmt::format("{}rank {}", names.empty() ? "" : ", ", rank);
    }
    return absent > kMostNamed ? fmt::format("{} and {} more", names, absent - kMostNamed) : names;
  }

  TurnResult complete_gather() {
    Packet all{contributions_.at(0).topic};
    for (const auto& [rank, contribution] : contributions_) {
      if (contribution.topic != all.topic) {
        const int early = all.topic == Topic::kDone ? 0 : rank;
        return {.decision =
                    ExitDecision{kExitFailure, fmt::format("rank {} finished while others were waiting", early)}};
      }
      append_packed(all.body, contribution.body);
    }
    contributions_.clear();
    // The answer to the last gather is the last message, which goes out on hanging up.
    if (all.topic != Topic::kFinish) {
      const Frame frame = all.topic == Topic::kReport ? frame_of({all.topic}) : frame_of(all);
      for (auto& [rank, link] : spokes_) link.send(frame);
    }
    return {.gathered = std::move(all)};
  }

  size_t size_;
  Seconds timeout_;
  std::string job_;
  Seconds age_{0};

  Descriptor listener_;
  bool has_named_the_absent_ = false;
  std::list<Link> strangers_;
  std::map<int, Link> spokes_;
  std::map<int, Packet> contributions_;

  std::optional<FailureReport> failure_;  // the best so far
  Seconds failure_due_ = Seconds::max();
  std::optional<int> told_to_exit_;
  std::optional<int> lost_rank_;
};

}  // namespace

std::unique_ptr<ChannelRole> make_hub(const Placement& placement, const std::string& job, Descriptor listener) {
  return std::make_unique<Hub>(placement, job, std::move(listener));
}

}  // namespace trainer
