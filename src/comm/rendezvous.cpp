#include "comm/rendezvous.h"

#include <algorithm>
#include <random>
#include <sstream>
#include <system_error>
#include <thread>

#include "base/error.h"
#include "comm/channel.h"
#include "comm/directory.h"

namespace trainer {
namespace {

// An address that swallows packets must leave time for the host's other addresses.
constexpr Seconds kConnectTime{5};
constexpr Seconds kShortestPause{0.001};
constexpr Seconds kLongestPause{0.25};

// Debian and Ubuntu resolve a machine's own name to 127.0.1.1, while other machines know it by its real address.
// Unless the job is known to have one host, a name that leads to loopback therefore stands for the outward address.
std::vector<std::string> addresses_of(const std::string& host, const Placement& placement) {
  std::vector<std::string> addresses = resolve(host);
  const bool means_loopback = is_loopback(host) || host.find("localhost") != std::string::npos;
  if (placement.on_one_host() || means_loopback || std::ranges::none_of(addresses, is_loopback)) return addresses;
  std::vector<std::string> outward = addresses;
  std::erase_if(outward, is_loopback);
  if (!outward.empty()) return outward;
  const std::optional<std::string> guess = outward_address();
  return guess ? std::vector{*guess} : addresses;
}

Descriptor listen_as(const std::string& host, int port, const Placement& placement) {
  std::string problem = "the name is not known";
  for (const std::string& address : addresses_of(host, placement)) {
    if (address == "0.0.0.0" || address == "::") {
      problem = "that is every interface, not an address of rank 0";
      continue;
    }
    try {
      return listen_on({address, port});
    } catch (const std::system_error& error) {
      problem = error.code().message();
    }
  }
  throw InputError("cannot listen on {} port {}: {}; MASTER_ADDR and MASTER_PORT choose another place", host, port,
                   problem);
}

// Connects, until `adopt` makes something of the socket. The server, and even its name, may appear only later.
template <class Adopt>
auto keep_connecting(const char* whom, const MeetingPoint& where, const Placement& placement, Deadline deadline,
                     Adopt adopt) {
  for (Seconds pause = kShortestPause;; pause = std::min(pause * 1.25, kLongestPause)) {
    const std::vector<std::string> addresses = addresses_of(where.host, placement);
    for (const std::string& address : addresses) {
      Descriptor socket = connect_to({address, where.port}, std::min(deadline, deadline_in(kConnectTime)));
      if (!socket) continue;
      if (auto adopted = adopt(std::move(socket))) return adopted;
    }
    if (Clock::now() >= deadline) {
      throw Error("{} did not answer at {} port {} within {:g} s (TRAINER_TIMEOUT){}", whom, where.host, where.port,
                  placement.timeout.count(), addresses.empty() ? ": the name is not known" : "");
    }
    std::this_thread::sleep_for(pause);
  }
}

class Rendezvous {
 public:
  Rendezvous(const Placement& placement, LastWords& last_words)
      : placement_(placement), last_words_(last_words), hub_(placement.meeting) {
    if (hub_.directory == DirectoryKind::kTorchStore) {
      Descriptor store = keep_connecting("torchrun's store", hub_, placement_, deadline_, std::identity());
      // Where this rank reaches the store from, the others can reach it.
      hub_.host = placement_.on_one_host() ? kLoopback : local_endpoint(store).address;
      hub_.port = 0;
      directory_ = open_torch_store(std::move(store), placement_.timeout);
    } else if (hub_.directory == DirectoryKind::kPmix) {
      if (hub_.host.empty()) hub_.host = placement_.on_one_host() ? kLoopback : host_name();
      directory_ = open_pmix();
    }
  }

  std::unique_ptr<Channel> as_hub() {
    Descriptor listener = hub_.listener >= 0 ? Descriptor(hub_.listener) : listen_as(hub_.host, hub_.port, placement_);
    const Endpoint here = local_endpoint(listener);
    if (directory_) hub_.job = random_job_name();
    auto channel = std::make_unique<Channel>(placement_, here.address,
                                             make_hub(placement_, hub_.job, std::move(listener)), last_words_);
    const std::string invitation = fmt::format("{} {} {}", here.address, here.port, hub_.job);
    channel->all_gather("", directory_ ? [&] { directory_->publish(invitation); } : std::function<void()>());
    return channel;
  }

  std::unique_ptr<Channel> as_spoke() {
    if (directory_) {
      const std::optional<std::string> invitation = directory_->look_up(deadline_);
      if (!invitation) throw Error("rank 0 did not arrive within {:g} s (TRAINER_TIMEOUT)", placement_.timeout.count());
      std::istringstream(*invitation) >> hub_.host >> hub_.port >> hub_.job;
    }
    std::string address;
    std::unique_ptr<Role> spoke = keep_connecting("rank 0", hub_, placement_, deadline_, [&](Descriptor socket) {
      address = local_endpoint(socket).address;
      return make_spoke(placement_, hub_.job, std::move(socket), deadline_);
    });
    auto channel = std::make_unique<Channel>(placement_, address, std::move(spoke), last_words_);
    channel->all_gather("");
    return channel;
  }

 private:
  const Placement& placement_;
  LastWords& last_words_;
  Deadline deadline_ = deadline_in(placement_.timeout);
  MeetingPoint hub_;
  std::unique_ptr<Directory> directory_;
};

}  // namespace

std::unique_ptr<Channel> meet(const Placement& placement, LastWords& last_words) {
  Rendezvous rendezvous(placement, last_words);
  return placement.rank == 0 ? rendezvous.as_hub() : rendezvous.as_spoke();
}

std::string random_job_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace trainer
