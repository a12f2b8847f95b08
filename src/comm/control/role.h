// The ranks form a star of TCP connections: rank 0 is its hub and the others are spokes. The hub gathers, and it alone
// decides how a failed job ends, which is why there is one message and one exit status.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/control/failure_handler.h"
#include "comm/control/link.h"
#include "comm/control/wire.h"
#include "comm/launch/placement.h"

namespace trainer {

// After this long, a rank says what it waits for.
inline constexpr Seconds kSilentWait{5};

enum class Blame : uint8_t {
  kCause,    // something went wrong on this rank
  kSymptom,  // a collective broke, most likely because something went wrong elsewhere
};

struct FailureReport {
  Blame blame;
  int rank;
  int status;
  std::string message;

  // How long the hub waits for a better explanation. A rank that has thrown may need a while to unwind and say why.
  Seconds grace() const { return Seconds(blame == Blame::kCause ? 0.2 : 10); }
  ExitDecision decision() const { return {status, attributed(rank, message)}; }

  Packet packed() const { return {Topic::kFailure, pack(blame, rank, status, message)}; }
  static FailureReport unpack(const Packet& packed) {
    Unpacker body(packed.body);
    return {body.number<Blame>(), body.number<int>(), body.number<int>(), body.text()};
  }
};

// What a role has come to in one turn.
struct TurnResult {
  std::optional<Packet> gathered = {};
  std::optional<ExitDecision> decision = {};
};

// One rank's part in the protocol. Only `hang_up` waits.
class ChannelRole {
 public:
  virtual ~ChannelRole() = default;

  virtual void add_interests(std::vector<pollfd>& interests) const = 0;
  // Takes a gather or a failure report of this rank's own.
  virtual void submit(Packet request) = 0;
  // Moves all messages that can be moved, and counts `elapsed` towards the time limits.
  virtual TurnResult turn(Seconds elapsed) = 0;
  virtual void hang_up(const Packet& last) = 0;
};

// Admits the other ranks of `job` as they connect, and stops listening when all are there.
std::unique_ptr<ChannelRole> make_hub(const Placement& placement, const std::string& job, Descriptor listener);

// Null if what answers on the socket is no hub. Throws InputError if it is one and turns this rank away.
std::unique_ptr<ChannelRole> make_spoke(const Placement& placement, const std::string& job, Descriptor socket,
                                        Deadline deadline);

}  // namespace trainer
