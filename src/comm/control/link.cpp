#include "comm/control/link.h"

#include <sys/socket.h>

#include <algorithm>
#include <span>

#include "comm/control/wire.h"

namespace trainer {
namespace {

constexpr Seconds kLongestHeartbeat{1};

}  // namespace

Frame frame_of(const Packet& message) { return std::make_shared<std::string>(pack(message.topic, message.body)); }

pollfd Link::interest() const {
  return {socket_.number(), static_cast<short>(outbox_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

void Link::send(Frame frame) {
  outbox_.push_back(std::move(frame));
  flush();
}

void Link::flush() {
  while (!outbox_.empty()) {
    const std::string_view rest = std::string_view(*outbox_.front()).substr(sent_);
    // A broken connection is left for the receiving side to find, after it has read what the far end said last.
    const size_t count = send_some(socket_, rest).value_or(rest.size());
    sent_ += count;
    if (count < rest.size()) return;
    outbox_.pop_front();
    sent_ = 0;
  }
  if (std::exchange(closing_, false)) shutdown(socket_.number(), SHUT_WR);
}

bool Link::fill(std::string& bytes) {
  while (filled_ < bytes.size()) {
    const std::optional<size_t> count = receive_some(socket_, std::span(bytes).subspan(filled_));
    if (!count) socket_ = Descriptor();
    if (count.value_or(0) == 0) return false;
    filled_ += *count;
    silence_ = {};
  }
  filled_ = 0;
  return true;
}

std::optional<Packet> Link::receive() {
  if (ended()) return std::nullopt;
  flush();
  if (!incoming_) {
    if (!fill(header_)) return std::nullopt;
    Unpacker header(header_);
    const auto topic = header.number<Topic>();
    const auto size = header.number<uint64_t>();
    if (topic < Topic::kHello || topic > Topic::kExit || size > longest_body_) {
      socket_ = Descriptor();
      return std::nullopt;
    }
    incoming_ = Packet{topic, std::string(size, '\0')};
  }
  if (!fill(incoming_->body)) return std::nullopt;
  if (incoming_->topic == Topic::kHeartbeat && incoming_->body.size() == sizeof waits_)
    waits_ = Unpacker(incoming_->body).number<int64_t>();
  return std::exchange(incoming_, std::nullopt);
}

std::optional<std::string> Link::keep_alive(Seconds elapsed, Seconds timeout, int64_t waits) {
  if (ended()) return "died or lost its connection";
  silence_ += elapsed;
  if (silence_ >= timeout) return fmt::format("has been silent for {:g} s (TRAINER_TIMEOUT)", timeout.count());
  since_heartbeat_ += elapsed;
  if (since_heartbeat_ >= std::min(timeout / 10, kLongestHeartbeat) && outbox_.empty()) {
    send(frame_of({Topic::kHeartbeat, pack(waits)}));
    since_heartbeat_ = {};
  }
  return std::nullopt;
}

void Link::send_last(Frame frame) {
  closing_ = true;
  send(std::move(frame));
}

}  // namespace trainer
