// How the ranks were started, and which cores they were given.
#include <fmt/format.h>

#include <thread>

#include "base/text.h"
#include "comm/control/socket.h"
#include "comm/job.h"
#include "comm/launch/cores.h"
#include "doctor/checks.h"

namespace trainer {
namespace {

std::string how_to_unbind(const std::string& launcher) {
  if (launcher == "mpirun") return "add --bind-to none to mpirun";
  if (launcher == "srun") return "give srun --cpus-per-task";
  return "give the process more cores; taskset or a container's cpuset may be holding it";
}

}  // namespace

Finding check_binding(const Binding& binding) {
  const std::string subject = "threads";
  const std::string text = fmt::format("{}, on core{} {} of {}", binding.threads, binding.cores.size() > 1 ? "s" : "",
                                       as_ranges(binding.cores), binding.cores_of_host);
  if (binding.threads > binding.share) {
    return Finding::warning(subject, fmt::format("{}; this rank's share is {}", text, counted(binding.share, "core")),
                            fmt::format("unset OMP_NUM_THREADS, or set it to {}", binding.share));
  }
  if (binding.cores.size() == 1 && binding.cores_of_host >= 2 * binding.ranks_on_host) {
    return Finding::warning(subject, text + "; reading data and collectives must share that one core",
                            how_to_unbind(binding.launcher));
  }
  if (binding.threads < binding.share) {
    return Finding::warning(subject, fmt::format("{}; it could have {}", text, binding.share),
                            fmt::format("to train on the CPU, set OMP_NUM_THREADS to {}", binding.share));
  }
  return {subject, text};
}

Findings check_launch(const Job& job) {
  const Binding binding{.cores = RankAffinity::of_this_process().cores,
                        .cores_of_host = static_cast<int>(std::thread::hardware_concurrency()),
                        .share = job.share_of_cores(),
                        .threads = job.threads(),
                        .ranks_on_host = job.local_size(),
                        .launcher = job.launcher()};
  return {{"launcher", fmt::format("{}, with {}", job.launcher(), counted(job.size(), "rank"))},
          {"host", host_name()},
          check_binding(binding)};
}

}  // namespace trainer
