#include "comm/launch/cores.h"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>
#include <sstream>

#include "base/process/control_groups.h"
#include "comm/control/socket.h"
#include "comm/control/wire.h"

namespace trainer {
namespace {

// Version 2 has both numbers in one file, with "max" for no limit; version 1 has a file for each, with -1.
std::optional<double> quota_of_group(const std::filesystem::path& group) {
  double time = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> time >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> time;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0 ? std::optional(time / period) : std::nullopt;
}

using CoreMask =
    std::array<cpu_set_t, 8>;  // one set holds 1,024 cores, and the kernel refuses a mask that is too short

// Under OMP_PROC_BIND or OMP_PLACES, OpenMP has tied the first thread to one of these before the program starts.
std::vector<int> cores_that_openmp_binds_to() {
  std::set<int> all;
  for (int place = 0; omp_get_proc_bind() != omp_proc_bind_false && place < omp_get_num_places(); ++place) {
    std::vector<int> cores(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cores.data());
    all.insert(cores.begin(), cores.end());
  }
  return {all.begin(), all.end()};
}

}  // namespace

RankAffinity RankAffinity::of_this_process() {
  // Cloned machines may share a name, and the containers of one machine share its boot id.
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  RankAffinity affinity{host_name() + " " + boot_id, cores_that_openmp_binds_to()};
  if (!affinity.cores.empty()) return affinity;

  CoreMask mask{};
  sched_getaffinity(0, sizeof mask, mask.data());
  for (size_t core = 0; core < mask.size() * CPU_SETSIZE; ++core) {
    if (CPU_ISSET_S(core, sizeof mask, mask.data())) affinity.cores.push_back(static_cast<int>(core));
  }
  return affinity;
}

void bind_for_child(int child, int children) {
  const std::vector<int> cores = cores_that_openmp_binds_to();
  if (cores.empty()) return;
  const size_t each = std::max<size_t>(1, cores.size() / children);
  CoreMask mask{};
  for (size_t i = 0; i < each; ++i) CPU_SET_S(cores[(child * each + i) % cores.size()], sizeof mask, mask.data());
  sched_setaffinity(0, sizeof mask, mask.data());
}

std::string RankAffinity::packed() const {
  std::string bytes = pack(host);
  for (const int core : cores) append_packed(bytes, core);
  return bytes;
}

RankAffinity RankAffinity::unpack(const std::string& bytes) {
  Unpacker unpacker(bytes);
  RankAffinity affinity{.host = unpacker.text()};
  while (!unpacker.empty()) affinity.cores.push_back(unpacker.number<int>());
  return affinity;
}

int count_on_host(const std::vector<RankAffinity>& affinities, int rank) {
  return static_cast<int>(std::ranges::count(affinities, affinities[rank].host, &RankAffinity::host));
}

int index_on_host(const std::vector<RankAffinity>& affinities, int rank) {
  return static_cast<int>(
      std::ranges::count(affinities.begin(), affinities.begin() + rank, affinities[rank].host, &RankAffinity::host));
}

int share_of_cores(const std::vector<RankAffinity>& affinities, int rank, std::optional<double> quota) {
  const RankAffinity& mine = affinities[rank];
  const auto rivals = std::ranges::count_if(affinities, [&](const RankAffinity& affinity) {
    return affinity.host == mine.host && affinity.cores == mine.cores;
  });
  double share = static_cast<double>(mine.cores.size()) / static_cast<double>(rivals);
  if (quota) share = std::min(share, *quota / count_on_host(affinities, rank));
  return std::max(1, static_cast<int>(share));
}

std::optional<double> cpu_quota(const std::filesystem::path& root) {
  std::optional<double> least;
  for (const ControlGroup& group : control_groups("cpu", root)) {
    const std::optional<double> quota = quota_of_group(group.folder);
    if (quota && (!least || *quota < *least)) least = quota;
  }
  return least;
}

std::optional<int> requested_threads(const Environment& environment) {
  const auto found = environment.find("OMP_NUM_THREADS");
  if (found == environment.end()) return std::nullopt;
  std::istringstream text(found->second);
  int threads = 0;
  char next = ',';  // a list gives the numbers for nested regions too
  text >> threads >> next;
  return threads > 0 && next == ',' ? std::optional(threads) : std::nullopt;
}

}  // namespace trainer
