#include "comm/launch/placement.h"

#include <sys/socket.h>
#include <unistd.h>

#include <charconv>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>
#include <string_view>

#include "base/error.h"
#include "base/hash.h"
#include "comm/control/socket.h"
#include "comm/launch/launcher_store.h"

namespace trainer {
namespace {

constexpr int kMostRanks = 1 << 20;
constexpr int kLastPort = 65535;

// An empty variable counts as one that is not set.
class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  std::string operator[](const std::string& name) const {
    const auto found = environment_.find(name);
    return found == environment_.end() ? "" : found->second;
  }

  bool has(const std::string& name) const { return !(*this)[name].empty(); }

  std::string required(const std::string& name) const {
    if (!has(name))
      throw InputError("the environment variable {} is not set, and a job of several ranks needs it", name);
    return (*this)[name];
  }

  int integer(const std::string& name, int least, int most) const {
    const std::string text = required(name);
    int value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) {
      throw InputError("the environment variable {} is \"{}\", but must be a whole number from {} to {}", name, text,
                       least, most);
    }
    return value;
  }

 private:
  const Environment& environment_;
};

// What a launcher calls its variables.
struct Names {
  const char* rank;
  const char* world_size;
  const char* local_rank;
  const char* local_size;
};

constexpr Names kSpawned{"TRAINER_NPROC_RANK", "TRAINER_NPROC_SIZE", "TRAINER_NPROC_RANK", "TRAINER_NPROC_SIZE"};
constexpr Names kTorch{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr Names kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                         "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Names kMpich{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
constexpr Names kSlurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""};
constexpr const char* kSpawnedPort = "TRAINER_NPROC_PORT";
constexpr const char* kSpawnedJob = "TRAINER_NPROC_JOB";
constexpr const char* kSpawnedListener = "TRAINER_NPROC_LISTENER";

Placement read_ranks(const Variables& variables, const Names& names, const char* launcher) {
  Placement placement{.launcher = launcher};
  const int size = placement.world_size = variables.integer(names.world_size, 1, kMostRanks);
  placement.rank = variables.integer(names.rank, 0, size - 1);
  if (size == 1) return placement;
  placement.local_size = variables.has(names.local_size) ? variables.integer(names.local_size, 1, size) : 0;
  const int most_on_host = placement.local_size > 0 ? placement.local_size : size;
  placement.local_rank =
      variables.has(names.local_rank) ? variables.integer(names.local_rank, 0, most_on_host - 1) : -1;
  return placement;
}

// Below the ports that Linux gives to outgoing connections, and those that Kubernetes gives to services.
int port_of_job(const std::string& job) { return 15000 + static_cast<int>(Hasher().add(job).value() % 14000); }

// MASTER_ADDR and MASTER_PORT win, and what they leave open follows from what the launcher has said. PMIx is used even
// if both are set, because Open MPI does not pass them on to the ranks that it starts over ssh.
MeetingPoint meet_anywhere(const Variables& variables, const Placement& placement, const std::string& job,
                           const std::string& node_list = "") {
  MeetingPoint meeting{.host = variables["MASTER_ADDR"], .job = job};
  if (placement.world_size == 1) return meeting;
  if (variables.has("MASTER_PORT")) meeting.port = variables.integer("MASTER_PORT", 1, kLastPort);
  if (variables.has("PMIX_NAMESPACE") && pmix_is_installed()) {
    meeting.store = LauncherStoreKind::kPmix;
    return meeting;
  }
  if (meeting.host.empty()) {
    meeting.host = placement.on_one_host() ? kLoopback
                   : node_list.empty()     ? variables.required("MASTER_ADDR")
                                           : first_host(node_list);
  }
  if (meeting.port == 0) meeting.port = job.empty() ? variables.integer("MASTER_PORT", 1, kLastPort) : port_of_job(job);
  return meeting;
}

