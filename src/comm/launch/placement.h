// Reads from the environment where a launcher has put this process, and how it can find the other ranks.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace trainer {

using Seconds = std::chrono::duration<double>;
using Environment = std::map<std::string, std::string>;

inline constexpr Seconds kDefaultTimeout{300};

// A service of the launcher through which rank 0 can tell the others where it listens.
enum class LauncherStoreKind : uint8_t { kNone, kTorchStore, kPmix };

struct MeetingPoint {
  LauncherStoreKind store = LauncherStoreKind::kNone;
  std::string host = {};  // of rank 0, or of torchrun's store; may be empty under PMIx
  int port = 0;           // likewise
  std::string job;        // tells this job from others, as far as the launcher does
  int listener = -1;      // under --nproc, the listening socket that rank 0 inherits
};

struct Placement {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;             // -1 if the launcher does not say
  int local_size = 1;             // 0 if the launcher does not say
  std::string launcher = "none";  // for people: "none", "--nproc", "torchrun", "environment", "mpirun" or "srun"
  MeetingPoint meeting = {};
  Seconds timeout = kDefaultTimeout;  // how long a rank may stay absent or silent
  bool in_pod = false;                // of Kubernetes

  bool on_one_host() const { return local_size == world_size; }
};

Environment current_environment();

// All values come from one launcher, the innermost; nullopt if there is none.
// Throws InputError, which names the variable, if a value is bad or missing.
std::optional<Placement> find_placement(const Environment& environment = current_environment());
Seconds read_timeout(const Environment& environment);

std::string random_job_name();
// The variables from which a child of --nproc reads its placement.
Environment spawned_variables(int rank, int world_size, const MeetingPoint& meeting);

// The first name in a Slurm node list such as "gpu[07-09,12],login".
std::string first_host(const std::string& node_list);

// True if each task is shown only its own GPUs, and there are other ranks on the host whose GPUs NCCL would need.
bool slurm_hides_peers(const Environment& environment, int ranks_on_host);

inline constexpr const char* kHiddenPeers =
    "Slurm's --gpus-per-task hides the other ranks' GPUs, so NCCL may fail or do without NVLink";
inline constexpr const char* kHiddenPeersRemedy = "ask for the GPUs with --gpus-per-node";

}  // namespace trainer
