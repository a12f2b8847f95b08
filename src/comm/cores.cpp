#include "comm/cores.h"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>
#include <sstream>

#include "base/control_groups.h"
#include "comm/socket.h"
#include "comm/wire.h"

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

Seat Seat::of_this_process() {
  // Cloned machines may share a name, and the containers of one machine share its boot id.
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  Seat seat{host_name() + " " + boot_id, cores_that_openmp_binds_to()};
  if (!seat.cores.empty()) return seat;

  CoreMask mask{};
  sched_getaffinity(0, sizeof mask, mask.data());
  for (size_t core = 0; core < mask.size() * CPU_SETSIZE; ++core) {
    if (CPU_ISSET_S(core, sizeof mask, mask.data())) seat.cores.push_back(static_cast<int>(core));
  }
  return seat;
}

void bind_for_child(int child, int children) {
  const std::vector<int> cores = cores_that_openmp_binds_to();
  if (cores.empty()) return;
  const size_t each = std::max<size_t>(1, cores.size() / children);
  CoreMask mask{};
  for (size_t i = 0; i < each; ++i) CPU_SET_S(cores[(child * each + i) % cores.size()], sizeof mask, mask.data());
  sched_setaffinity(0, sizeof mask, mask.data());
}

std::string Seat::packed() const {
  std::string bytes = pack(host);
  for (const int core : cores) append_packed(bytes, core);
  return bytes;
}

Seat Seat::unpack(const std::string& bytes) {
  Unpacker unpacker(bytes);
  Seat seat{.host = unpacker.text()};
  while (!unpacker.empty()) seat.cores.push_back(unpacker.number<int>());
  return seat;
}

int count_on_host(const std::vector<Seat>& seats, int rank) {
  return static_cast<int>(std::ranges::count(seats, seats[rank].host, &Seat::host));
}

int index_on_host(const std::vector<Seat>& seats, int rank) {
  return static_cast<int>(std::ranges::count(seats.begin(), seats.begin() + rank, seats[rank].host, &Seat::host));
}

int share_of_cores(const std::vector<Seat>& seats, int rank, std::optional<double> quota) {
  const Seat& mine = seats[rank];
  const auto rivals = std::ranges::count_if(
      seats, [&](const Seat& seat) { return seat.host == mine.host && seat.cores == mine.cores; });
  double share = static_cast<double>(mine.cores.size()) / static_cast<double>(rivals);
  if (quota) share = std::min(share, *quota / count_on_host(seats, rank));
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