Placement under_nproc(const Variables& variables) {
  Placement placement = read_ranks(variables, kSpawned, "--nproc");
  placement.meeting = {.host = kLoopback,
                       .port = variables.integer(kSpawnedPort, 1, kLastPort),
                       .job = variables.required(kSpawnedJob),
                       .listener = placement.rank == 0 ? variables.integer(kSpawnedListener, 0, INT_MAX) : -1};
  return placement;
}

Placement under_torchrun_or_script(const Variables& variables) {
  const std::string run = variables["TORCHELASTIC_RUN_ID"];
  Placement placement = read_ranks(variables, kTorch, run.empty() ? "environment" : "torchrun");
  if (placement.world_size == 1) return placement;
  const bool agent_holds_port = variables["TORCHELASTIC_USE_AGENT_STORE"] == "True";
  placement.meeting = {.store = agent_holds_port ? LauncherStoreKind::kTorchStore : LauncherStoreKind::kNone,
                       .host = variables.required("MASTER_ADDR"),
                       .port = variables.integer("MASTER_PORT", 1, kLastPort),
                       .job = run};
  return placement;
}

Placement under_open_mpi(const Variables& variables) {
  Placement placement = read_ranks(variables, kOpenMpi, "mpirun");
  placement.meeting = meet_anywhere(variables, placement, variables["PMIX_NAMESPACE"]);
  return placement;
}

// MPICH gives its job no name, but on one host all ranks descend from one proxy. The far end of the socket that the
// proxy hands down identifies it even through a wrapper script.
pid_t mpich_proxy(const Variables& variables) {
  ucred peer{};
  socklen_t size = sizeof peer;
  const bool known = variables.has("PMI_FD") &&
                     getsockopt(variables.integer("PMI_FD", 0, INT_MAX), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  return known ? peer.pid : getppid();
}

Placement under_mpich(const Variables& variables) {
  Placement placement = read_ranks(variables, kMpich, "mpirun");
  const std::string job = placement.on_one_host() ? fmt::format("mpich {}", mpich_proxy(variables)) : "";
  placement.meeting = meet_anywhere(variables, placement, job);
  return placement;
}

Placement under_srun(const Variables& variables) {
  Placement placement = read_ranks(variables, kSlurm, "srun");
  if (placement.world_size == 1) return placement;
  if (variables["SLURM_STEP_NUM_NODES"] == "1") placement.local_size = placement.world_size;
  const std::string job = variables.required("SLURM_JOB_ID") + "." + variables.required("SLURM_STEP_ID");
  placement.meeting = meet_anywhere(variables, placement, job, variables["SLURM_STEP_NODELIST"]);
  return placement;
}

// Nothing if there is no such process, as in a container that has process ids of its own.
std::optional<bool> has_terminal(const std::string& process) {
  std::string status;
  if (!std::getline(std::ifstream("/proc/" + process + "/stat"), status)) return std::nullopt;
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string state, parent, group, session, terminal;
  fields >> state >> parent >> group >> session >> terminal;
  return terminal != "0";
}

// True in the shell of `salloc` or `srun --pty`. It has the variables of a task, but no other task runs its commands.
bool in_interactive_shell(const Variables& variables) {
  constexpr std::string_view kInteractiveStep = "4294967290";
  if (variables["SLURM_STEP_ID"] == kInteractiveStep) return true;
  if (!variables.has("SLURM_PTY_PORT") || variables["SLURM_PROCID"] != "0") return false;
  const std::string task = variables["SLURM_TASK_PID"];
  if (task.empty()) return true;
  // A shell gives each command a process group of its own. In the task's group, this is what `srun --pty` launched.
  if (task == std::to_string(getpgrp())) return false;
  // The tasks of an srun that is typed into such a shell inherit SLURM_PTY_PORT, but have no terminal.
  return has_terminal(task).value_or(has_terminal("self").value_or(true));
}

// Launchers nest, and a process inherits the variables of the outer ones, so the likely innermost is asked first.
std::optional<Placement> ask_launchers(const Variables& variables) {
  // A batch script has a SLURM_PROCID too, though no other task is running. Only srun sets the step's size.
  const bool in_slurm_step = variables.has(kSlurm.world_size);
  if (variables.has(kSpawned.rank)) return under_nproc(variables);
  if (variables.has(kTorch.rank)) return under_torchrun_or_script(variables);
  if (variables.has(kOpenMpi.rank)) return under_open_mpi(variables);
  // `srun --mpi=pmi2` sets PMI_RANK as well, but no local rank.
  if (variables.has(kMpich.rank) && (variables.has(kMpich.local_rank) || !in_slurm_step)) return under_mpich(variables);
  if (in_slurm_step) return in_interactive_shell(variables) ? std::nullopt : std::optional(under_srun(variables));
  // A script that forgot RANK would otherwise start several jobs of one rank, all writing to the same place.
  if (variables.has(kTorch.world_size) && variables[kTorch.world_size] != "1") variables.required(kTorch.rank);
  return std::nullopt;
}

}  // namespace

