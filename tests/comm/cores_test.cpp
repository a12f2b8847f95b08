#include "comm/launch/cores.h"

#include <unistd.h>

#include <fstream>
#include <numeric>

#include "tests/support/catch.h"

namespace trainer {
namespace {

RankAffinity affinity(const std::string& host, int first_core, int cores) {
  RankAffinity result{host, std::vector<int>(cores)};
  std::iota(result.cores.begin(), result.cores.end(), first_core);
  return result;
}

std::optional<double> quota_among(const std::map<std::string, std::string>& files) {
  const auto root = std::filesystem::temp_directory_path() / ("cores_test." + std::to_string(getpid()));
  for (const auto& [name, content] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content;
  }
  const std::optional<double> quota = cpu_quota(root);
  std::filesystem::remove_all(root);
  return quota;
}

TEST_CASE("ranks share cores with those of their host that have the same ones") {
  const std::vector affinities{affinity("a", 0, 9), affinity("a", 0, 9), affinity("a", 9, 7), affinity("b", 0, 9)};
  CHECK(share_of_cores(affinities, 0, std::nullopt) == 4);
  CHECK(share_of_cores(affinities, 1, std::nullopt) == 4);
  CHECK(share_of_cores(affinities, 2, std::nullopt) == 7);
  CHECK(share_of_cores(affinities, 3, std::nullopt) == 9);
  CHECK(count_on_host(affinities, 2) == 3);
  CHECK(count_on_host(affinities, 3) == 1);
  CHECK(index_on_host(affinities, 2) == 2);
  CHECK(index_on_host(affinities, 3) == 0);
}

TEST_CASE("a quota is shared by the whole host, and every rank gets a thread") {
  const std::vector affinities{affinity("a", 0, 32), affinity("a", 32, 32)};
  CHECK(share_of_cores(affinities, 0, 6.5) == 3);
  CHECK(share_of_cores(affinities, 0, 1000) == 32);
  CHECK(share_of_cores(affinities, 0, 0.5) == 1);
  CHECK(share_of_cores(std::vector(5, affinity("a", 0, 2)), 4, std::nullopt) == 1);
}

TEST_CASE("the tightest quota of a control group and its ancestors counts") {
  CHECK(quota_among({{"proc/self/cgroup", "0::/pods/one\n"},
                     {"sys/fs/cgroup/pods/cpu.max", "250000 100000\n"},
                     {"sys/fs/cgroup/pods/one/cpu.max", "400000 100000\n"}}) == 2.5);
  CHECK(quota_among({{"proc/self/cgroup", "5:cpuset:/other\n3:cpu,cpuacct:/docker/unseen\n"},
                     {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000\n"},
                     {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n"}}) == 3.0);
  CHECK_FALSE(quota_among({{"proc/self/cgroup", "1:cpu:/\n0::/\n"},
                           {"sys/fs/cgroup/cpu.max", "max 100000\n"},
                           {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                           {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}));
  CHECK_FALSE(quota_among({}));
}

TEST_CASE("OMP_NUM_THREADS is read as OpenMP reads it") {
  CHECK(requested_threads({{"OMP_NUM_THREADS", "6"}}) == 6);
  CHECK(requested_threads({{"OMP_NUM_THREADS", " 4,2"}}) == 4);
  CHECK_FALSE(requested_threads({}));
  for (const char* value : {"", "0", "-2", "many", "3x"}) CHECK_FALSE(requested_threads({{"OMP_NUM_THREADS", value}}));
}

}  // namespace
}  // namespace trainer
