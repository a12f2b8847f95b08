// How many threads a rank should compute with.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "comm/launch/placement.h"

namespace trainer {

// The host and the cores on which a rank runs.
struct RankAffinity {
  std::string host;
  std::vector<int> cores = {};  // that it may run on

  static RankAffinity of_this_process();
  std::string packed() const;
  static RankAffinity unpack(const std::string& bytes);
};

// If OpenMP binds threads, moves this one to the cores that the next child shall inherit. Otherwise all children would
// inherit the first core.
void bind_for_child(int child, int children);

int count_on_host(const std::vector<RankAffinity>& affinities, int rank);
// How many lower ranks are on the rank's host.
int index_on_host(const std::vector<RankAffinity>& affinities, int rank);

// The rank's cores are shared equally by the ranks of its host that have the same ones, and the quota by all ranks of
// its host. Ranks advance in step, so giving the remainder to some of them would gain nothing. At least 1.
int share_of_cores(const std::vector<RankAffinity>& affinities, int rank, std::optional<double> quota);

// How many cores' worth of time the control groups of this process allow, if they set a limit.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

// OMP_NUM_THREADS. OpenMP warns about a bad value and ignores it, so here too it counts as none.
std::optional<int> requested_threads(const Environment& environment);

}  // namespace trainer