std::optional<Placement> find_placement(const Environment& environment) {
  const Variables variables(environment);
  std::optional<Placement> placement = ask_launchers(variables);
  if (!placement) return std::nullopt;
  placement->timeout = read_timeout(environment);
  placement->in_pod = variables.has("KUBERNETES_SERVICE_HOST");
  return placement;
}

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    if (equals != std::string_view::npos) environment.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return environment;
}

Seconds read_timeout(const Environment& environment) {
  const std::string text = Variables(environment)["TRAINER_TIMEOUT"];
  if (text.empty()) return kDefaultTimeout;
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !(seconds >= 1 && seconds <= 1e9)) {
    throw InputError("the environment variable TRAINER_TIMEOUT is \"{}\", but must be from 1 to 1e9 seconds", text);
  }
  return Seconds(seconds);
}

std::string random_job_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

Environment spawned_variables(int rank, int world_size, const MeetingPoint& meeting) {
  return {{kSpawned.rank, std::to_string(rank)},
          {kSpawned.world_size, std::to_string(world_size)},
          {kSpawnedPort, std::to_string(meeting.port)},
          {kSpawnedJob, meeting.job},
          {kSpawnedListener, std::to_string(meeting.listener)}};
}

std::string first_host(const std::string& node_list) {
  const auto malformed = [&] {
    return InputError("the environment variable SLURM_STEP_NODELIST is \"{}\", which is not a node list", node_list);
  };
  std::string host;
  for (size_t at = 0; at < node_list.size() && node_list[at] != ','; ++at) {
    if (node_list[at] == ']') throw malformed();
    if (node_list[at] != '[') {
      host += node_list[at];
      continue;
    }
    const size_t first = at + 1;
    const size_t end = node_list.find_first_not_of("0123456789", first);
    at = node_list.find_first_not_of("0123456789,-", first);
    if (at == std::string::npos || node_list[at] != ']' || end == first) throw malformed();
    host += node_list.substr(first, end - first);
  }
  if (host.empty()) throw malformed();
  return host;
}

bool slurm_hides_peers(const Environment& environment, int ranks_on_host) {
  const Variables variables(environment);
  const auto holds = [&](const char* name, std::string_view part) {
    return variables[name].find(part) != std::string::npos;
  };
  // The ranks that one task starts, by --nproc or torchrun, all see that task's GPUs.
  const std::optional<Placement> placement = find_placement(environment);
  if (ranks_on_host < 2 || !placement || placement->launcher != "srun") return false;
  if (holds("SLURM_GPU_BIND", "none") || holds("SLURM_TRES_BIND", "gpu:none")) return false;
  return variables.has("SLURM_GPUS_PER_TASK") || holds("SLURM_TRES_PER_TASK", "gpu");
}

}  // namespace trainer
