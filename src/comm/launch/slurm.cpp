#include "comm/launch/slurm.h"

#include <unistd.h>

#include <fstream>
#include <optional>
#include <sstream>

namespace trainer {
namespace {

constexpr std::string_view kInteractiveStep = "4294967290";

std::string value_of(const Environment& environment, const std::string& name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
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

}  // namespace

bool in_interactive_shell(const Environment& environment) {
  if (value_of(environment, "SLURM_STEP_ID") == kInteractiveStep) return true;
  if (value_of(environment, "SLURM_PTY_PORT").empty() || value_of(environment, "SLURM_PROCID") != "0") return false;
  const std::string task = value_of(environment, "SLURM_TASK_PID");
  if (task.empty()) return true;
  // A shell gives each command a process group of its own. In the task's group, this is what `srun --pty` launched.
  if (task == std::to_string(getpgrp())) return false;
  // The tasks of an srun that is typed into such a shell inherit SLURM_PTY_PORT, but have no terminal.
  return has_terminal(task).value_or(has_terminal("self").value_or(true));
}

bool slurm_hides_peers(const Environment& environment, int ranks_on_host) {
  const auto holds = [&](const char* name, std::string_view part) {
    return value_of(environment, name).find(part) != std::string::npos;
  };
  // The ranks that one task starts, by --nproc or torchrun, all see that task's GPUs.
  const std::optional<Placement> placement = find_placement(environment);
  if (ranks_on_host < 2 || !placement || placement->launcher != "srun") return false;
  if (holds("SLURM_GPU_BIND", "none") || holds("SLURM_TRES_BIND", "gpu:none")) return false;
  return !value_of(environment, "SLURM_GPUS_PER_TASK").empty() || holds("SLURM_TRES_PER_TASK", "gpu");
}

}  // namespace trainer
