// TCP over IPv4 and IPv6. Sockets never block, are closed on exec, and are not disturbed by signals.
#pragma once

#include <poll.h>

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace trainer {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

inline Deadline deadline_in(std::chrono::duration<double> time) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(time);
}

inline constexpr const char* kLoopback = "127.0.0.1";

struct Endpoint {
  std::string address;  // numeric
  int port = 0;

  bool operator==(const Endpoint&) const = default;
};

// The numeric addresses of a host, IPv4 first; none if it is not known.
std::vector<std::string> resolve(const std::string& host);
bool is_loopback(const std::string& address);
std::string host_name();
// The IPv4 address of the interface with the default route, or else of the first one that is up and not loopback.
std::optional<std::string> outward_address();
// The address that this machine would send from to reach `address`. Sends nothing.
std::optional<std::string> address_towards(const std::string& address);

// Port 0 picks a free one. Throws std::system_error.
Descriptor listen_on(const Endpoint& endpoint);
// These two return an empty descriptor if there is no connection to be had.
Descriptor accept_from(const Descriptor& listener);
Descriptor connect_to(const Endpoint& endpoint, Deadline deadline);
Endpoint local_endpoint(const Descriptor& socket);

// Both return how many bytes could be moved without waiting, or nullopt if the connection has ended.
std::optional<size_t> send_some(const Descriptor& socket, std::string_view bytes);
std::optional<size_t> receive_some(const Descriptor& socket, std::span<char> room);

// Sleeps until one of the descriptors is ready. False if the deadline came first.
bool wait_for_any(std::span<pollfd> descriptors, Deadline deadline);
inline bool wait_for(pollfd descriptor, Deadline deadline) { return wait_for_any({&descriptor, 1}, deadline); }

}  // namespace trainer
