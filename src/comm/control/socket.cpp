#include "comm/control/socket.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <fstream>
#include <memory>
#include <sstream>
#include <system_error>

namespace trainer {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

AddressList look_up(const std::string& host, int port, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  const bool found = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list) == 0;
  return {found ? list : nullptr, freeaddrinfo};
}

Endpoint endpoint_of(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV)) {
    return {};
  }
  return {host.data(), std::stoi(port.data())};
}

void enable(const Descriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.number(), level, option, &on, sizeof on);
}

// Accepted sockets inherit the options. Reuse lets a job start while its predecessor's connections are in TIME_WAIT.
Descriptor open_socket(const addrinfo& address) {
  Descriptor result(socket(address.ai_family, SOCK_STREAM | kSocketFlags, 0));
  if (result) {
    enable(result, SOL_SOCKET, SO_REUSEADDR);
    enable(result, IPPROTO_TCP, TCP_NODELAY);
  }
  return result;
}

std::string default_route_interface() {
  std::ifstream routes("/proc/net/route");
  for (std::string line; std::getline(routes, line);) {
    std::string interface;
    std::string destination;
    std::istringstream(line) >> interface >> destination;
    if (destination == "00000000") return interface;
  }
  return "";
}

std::optional<size_t> bytes_moved(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return std::nullopt;
}

}  // namespace

std::vector<std::string> resolve(const std::string& host) {
  std::vector<std::string> addresses;
  const AddressList list = look_up(host, 0, 0);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family == family) addresses.push_back(endpoint_of(entry->ai_addr, entry->ai_addrlen).address);
    }
  }
  return addresses;
}

bool is_loopback(const std::string& address) { return address.starts_with("127.") || address == "::1"; }

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::optional<std::string> outward_address() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  const std::string preferred = default_route_interface();
  std::optional<std::string> first;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    if ((entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    std::string address = endpoint_of(entry->ifa_addr, sizeof(sockaddr_in)).address;
    if (entry->ifa_name == preferred) return address;
    if (!first) first = address;
  }
  return first;
}

std::optional<std::string> address_towards(const std::string& address) {
  constexpr int kAnyPort = 9;
  const AddressList far = look_up(address, kAnyPort, AI_NUMERICHOST);
  if (!far) return std::nullopt;
  // Connecting a datagram socket only chooses a route.
  const Descriptor probe(socket(far->ai_family, SOCK_DGRAM | kSocketFlags, 0));
  if (!probe || connect(probe.number(), far->ai_addr, far->ai_addrlen) != 0) return std::nullopt;
  return local_endpoint(probe).address;
}

Descriptor listen_on(const Endpoint& endpoint) {
  const AddressList address = look_up(endpoint.address, endpoint.port, AI_NUMERICHOST);
  if (!address) throw std::system_error(std::make_error_code(std::errc::address_not_available));
  Descriptor listener = open_socket(*address);
  if (!listener || bind(listener.number(), address->ai_addr, address->ai_addrlen) != 0 ||
      listen(listener.number(), SOMAXCONN) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  return listener;
}

Descriptor accept_from(const Descriptor& listener) {
  return Descriptor(accept4(listener.number(), nullptr, nullptr, kSocketFlags));
}

Descriptor connect_to(const Endpoint& endpoint, Deadline deadline) {
  const AddressList address = look_up(endpoint.address, endpoint.port, AI_NUMERICHOST);
  Descriptor socket = address ? open_socket(*address) : Descriptor();
  if (!socket) return Descriptor();
  if (connect(socket.number(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS) return Descriptor();
  if (!wait_for({socket.number(), POLLOUT, 0}, deadline)) return Descriptor();
  int error = 0;
  socklen_t size = sizeof error;
  if (getsockopt(socket.number(), SOL_SOCKET, SO_ERROR, &error, &size) != 0 || error != 0) return Descriptor();
  // Whoever keeps trying a local port where nobody listens is at last given that port, and connects to itself.
  if (local_endpoint(socket) == endpoint) return Descriptor();
  return socket;
}

Endpoint local_endpoint(const Descriptor& socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  if (getsockname(socket.number(), address, &size) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot read a socket's address");
  }
  return endpoint_of(address, size);
}

std::optional<size_t> send_some(const Descriptor& socket, std::string_view bytes) {
  return bytes_moved(send(socket.number(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

std::optional<size_t> receive_some(const Descriptor& socket, std::span<char> room) {
  return bytes_moved(recv(socket.number(), room.data(), room.size(), 0));
}

bool wait_for_any(std::span<pollfd> descriptors, Deadline deadline) {
  do {
    const int64_t left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (poll(descriptors.data(), descriptors.size(), static_cast<int>(std::clamp<int64_t>(left, 0, INT_MAX))) > 0) {
      return true;
    }
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace trainer
