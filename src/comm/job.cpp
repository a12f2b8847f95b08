#include "comm/job.h"

#include <sys/resource.h>

#include <csignal>

#include "base/error.h"
#include "comm/control/channel.h"
#include "comm/control/failure_handler.h"
#include "comm/launch/cores.h"
#include "comm/nccl_settings.h"
#include "comm/transports.h"
#include "kernels/backend.h"

namespace trainer {
namespace {

// A single rank holds every sum and every part already.
class LoneCommunicator final : public Communicator {
 public:
  Ticket all_reduce(const Tensor& /*tensor*/) override { return {}; }
  Ticket reduce_scatter(const Tensor& /*tensor*/) override { return {}; }
  Ticket all_gather(const Tensor& /*tensor*/) override { return {}; }
  void wait_for(uint64_t /*number*/) override {}
};

// The usual soft limit is 1,024. Rank 0 has a connection for every rank, and a cached shard in use takes a file.
void allow_many_open_files() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

Job::Job(const Placement& placement)
    : placement_(placement),
      failure_handler_(std::make_unique<FailureHandler>(pack(placement.meeting.job, placement.meeting.port))) {
  // Gloo writes to the socket of a dead peer without guarding against it.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // so that a limit on file sizes is a failed write like any other
  allow_many_open_files();
  if (size() > 1) {
    try {
      channel_ = meet(placement_, *failure_handler_);
      prepare_for_nccl(is_loopback(channel_->address()));
    } catch (const std::exception& error) {
      failure_handler_->exit({exit_status(error), error.what(), /*is_only_printer=*/false});
    }
  }

  std::vector<RankAffinity> affinities;
  for (const std::string& bytes : all_gather(RankAffinity::of_this_process().packed()))
    affinities.push_back(RankAffinity::unpack(bytes));
  if (placement_.local_size == 0) placement_.local_size = count_on_host(affinities, rank());
  if (placement_.local_rank < 0) placement_.local_rank = index_on_host(affinities, rank());
  share_of_cores_ = trainer::share_of_cores(affinities, rank(), cpu_quota());
  threads_ = requested_threads(current_environment()).value_or(share_of_cores_);
}

Job::~Job() = default;

std::vector<std::string> Job::all_gather(const std::string& mine) {
  return size() == 1 ? std::vector{mine} : channel().all_gather(mine);
}

std::vector<std::string> Job::gather(const std::string& mine) {
  return size() == 1 ? std::vector{mine} : channel().gather(mine);
}

std::unique_ptr<Communicator> Job::communicator(Backend& backend, const Grouping& grouping) {
  if (grouping.size == 1) return std::make_unique<LoneCommunicator>();
  const bool on_cpu = backend.info().kind == DeviceKind::kCpu;
  const bool is_first = disconnects_.empty();
  if (!on_cpu && is_first && rank() == 0 && slurm_hides_peers(current_environment(), local_size())) {
    note(fmt::format("{}; {}", kHiddenPeers, kHiddenPeersRemedy));
  }
  std::optional<Transport> transport =
      on_cpu ? connect_shared_memory(channel(), grouping) : connect_nccl(channel(), grouping, backend);
  if (!transport) transport = connect_gloo(channel(), grouping);
  disconnects_.push_back(std::move(transport->disconnect));
  return std::move(transport->communicator);
}

void Job::on_failure(std::function<void()> action) { failure_handler_->set_action(std::move(action)); }

void Job::fail(int status, const std::string& message) {
  if (channel_) channel_->fail(Blame::kCause, status, message);
  failure_handler_->exit({status, message});
}

void Job::finish() {
  if (size() == 1 || finished_) return;
  channel_->finish([&] {
    for (const auto& disconnect : std::exchange(disconnects_, {})) disconnect();
  });
  finished_ = true;
}

Channel& Job::channel() {
  if (finished_) throw std::logic_error("a collective was called after the job had finished");
  return *channel_;
}

}  // namespace trainer
