// The part in the star of every rank but rank 0.
#include "base/error.h"
#include "base/process/wait.h"
#include "comm/control/role.h"

namespace trainer {
namespace {

// If the hub takes this much longer than it should to act on a failure report, it is frozen and the spoke acts alone.
constexpr Seconds kHubAllowance{5};

class Spoke final : public ChannelRole {
 public:
  Spoke(Link link, Seconds timeout) : link_(std::move(link)), timeout_(timeout) { link_.trust(); }

  void add_interests(std::vector<pollfd>& interests) const override { interests.push_back(link_.interest()); }

  void submit(Packet request) override {
    link_.send(frame_of(request));
    if (request.topic != Topic::kFailure) return;
    const FailureReport failure = FailureReport::unpack(request);
    if (failure.grace() + kHubAllowance >= patience_) return;
    patience_ = failure.grace() + kHubAllowance;
    own_decision_ = failure.decision();
  }

  TurnResult turn(Seconds elapsed) override {
    while (std::optional<Packet> message = link_.receive()) {
      if (message->topic == Topic::kExit) return {.decision = ExitDecision{Unpacker(message->body).number<int>()}};
      if (message->topic != Topic::kHeartbeat) return {.gathered = std::move(message)};
    }
    wait_counts().elsewhere = link_.waits();
    if (const std::optional<std::string> how = link_.keep_alive(elapsed, timeout_, wait_counts().here)) {
      hub_lost_ = true;
      return {.decision = ExitDecision{kExitFailure, "rank 0 " + *how, /*is_only_printer=*/false}};
    }
    if (own_decision_) patience_ -= elapsed;
    hub_lost_ = patience_ <= Seconds(0);
    return {.decision = hub_lost_ ? own_decision_ : std::nullopt};
  }

  void hang_up(const Packet& last) override {
    // A hub that thaws then leaves in silence, and does not blame the ranks that gave up on it.
    if (hub_lost_) link_.send_last(frame_of(last));
    link_ = Link(Descriptor());
  }

 private:
  Link link_;
  Seconds timeout_;
  std::optional<ExitDecision> own_decision_;
  Seconds patience_ = Seconds::max();
  bool hub_lost_ = false;
};

}  // namespace

std::unique_ptr<ChannelRole> make_spoke(const Placement& placement, const std::string& job, Descriptor socket,
                                        Deadline deadline) {
  Link link(std::move(socket));
  link.send(frame_of({Topic::kHello, pack(job, placement.world_size, placement.rank)}));
  std::optional<Packet> answer;
  while (!answer && !link.ended() && wait_for(link.interest(), deadline)) answer = link.receive();
  if (!answer || answer->topic != Topic::kWelcome) return nullptr;
  if (!answer->body.empty()) {
    throw InputError("the rank 0 that was found turns this rank away, as {}; give each job its own MASTER_PORT",
                     answer->body);
  }
  return std::make_unique<Spoke>(std::move(link), placement.timeout);
}

}  // namespace trainer
