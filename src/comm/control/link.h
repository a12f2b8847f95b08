// Messages between rank 0 and one other rank.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include "comm/control/socket.h"
#include "comm/launch/placement.h"

namespace trainer {

enum class Topic : uint64_t {
  kHello = 0x7472'6169'6e65'7202,  // to rank 0: job, world size, rank. The value marks the protocol and its version
  kWelcome,                        // from rank 0: nothing, or else why the rank is turned away
  kHeartbeat,                      // a count of waits; see WaitCounts
  kGather,                         // to rank 0: this rank's bytes; from rank 0: those of all ranks
  kReport,                         // a gather whose answer only rank 0 gets
  kDone,                           // a gather of nothing, when a rank has no more collectives to run
  kFinish,                         // another, after which ranks may exit
  kFailure,                        // to rank 0: a reason to end the job
  kExit,                           // either way: the job ends with this status, and its message has been printed
};

struct Packet {
  Topic topic;
  std::string body = {};
};

// A message as it is sent, which many links can share.
using Frame = std::shared_ptr<const std::string>;
Frame frame_of(const Packet& message);

// One end of the connection between rank 0 and another rank. None of its members blocks.
class Link {
 public:
  // Until `trust` is called, anything but a short message ends the link.
  explicit Link(Descriptor socket) : socket_(std::move(socket)) {}
  void trust() { longest_body_ = std::numeric_limits<uint64_t>::max(); }

  pollfd interest() const;
  bool ended() const { return !socket_; }

  void send(Frame frame);
  // Also sends on what is queued. Call it until it returns nullopt.
  std::optional<Packet> receive();

  // Sends heartbeats. Returns how the far end was lost, if it is; `elapsed` is the time since the last call.
  std::optional<std::string> keep_alive(Seconds elapsed, Seconds timeout, int64_t waits);
  // What the far end's last heartbeat said.
  int64_t waits() const { return waits_; }

  // Sends a last frame and closes the sending side after it. The link ends when the far end has done likewise.
  void send_last(Frame frame);

 private:
  void flush();
  bool fill(std::string& bytes);

  Descriptor socket_;
  uint64_t longest_body_ = 1024;

  std::deque<Frame> outbox_;
  size_t sent_ = 0;  // of the first frame in the outbox
  bool closing_ = false;

  std::string header_ = std::string(sizeof(Topic) + sizeof(uint64_t), '\0');
  std::optional<Packet> incoming_;  // once its header is whole
  size_t filled_ = 0;               // of the header, or of the body

  int64_t waits_ = 0;
  Seconds silence_{0};
  Seconds since_heartbeat_{0};
};

}  // namespace trainer
